"""Quantizes a draft model's matrices on their way from the checkpoint to its layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftwood.drafters.light.compression import Compression
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels, Matrix, QuantizedMatrix
from draftwood.kernels.quantize import quantize
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.layers.linear import Loader
from draftwood.models.loading.weights import ALL, Shape, Weights

_BAND = 2**28  # Values of the experts that are held unquantized at once.
# It reads the target's raw hidden states, whose few huge channels meet weights that integers would round to zero.
_TAP_PROJECTION = "fc"


def open_loader(weights: Weights, kernels: Kernels, compression: Compression | None) -> Loader:
    if compression and compression.quantizes:
        return _JoiningLoader(LightWeights(weights, kernels.device), kernels, Group())
    return Loader(weights, kernels, Group())


def pack_lightly(loader: Loader, compression: Compression | None, weight: Tensor) -> Matrix | QuantizedMatrix:
    """For a linear layer that is not read with `Weights.matrix`."""
    if compression and compression.quantizes:
        return loader.linear([quantize(Stack.plain(weight), Coding.INT8, loader.kernels.device)], None)
    return loader.pack(weight)


class LightWeights(Weights):
    """Experts in 4 bits, and linear layers in 8. What has no more already stays, as do routers and embeddings."""

    def __init__(self, source: Weights, device: torch.device) -> None:
        self._source, self._device = source, device

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._source.tensor(name, shape)

    def unpacked(self, module: str, shape: Shape, rows: slice = ALL) -> Tensor:
        return self._source.unpacked(module, shape, rows)

    def matrix(self, module: str, shape: Shape) -> Stack:
        stack = self._source.matrix(module, shape)
        stays = stack.coding is not Coding.PLAIN or module == _TAP_PROJECTION
        return stack if stays else quantize(stack, Coding.INT8, self._device)

    def experts(self, name: str, part: str, count: int, shape: Shape, rows: slice, columns: slice) -> Stack:
        """It reads a band of every expert's rows at a time, since a checkpoint may hold them all in one tensor."""

        def read(band: range) -> Stack:
            return self._source.experts(name, part, count, shape, slice(band.start, band.stop), columns)

        wanted, height = range(shape[0])[rows], max(_BAND // (count * shape[1]), 1)
        if read(wanted[:1]).coding.per_item == 2:
            return read(wanted)
        bands = (wanted[start : start + height] for start in range(0, len(wanted), height))
        return _joined([quantize(read(band), Coding.INT4, self._device) for band in bands])


class _JoiningLoader(Loader):
    """With a scale for each row, queries, keys and values can be one stack, and so take one launch."""

    def linear(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | QuantizedMatrix:
        if not gated and all(part.coding is Coding.INT8 for part in parts):
            parts = [_joined(parts)]
        return super().linear(parts, bias, gated=gated)


def _joined(stacks: Sequence[Stack]) -> Stack:
    """Their rows, one below the other. No two rows may share a scale."""
    codes, scales = (torch.cat(each, dim=1) for each in zip(*(stack.tensors for stack in stacks), strict=True))
    return replace(stacks[0], codes=codes, scales=scales)
