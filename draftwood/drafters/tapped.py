"""What the drafters that read the target's hidden states have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.errors import ConfigError
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.compact import DrafterWeights
from draftwood.drafters.formats import DraftFormat
from draftwood.drafters.light.compression import light_loader
from draftwood.drafters.light.head import Head
from draftwood.kernels.interface import Kernels, Norm
from draftwood.kernels.layout import HOST
from draftwood.models.architectures.deepseek_v3 import LatentArchitecture
from draftwood.models.architectures.llama import LlamaArchitecture
from draftwood.models.layers.linear import ColumnLinear, Loader
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.stored import PickledWeights, StoredWeights
from draftwood.models.loading.weights import DummyWeights, HollowWeights, Weights
from draftwood.models.registry import VOCABULARY_TENSORS, ModelSpec

_PICKLE = "pytorch_model.bin"
# A reduced vocabulary reads d2t, and a whole one need not. DSpark's confidence cannot tell siblings apart.
_UNUSED_TENSORS = r"(t2d|d2t|rotary_emb\.inv_freq)$|^confidence_head\."


@dataclass(frozen=True, kw_only=True)
class TappedSpec(DrafterSpec):
    checkpoint: Checkpoint
    format: DraftFormat
    target: ModelSpec
    held: Weights | None = None  # In place of the checkpoint's files.

    @property
    def is_untrained(self) -> bool:
        return not (self.held or self.checkpoint.files)

    def open_weights(self, device: torch.device = HOST) -> Weights:
        files = self.checkpoint.files
        if self.held:
            return self.held
        if self.target.load_format != "auto" or self.is_untrained:
            return HollowWeights() if self.target.load_format == "hollow" else DummyWeights(device=device)
        if _PICKLE in files and not any(file.endswith(".safetensors") for file in files):
            return PickledWeights(self.checkpoint.path(_PICKLE))
        return DrafterWeights(self.checkpoint.weight_files())

    @contextmanager
    def loading(self, kernels: Kernels) -> Iterator[Loader]:
        """Whole or refused: by the end, every tensor must have found its place."""
        try:
            loader = light_loader(weights := self.open_weights(kernels.device), kernels, self.compression)
            loader.tracked = []
            yield loader
            if isinstance(weights, StoredWeights):
                weights.require_all_read(but=_UNUSED_TENSORS)
        except ConfigError as error:
            raise ConfigError(f"The drafter {self.checkpoint.name} cannot be used. {error}") from None


class Vocabulary:
    """A drafter's embedding and head. It borrows from the target whichever it does not bring."""

    def __init__(self, spec: TappedSpec, loader: Loader, bias: Tensor | None = None) -> None:
        """`bias` is for `Head`."""
        layers, size, target = spec.format.layers, spec.format.draft_vocab_size, spec.target.architecture
        self._kernels, self._norm = loader.kernels, loader.norm("norm", layers.hidden_size, layers.eps)
        token_ids = read_token_ids(loader.weights, size, layers.vocab_size, is_stored=spec.target.load_format == "auto")

        def own(name: str, rows: int, may_borrow: bool) -> Tensor | None:
            borrows = may_borrow and layers.hidden_size == target.hidden_size and not loader.weights.has(name)
            return None if borrows else loader.weights.read(name, [rows, layers.hidden_size])

        embedding = own("embed_tokens.weight", layers.vocab_size, may_borrow=True)
        head = own("lm_head.weight", size, spec.format.may_borrow_head)
        borrowed = spec.target.open_weights(loader.kernels.device, VOCABULARY_TENSORS)
        tracked, loader.tracked = loader.tracked, None  # Training leaves these tables as they are.
        self._embedding = loader.table(target.read_embedding(borrowed) if embedding is None else embedding)
        tied = self._embedding if target.tied and embedding is None and head is None and token_ids is None else None
        if head is None:
            head = target.read_head(borrowed)[slice(None) if token_ids is None else torch.from_numpy(token_ids)]
        self.head = Head(loader, spec.compression, head, self._norm, token_ids=token_ids, tied=tied, bias=bias)
        loader.tracked = tracked

    def embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(tokens, self._embedding, 0)

    def normalize(self, x: Tensor) -> Tensor:
        return self._kernels.normalize(x, self._norm)


def key_value_linear(
    arch: LlamaArchitecture | LatentArchitecture, loader: Loader, layer: str, inputs: int, norm: Norm | None
) -> ColumnLinear:
    """A layer's keys and values without its queries, for positions that are only ever looked at."""
    if isinstance(arch, LatentArchitecture):
        entry = f"{layer}.self_attn.kv_a_proj_with_mqa", arch.latent_rank + arch.rope_dim, slice(None)
        return ColumnLinear(loader, [entry], inputs, norm)
    parts = [(f"{layer}.self_attn.{part}_proj", arch.kv_heads * arch.head_dim, slice(None)) for part in "kv"]
    return ColumnLinear(loader, parts, inputs, norm, bias=arch.qkv_bias)


def read_token_ids(weights: Weights, size: int, vocab_size: int, *, is_stored: bool) -> NDArray | None:
    """The target's id for each token of a reduced vocabulary. `d2t` holds the differences."""
    if size == vocab_size:
        return None
    token_ids = torch.arange(size)
    if is_stored:
        token_ids += weights.read("d2t", [size]).long()
    if token_ids.min() < 0 or token_ids.max() >= vocab_size or len(token_ids.unique()) < size:
        raise ConfigError("Its d2t does not lead to distinct tokens of the target; it must hold offsets, not ids.")
    return token_ids.numpy()
