"""Quantizes a draft model's matrices on their way from the checkpoint to its layers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftwood.drafters.light.cuts import Cuts
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels, Matrix, QuantizedMatrix
from draftwood.kernels.quantize import quantize
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.layers.linear import Loader
from draftwood.models.loading.weights import ALL, Shape, Weights


def open_loader(weights: Weights, kernels: Kernels, cuts: Cuts | None) -> Loader:
    if cuts and cuts.quantizes:
        return _JoiningLoader(LightWeights(weights, kernels.device, cuts.uses_fp8(kernels.device)), kernels, Group())
    return Loader(weights, kernels, Group())


def pack_lightly(loader: Loader, cuts: Cuts | None, weight: Tensor) -> Matrix | QuantizedMatrix:
    """For a linear layer that is not read with `Weights.matrix`."""
    if cuts and cuts.uses_fp8(device := loader.kernels.device):
        return loader.linear([quantize(Stack.plain(weight), Coding.FP8, device)], None)
    return loader.pack(weight)


class LightWeights(Weights):
    """Experts in 4 bits, and linear layers in 8. What has no more already stays, as do routers and embeddings."""

    def __init__(self, source: Weights, device: torch.device, uses_fp8: bool) -> None:
        self._source, self._device, self._uses_fp8 = source, device, uses_fp8

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._source.tensor(name, shape)

    def unpacked(self, module: str, shape: Shape, rows: slice = ALL) -> Tensor:
        return self._source.unpacked(module, shape, rows)

    def matrix(self, module: str, shape: Shape) -> Stack:
        stack = self._source.matrix(module, shape)
        return quantize(stack, Coding.FP8, self._device) if self._uses_fp8 and stack.coding is Coding.PLAIN else stack

    def experts(self, name: str, part: str, count: int, shape: Shape, rows: slice, columns: slice) -> Stack:
        stack = self._source.experts(name, part, count, shape, rows, columns)
        return stack if stack.coding.per_item == 2 else quantize(stack, Coding.INT4, self._device)


class _JoiningLoader(Loader):
    """With a scale for each row, queries, keys and values can be one stack, and so take one launch."""

    def linear(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | QuantizedMatrix:
        if not gated and all(part.coding is Coding.FP8 and part.block == (1, part.columns) for part in parts):
            codes, scales = (torch.cat(each, dim=1) for each in zip(*(part.tensors for part in parts), strict=True))
            parts = [replace(parts[0], codes=codes, scales=scales)]
        return super().linear(parts, bias, gated=gated)
