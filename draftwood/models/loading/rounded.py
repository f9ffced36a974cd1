"""Quantizes matrices on their way from a checkpoint to the layers."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from draftwood.kernels.interface import Kernels
from draftwood.kernels.stacks import Coding, Stack, join
from draftwood.models.loading.weights import ALL, Shape, Weights

_BAND = 2**28  # Values of the experts that are held unquantized at once.


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """The codings that a model's 16-bit matrices get. Routers keep their bits."""

    linear: Coding
    experts: Coding
    head: Coding
    spared: tuple[str, ...] = ()  # Modules that stay as they are stored.
    shrinks_experts: bool = False  # Experts that are stored in 8 bits are rounded too.


ROUNDINGS = {  # By the value of `--quantization`. A head's errors reach the logits undamped, so it gets more bits.
    "int8": Rounding(linear=Coding.INT8, experts=Coding.INT8, head=Coding.INT8),
    "int4": Rounding(linear=Coding.INT4, experts=Coding.INT4, head=Coding.INT8),
    "fp8": Rounding(linear=Coding.FP8, experts=Coding.FP8, head=Coding.PLAIN),
}


class RoundedWeights(Weights):
    def __init__(self, source: Weights, kernels: Kernels, rounding: Rounding) -> None:
        self._source, self._kernels, self._rounding = source, kernels, rounding

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._source.tensor(name, shape)

    def scalar(self, name: str) -> Tensor:
        return self._source.scalar(name)

    def unpacked(self, module: str, shape: Shape, rows: slice = ALL) -> Tensor:
        return self._source.unpacked(module, shape, rows)

    def matrix(self, module: str, shape: Shape) -> Stack:
        """It is rounded whole, so that every way of sharding it gives the same weights."""
        stack, rounding = self._source.matrix(module, shape), self._rounding
        coding = rounding.head if module == "lm_head" else rounding.linear
        stays = stack.coding is not Coding.PLAIN or coding is Coding.PLAIN or module in rounding.spared
        return stack if stays else self._kernels.quantize(stack, coding)

    def experts(self, name: str, part: str, count: int, shape: Shape, rows: slice, columns: slice) -> Stack:
        """It reads a band of every expert's rows at a time, since a checkpoint may hold them all in one tensor."""

        def read(band: range) -> Stack:
            return self._source.experts(name, part, count, shape, slice(band.start, band.stop), columns)

        wanted, height = range(shape[0])[rows], max(_BAND // (count * shape[1]), 1)
        stored = read(wanted[:1]).coding
        if stored is not Coding.PLAIN and not (self._rounding.shrinks_experts and stored.per_item == 1):
            return read(wanted)
        bands = (wanted[start : start + height] for start in range(0, len(wanted), height))
        return join([self._kernels.quantize(read(band), self._rounding.experts) for band in bands])
