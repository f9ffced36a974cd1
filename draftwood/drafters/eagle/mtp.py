"""MTP: the layer in a target's own checkpoint that predicts a token from the next one and the feature before that."""

import re
from dataclasses import dataclass

from torch import Tensor

from draftwood.drafters.base import Drafter, DrafterSpec
from draftwood.drafters.eagle.features import FeatureDrafter
from draftwood.drafters.eagle.pairing import FoldedPairing, Pairing, PairWeights
from draftwood.drafters.light.compression import Compression, light_loader
from draftwood.drafters.light.head import Head
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Batch
from draftwood.models.layers.linear import Loader
from draftwood.models.layers.rounding import RoundingLoader
from draftwood.models.loading.stored import StoredWeights
from draftwood.models.registry import SPARE_TENSORS, VOCABULARY_TENSORS, ModelSpec


@dataclass(frozen=True, kw_only=True)
class MtpSpec(DrafterSpec):
    target: ModelSpec

    def load(self, kernels: Kernels) -> Drafter:
        names = self.target.architecture.mtp
        weights = self.target.open_weights(kernels.device, f"{names.tensors}|{VOCABULARY_TENSORS}" if names else None)
        model = Mtp(self.target, loader := light_loader(weights, kernels, self.compression), self.compression)
        if names and isinstance(weights, StoredWeights):
            elsewhere, copies = rf"^(?!.*{re.escape(names.layer)}\.)", r"(embed_tokens|shared_head\.head)\.weight$"
            weights.require_all_read(but=f"{elsewhere}|{copies}|{SPARE_TENSORS}")
        return FeatureDrafter(self, model, loader, model.head.text_rows)


def has_mtp_head(target: ModelSpec) -> bool:
    """Saving a model with transformers keeps the key in its config, and drops the tensors."""
    if (names := target.architecture.mtp) is None:
        return False
    if target.load_format == "auto" and (indexed := target.checkpoint.indexed_tensors()):  # That saves a download.
        return StoredWeights(indexed).has_any(names.tensors)
    return not isinstance(weights := target.open_weights(), StoredWeights) or weights.has_any(names.tensors)


class Mtp:
    """A checkpoint may have a head for each depth. The first serves all depths here, so that one cache will do."""

    def __init__(self, target: ModelSpec, loader: Loader, compression: Compression | None) -> None:
        arch, weights, self._kernels = target.architecture, loader.weights, loader.kernels
        names = arch.mtp
        assert names
        self.width, self.hidden_size, self.vocab_size = arch.hidden_size, arch.hidden_size, arch.vocab_size
        self._target_norm, self._final_norm = arch.norm(loader, "model.norm"), arch.norm(loader, names.final_norm)
        self._attention = arch.attention(loader, names.layer)
        self._mlp = arch.mlp(loader, names.layer, arch.num_layers)
        self._rotary = arch.rope.on(loader.kernels.device)
        pair = PairWeights(
            arch.read_embedding(weights),
            weights.unpacked(names.projection, (self.width, 2 * self.width)),
            arch.norm(loader, names.token_norm),
            arch.norm(loader, names.hidden_norm),
        )
        folds = isinstance(loader, RoundingLoader) and not loader.kernels.multiplies_integers
        self._pair = FoldedPairing(loader, pair) if folds else Pairing(loader, pair)
        tied = self._pair.embedding if arch.tied and isinstance(self._pair, Pairing) else None
        self.head = Head(loader, compression, arch.read_head(weights), self._final_norm, tied=tied)
        self.token_ids, self.caches = self.head.token_ids, [self._attention.cache]

    def fuse(self, hidden: Tensor) -> Tensor:
        return self._kernels.normalize(hidden[:, 0], self._target_norm)

    def store(self, batch: Batch, features: Tensor) -> None:
        self._attention.remember(self._pair(batch.tokens, features), batch, self._rotary(batch.positions))

    def forward(self, batch: Batch, features: Tensor) -> Tensor:
        return self._mlp(self._attention(self._pair(batch.tokens, features), batch, self._rotary(batch.positions)))

    def logits(self, x: Tensor) -> Tensor:
        return self.head.logits(x)

    def next_features(self, x: Tensor) -> Tensor:
        return self._kernels.normalize(x, self._final_norm)
