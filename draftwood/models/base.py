"""A model's description, and the stack of pre-norm layers that every family is."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from draftwood.kernels.group import Group
from draftwood.kernels.interface import DenseLayer, FusedLayers, Norm
from draftwood.kernels.layout import Batch
from draftwood.models.layers.caches import LayerCache
from draftwood.models.layers.linear import Loader, VocabularyTable
from draftwood.models.layers.rope import Rope
from draftwood.models.layers.sequence_split import SequenceSplit
from draftwood.models.loading.weights import Weights


class Mixer(Protocol):
    """The half of a layer that looks at other tokens.

    Like the other half, it gives this rank's term of the new residual stream, which is their sum over the ranks.
    """

    @property
    def cache(self) -> LayerCache: ...

    def __call__(self, residual: Tensor, batch: Batch, angles: Tensor) -> Tensor: ...


class PagedMixer(Mixer, Protocol):
    def remember(self, residual: Tensor, batch: Batch, angles: Tensor) -> None:
        """Only write the tokens' cache entries."""


Mlp = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """Where a checkpoint keeps its first MTP head."""

    tensors: str  # A regex that finds the stored names of all its heads' tensors.
    token_norm: str
    hidden_norm: str
    projection: str
    layer: str
    final_norm: str


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's dimensions, read from its config. Each family extends it with its own, and builds its layers."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_positions: int
    max_tp_size: int
    tied: bool  # The embedding is also the head.
    eps: float
    rope: Rope
    zero_centred: bool = False  # Its norms store their weights less 1.
    is_recurrent: bool = False
    mtp: MtpNames | None = None
    copies_cache: ClassVar[bool] = False  # Every rank has the same entries, unless `split_caches` is called.

    def build(self, loader: Loader) -> "Model":
        return Model(self, loader)

    def mixer(self, loader: Loader, layer: str, index: int) -> Mixer:
        return self.attention(loader, layer)

    def attention(self, loader: Loader, layer: str) -> PagedMixer:
        raise NotImplementedError

    def mlp(self, loader: Loader, layer: str, index: int) -> Mlp:
        """An MTP head's has the index `num_layers`."""
        raise NotImplementedError

    def split_caches(self, mixers: Sequence[Mixer], group: Group, context_length: int) -> SequenceSplit:
        """Gives the mixers caches that are split along the sequence."""
        raise NotImplementedError

    def as_dense(self, mixer: Mixer, mlp: Mlp) -> DenseLayer | None:
        """A layer as kernels can fuse it, if it is of that kind."""
        return None

    def norm(self, loader: Loader, name: str, width: int | None = None) -> Norm:
        return loader.norm(name, width or self.hidden_size, self.eps, zero_centred=self.zero_centred)

    # What drafters borrow.

    def read_embedding(self, weights: Weights) -> Tensor:
        return weights.unpacked("model.embed_tokens", (self.vocab_size, self.hidden_size))

    def read_head(self, weights: Weights) -> Tensor:
        return weights.unpacked("model.embed_tokens" if self.tied else "lm_head", (self.vocab_size, self.hidden_size))

    def read_final_norm(self, weights: Weights) -> Norm:
        return Norm(weights.read("model.norm.weight", [self.hidden_size]).float() + self.zero_centred, self.eps)


class Model:
    def __init__(self, arch: Architecture, loader: Loader) -> None:
        hidden = self.hidden_size = arch.hidden_size
        self._arch, self._kernels, self._group = arch, loader.kernels, loader.group
        self.fuses = True  # Whether `allocate` may make one call of a run of dense layers.
        self._fused: FusedLayers | None = None
        self.split: SequenceSplit | None = None
        self.overlaps_from = math.inf  # A pass of so many tokens overlaps its all-reduces. All ranks must agree on it.
        self._embedding = VocabularyTable(loader, "model.embed_tokens", arch.vocab_size, hidden)
        self._layers = []
        for index in range(arch.num_layers):
            layer = f"model.layers.{index}"
            self._layers.append((arch.mixer(loader, layer, index), arch.mlp(loader, layer, index)))
            loader.report((index + 1) / arch.num_layers)
        self._norm, self._rotary = arch.norm(loader, "model.norm"), arch.rope.on(loader.kernels.device)
        self.head = (
            self._embedding if arch.tied else VocabularyTable(loader, "lm_head", arch.vocab_size, hidden, embeds=False)
        )
        self.caches, self.final_tap = [mixer.cache for mixer, _ in self._layers], arch.num_layers

    def split_caches(self, context_length: int) -> None:
        """Before `allocate`, and on all ranks or none."""
        mixers = [mixer for mixer, _ in self._layers]
        self.split = self._arch.split_caches(mixers, self._group, context_length)
        self.caches = [mixer.cache for mixer in mixers]

    def allocate(self, num_pages: int, num_nodes: int, num_states: int = 0, shares: Sequence[int] = ()) -> None:
        """New caches. See `LayerCache.allocate` and `SequenceSplit.resize`."""
        self._fused = None
        if self.split:
            self.split.resize(num_pages, shares)
        for cache in self.caches:
            cache.allocate(num_pages, num_nodes, num_states)
        dense = [*filter(None, itertools.starmap(self._arch.as_dense, self._layers))]
        if self.fuses and self._group.size == 1 and len(dense) == len(self._layers):
            self._fused = self._kernels.fuse_layers(dense)

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> tuple[Tensor, Tensor | None]:
        """This rank's logits for `batch.outputs`, and hidden states [tokens, taps, width] if any are asked for.

        Tap j is the residual stream entering layer j; one past the last layer, it is the stream before the final norm.
        """
        angles = self._rotary(batch.positions)
        x = self._embedding.embed(batch.tokens)
        tapped, run = {}, self._fused or self._run_layers
        for first, end in itertools.pairwise(sorted({0, *taps, self.final_tap})):
            tapped[first], x = x, run(range(first, end), x, batch, angles)
        tapped[self.final_tap] = x
        logits = self.logits(x.index_select(0, batch.outputs))
        return logits, torch.stack([tapped[tap] for tap in taps], dim=1) if taps else None

    def logits(self, final: Tensor) -> Tensor:
        """This rank's, from hidden states [rows, width] at the final tap."""
        return self.head.logits(final, self._norm)

    def _run_layers(self, numbers: range, x: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        overlaps = len(x) >= self.overlaps_from
        for index in numbers:
            x = self.finish_layer(index, self._layers[index][0](x, batch, angles), overlaps=overlaps)
        return x

    def finish_layer(self, index: int, term: Tensor, *, overlaps: bool) -> Tensor:
        """From this rank's term of a mixer's output, which may be overwritten, to the next residual stream.

        If it overlaps, the MLP works on one half of the tokens while the other is on the link. That reads its weights
        twice.
        """
        group, (_, mlp) = self._group, self._layers[index]
        if not overlaps:
            return group.all_reduce(mlp(group.all_reduce(term)))
        arriving = [group.start_all_reduce(half) for half in term.chunk(2)]
        leaving = [group.start_all_reduce(mlp(wait())) for wait in arriving]
        return torch.cat([wait() for wait in leaving])
