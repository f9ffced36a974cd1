"""Sharded layers. Each loads its own slice, so models read like single-device code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.group import Group
from draftwood.kernels.interface import Experts, Kernels, Matrix, Norm, QuantizedMatrix
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.layers.sharding import length, share_blocks
from draftwood.models.loading.weights import ALL, Weights

Part = tuple[str, int, slice]  # A module, its whole output width, and this rank's slice of that.


@dataclass
class Loader:
    """What a layer needs to build itself on one rank."""

    weights: Weights
    kernels: Kernels
    group: Group
    fp8_cache: bool = False
    report: Callable[[float], object] = lambda _: None  # Takes the share of the model that is loaded.
    loaded_bytes: int = 0
    tracked: list[Tensor] | None = None  # If it is a list, it gets each tensor that a layer keeps of its weights.

    @property
    def leads(self) -> bool:
        """Whether this rank adds what must enter a sum over the ranks once: a bias, and the residual stream."""
        return self.group.rank == 0

    def norm(self, name: str, width: int, eps: float, *, zero_centred: bool = False) -> Norm:
        weight = self.weights.read(f"{name}.weight", [width])
        self.track(weight := self.exact(weight) + 1 if zero_centred else self.kernels.vector(weight))
        return Norm(weight, eps)

    def track(self, *tensors: Tensor | None) -> None:
        if self.tracked is not None:
            self.tracked += [each for each in tensors if each is not None]

    def exact(self, tensor: Tensor) -> Tensor:
        """For what 16 bits would spoil."""
        return tensor.to(self.kernels.device, torch.float32, copy=True).contiguous()

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        matrix = self.kernels.pack(weight, bias, gated=gated)
        self.loaded_bytes += matrix.weight.nbytes
        self.track(matrix.weight, matrix.bias)
        return matrix

    def linear(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | QuantizedMatrix:
        """The parts' rows as one matrix."""
        if all(part.coding is Coding.PLAIN for part in parts):
            weight = torch.cat([part.codes[0] for part in parts]) if parts[1:] else parts[0].codes[0]
            return self.pack(weight, bias, gated=gated)
        kept = tuple(self.keep(part.map(torch.clone)) for part in parts)
        self.track(bias := None if bias is None else self.kernels.vector(bias))
        return QuantizedMatrix(kept, bias, gated)

    def head(self, weight: Tensor) -> Matrix | QuantizedMatrix:
        """For a head that is not read with `Weights.matrix`."""
        return self.pack(weight)

    def table(self, weight: Tensor) -> Matrix:
        """For an embedding, which may be the head too."""
        return self.pack(weight)

    def settle_experts(self, experts: Experts, per_token: int) -> Any:
        return self.kernels.settle_experts(experts, per_token)

    def keep(self, stack: Stack) -> Stack:
        """For a stack that is no view of a file."""
        stack = self.kernels.keep(stack)
        self.loaded_bytes += stack.nbytes
        self.track(*stack.tensors)
        return stack

    def share(self, width: int) -> slice:
        return share_blocks(width, self.group.rank, self.group.size)


class ColumnLinear:
    """Several projections of one normalized input as one product, of which a rank computes some outputs."""

    def __init__(
        self,
        loader: Loader,
        parts: Sequence[Part],
        in_features: int,
        norm: Norm | None,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        weights = loader.weights
        read = functools.cache(weights.matrix)  # Parts may share a matrix, which may be rounded as it is read.
        stacks = [read(name, (width, in_features)).cut(rows, ALL) for name, width, rows in parts]
        biases = (
            torch.cat([weights.read(f"{name}.bias", [width], rows) for name, width, rows in parts]) if bias else None
        )
        self._kernels, self.norm, self.matrix = loader.kernels, norm, loader.linear(stacks, biases, gated=gated)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.matrix, self.norm)


class RowLinear:
    """A projection of which a rank holds some inputs, which gives its term of the new residual stream."""

    def __init__(
        self, loader: Loader, name: str, shape: tuple[int, int], columns: slice, *, bias: bool = False
    ) -> None:
        self._kernels, self._leads = loader.kernels, loader.leads
        weight = loader.weights.matrix(name, shape).cut(ALL, columns)
        biases = loader.weights.read(f"{name}.bias", shape[:1]) if bias else None
        self.matrix = loader.linear([weight], biases if self._leads else None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self.matrix, None, residual if self._leads else None)


class GatedMlp:
    def __init__(
        self, loader: Loader, name: str, hidden: int, width: int, norm: Norm | None, *, bias: bool = False
    ) -> None:
        part = loader.share(width)
        parts = [(f"{name}.gate_proj", width, part), (f"{name}.up_proj", width, part)]
        self.gate_up = ColumnLinear(loader, parts, hidden, norm, bias=bias, gated=True)
        self.down = RowLinear(loader, f"{name}.down_proj", (hidden, width), part, bias=bias)

    def __call__(self, residual: Tensor) -> Tensor:
        return self.down(self.gate_up(residual), residual)


class VocabularyTable:
    """An embedding or a head, or both if tied, of which a rank holds some tokens."""

    def __init__(self, loader: Loader, name: str, vocab_size: int, hidden: int, *, embeds: bool = True) -> None:
        self._kernels, self._group = loader.kernels, loader.group
        self.vocab_size, self.tokens = vocab_size, loader.share(vocab_size)
        self._widths = [length(share_blocks(vocab_size, rank, loader.group.size)) for rank in range(loader.group.size)]
        self.narrowest = min(self._widths)
        weights, shape = loader.weights, (vocab_size, hidden)
        self._matrix = (
            loader.table(weights.unpacked(name, shape, self.tokens))
            if embeds
            else loader.linear([weights.matrix(name, shape).cut(self.tokens, ALL)], None)
        )

    def embed(self, tokens: Tensor) -> Tensor:
        assert isinstance(self._matrix, Matrix)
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
