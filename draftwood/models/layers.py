"""Sharded layers. Each loads its own slice and does its own reduction, so models read like single-device code."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.group import Group
from draftwood.kernels.reference import Kernels, Matrix, Norm
from draftwood.models.sharding import length, share_blocks
from draftwood.models.weights import Weights


@dataclass
class Loader:
    """What a layer needs to build itself on one rank."""

    weights: Weights
    kernels: Kernels
    group: Group
    loaded_bytes: int = 0

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.kernels.vector(self.weights.read(f"{name}.weight", [width])), eps)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        matrix = self.kernels.pack(weight, bias, gated=gated)
        self.loaded_bytes += matrix.weight.nbytes
        return matrix

    def share(self, width: int) -> slice:
        return share_blocks(width, self.group.rank, self.group.size)


class ColumnLinear:
    """Several projections of one normalized input as one product, of which a rank computes some outputs.

    Each part is a tensor's name, its whole output width, and this rank's slice of that.
    """

    def __init__(
        self,
        loader: Loader,
        parts: Sequence[tuple[str, int, slice]],
        in_features: int,
        norm: Norm | None,
        *,
        bias: bool,
        gated: bool = False,
    ) -> None:
        read = loader.weights.read
        weight = torch.cat([read(f"{name}.weight", [width, in_features], rows) for name, width, rows in parts])
        biases = torch.cat([read(f"{name}.bias", [width], rows) for name, width, rows in parts]) if bias else None
        self._kernels, self._norm, self._matrix = loader.kernels, norm, loader.pack(weight, biases, gated=gated)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._matrix, self._norm)


class RowLinear:
    """A projection of which a rank holds some inputs, added to the residual stream."""

    def __init__(self, loader: Loader, name: str, shape: tuple[int, int], columns: slice, *, bias: bool) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self._leads = loader.group.rank == 0  # The bias and the residual must enter the sum once.
        weight = loader.weights.read(f"{name}.weight", shape, columns=columns)
        biases = loader.weights.read(f"{name}.bias", shape[:1]) if bias else None
        self._matrix = loader.pack(weight, biases if self._leads else None)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._group.all_reduce(self._kernels.linear(x, self._matrix, None, residual if self._leads else None))


class GatedMlp:
    def __init__(self, loader: Loader, name: str, hidden: int, width: int, norm: Norm, *, bias: bool) -> None:
        part = loader.share(width)
        parts = [(f"{name}.gate_proj", width, part), (f"{name}.up_proj", width, part)]
        self._gate_up = ColumnLinear(loader, parts, hidden, norm, bias=bias, gated=True)
        self._down = RowLinear(loader, f"{name}.down_proj", (hidden, width), part, bias=bias)

    def __call__(self, residual: Tensor) -> Tensor:
        return self._down(self._gate_up(residual), residual)


class VocabularyTable:
    """An embedding or a head, or both if tied, of which a rank holds some tokens."""

    def __init__(self, loader: Loader, name: str, vocab_size: int, hidden: int) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self.tokens = loader.share(vocab_size)
        self._widths = [length(share_blocks(vocab_size, rank, loader.group.size)) for rank in range(loader.group.size)]
        self._matrix = loader.pack(loader.weights.read(f"{name}.weight", [vocab_size, hidden], self.tokens))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._group.all_reduce(self._kernels.embed(tokens, self._matrix, self.tokens.start))

    def logits(self, x: Tensor, norm: Norm) -> Tensor:
        """Float32 [rows, this rank's tokens]."""
        return self._kernels.linear(x, self._matrix, norm).float()

    def gather(self, logits: Tensor) -> Tensor:
        """Every rank's logits side by side, as [rows, vocabulary]."""
        if self._group.size == 1:
            return logits
        shards = self._group.all_gather(F.pad(logits, (0, max(self._widths) - logits.shape[1])))
        return torch.cat([shard[:, :width] for shard, width in zip(shards, self._widths, strict=True)], dim=1)
