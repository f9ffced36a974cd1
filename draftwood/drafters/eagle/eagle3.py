"""EAGLE-3: a layer or a few that turn a token and the feature before it into the next feature."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.drafters.base import Drafter
from draftwood.drafters.eagle.features import FeatureDrafter
from draftwood.drafters.eagle.format import Eagle3Format
from draftwood.drafters.tapped import TappedSpec, Vocabulary, key_value_linear
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Batch
from draftwood.models.architectures.deepseek_v3 import LatentArchitecture, LatentAttention
from draftwood.models.architectures.llama import Attention
from draftwood.models.layers.linear import ColumnLinear, Loader


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(TappedSpec):
    format: Eagle3Format

    def load(self, kernels: Kernels) -> Drafter:
        with self.loading(kernels) as loader:
            model = Eagle3(self, loader)
            return FeatureDrafter(self, model, loader, model.head.text_rows, self.format.window)


class Eagle3:
    def __init__(self, spec: Eagle3Spec, loader: Loader) -> None:
        self._format, self._kernels, arch = spec.format, loader.kernels, spec.format.layers
        hidden, tap_width, taps = arch.hidden_size, spec.format.target_hidden_size, len(spec.taps)
        self._tap_norms = [loader.norm(f"fc_norm.{j}", tap_width, arch.eps) for j in range(taps * spec.format.fc_norm)]
        norm = loader.norm("input_norm", taps * tap_width, arch.eps) if spec.format.norm_before_fc else None
        self._fc = ColumnLinear(loader, [("fc", hidden, slice(None))], taps * tap_width, norm)

        first = "midlayer" if loader.weights.has("midlayer.hidden_norm.weight") else "layers.0"
        self._token_norm = loader.norm(f"{first}.input_layernorm", hidden, arch.eps)
        self._feature_norm = loader.norm(f"{first}.hidden_norm", hidden, arch.eps)
        self._key_values = key_value_linear(arch, loader, first, 2 * hidden, None)

        def attention(layer: str, inputs: int | None = None) -> Attention | LatentAttention:
            if isinstance(arch, LatentArchitecture):
                return LatentAttention(arch, loader, layer, inputs=inputs)
            return Attention(arch, loader, layer, inputs=inputs)

        self._layers = [(attention(first, 2 * hidden), arch.mlp(loader, first))]
        for layer in (f"layers.{index}" for index in range(1, arch.num_layers)):
            self._layers.append((attention(layer), arch.mlp(loader, layer)))
        self._rotary = arch.rope.on(loader.kernels.device)
        self._vocabulary = Vocabulary(spec, loader)
        self.width, self.hidden_size, self.vocab_size = hidden, tap_width, arch.vocab_size
        self.head, self.token_ids = self._vocabulary.head, self._vocabulary.head.token_ids
        self.caches = [attention.cache for attention, _ in self._layers]

    def fuse(self, hidden: Tensor) -> Tensor:
        if self._tap_norms:
            hidden = torch.stack([*map(self._kernels.normalize, hidden.unbind(1), self._tap_norms)], dim=1)
        return self._fc(hidden.flatten(1))

    def store(self, batch: Batch, features: Tensor) -> None:
        inputs, _ = self._pair(batch, features)
        self._layers[0][0].store(self._key_values(inputs), batch, self._rotary(batch.positions))

    def forward(self, batch: Batch, features: Tensor) -> Tensor:
        angles = self._rotary(batch.positions)
        inputs, x = self._pair(batch, features)
        for index, (attention, mlp) in enumerate(self._layers):
            x = mlp(attention(x, batch, angles, None if index else inputs))
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head.logits(x)

    def next_features(self, x: Tensor) -> Tensor:
        return self._vocabulary.normalize(x) if self._format.norm_output else x

    def _pair(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's inputs, and its residual."""
        tokens = self._kernels.normalize(self._vocabulary.embed(batch.tokens), self._token_norm)
        normalized = self._kernels.normalize(features, self._feature_norm)
        return torch.cat([tokens, normalized], dim=1), normalized if self._format.norm_before_residual else features
