"""Matrices that stay as a checkpoint stores them, quantized or not, and their products in plain torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_MAX_UNPACKED = 2**25  # Values held unpacked at once.


class Coding(IntEnum):
    PLAIN = 0
    FP8 = 1  # E4M3, a byte each.
    INT8 = 2  # A byte less 128.
    NVFP4 = 3  # E2M1, two to a byte, the lower nibble first.
    INT4 = 4  # A nibble less 8, packed likewise.

    @property
    def per_item(self) -> int:
        return 2 if self >= Coding.NVFP4 else 1


@dataclass(frozen=True, slots=True)
class Stack:
    """Matrices of one shape, such as a layer's experts. A weight is its code * its block's scale * its multiplier."""

    coding: Coding
    columns: int
    codes: Tensor  # [matrices, rows, items]; uint8 unless plain
    scales: Tensor | None = None  # [matrices, row blocks, column blocks]
    multipliers: Tensor | None = None  # [matrices] float32
    block: tuple[int, int] = (1, 1)

    @staticmethod
    def plain(weight: Tensor) -> "Stack":
        return Stack(Coding.PLAIN, weight.shape[-1], weight if weight.ndim == 3 else weight[None])

    @property
    def rows(self) -> int:
        return self.codes.shape[1]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.codes, self.scales, self.multipliers) if tensor is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Stack":
        scales, multipliers = (None if each is None else change(each) for each in (self.scales, self.multipliers))
        return Stack(self.coding, self.columns, change(self.codes), scales, multipliers, self.block)

    def take(self, rows: NDArray) -> "Stack":
        """For a stack in which no two rows share a scale."""
        return self.map(lambda tensor: tensor[:, torch.from_numpy(rows)])

    def cut(self, rows: slice, columns: slice) -> "Stack":
        """Where the cut starts inside a block, the blocks get smaller. No value changes."""
        spans = range(self.rows)[rows], range(self.columns)[columns]
        first, count = spans[1].start // self.coding.per_item, -(-len(spans[1]) // self.coding.per_item)
        codes = self.codes[:, rows, first : first + count]
        if spans[1].start % self.coding.per_item:
            codes = codes >> 4 | F.pad(self.codes[:, rows], (0, 1))[..., first + 1 : first + 1 + count] << 4
        if self.scales is None:
            return replace(self, columns=len(spans[1]), codes=codes)
        scales, height = _cut_blocks(self.scales, 1, self.block[0], spans[0])
        scales, width = _cut_blocks(scales, 2, self.block[1], spans[1])
        return replace(self, columns=len(spans[1]), codes=codes, scales=scales, block=(height, width))

    def unpack(self) -> Tensor:
        """Float32 [matrices, rows, columns]."""
        if self.coding is Coding.INT8:
            values = self.codes.float() - 128
        elif self.coding.per_item == 1:
            values = (self.codes.view(torch.float8_e4m3fn) if self.coding is Coding.FP8 else self.codes).float()
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)[..., : self.columns]
            values = nibbles.float() - 8 if self.coding is Coding.INT4 else _e2m1(nibbles)
        if self.scales is not None:
            scales = self.scales.float() * (1 if self.multipliers is None else self.multipliers[:, None, None])
            rows, columns = (torch.arange(size, device=values.device) for size in values.shape[1:])
            values = values * scales[:, rows // self.block[0]][:, :, columns // self.block[1]]
        return values


def can_join(stacks: Sequence[Stack]) -> bool:
    """Whether they are quantized alike, and no two rows share a scale."""
    forms = {(each.coding, each.block, *(tensor.dtype for tensor in each.tensors)) for each in stacks}
    return len(forms) == 1 and len(stacks[0].tensors) == 2 and stacks[0].block[0] == 1


def join(stacks: Sequence[Stack]) -> Stack:
    """Their rows, one below the other."""
    codes, scales = (torch.cat(each, dim=1) for each in zip(*(stack.tensors for stack in stacks), strict=True))
    return replace(stacks[0], codes=codes, scales=scales)


def multiply(x: Tensor, stack: Stack, choices: Tensor | None) -> Tensor:
    """See `Kernels.multiply`."""
    if choices is None:
        step = 1 << max(0, (_MAX_UNPACKED // stack.columns).bit_length() - 1)
        parts = (stack.cut(slice(row, row + step), slice(None)) for row in range(0, stack.rows, step))
        return torch.cat([F.linear(x, part.unpack()[0].to(x.dtype)) for part in parts], dim=1)

    def products(inputs: Tensor, chosen: Tensor) -> Tensor:
        weights = stack.map(lambda tensor: tensor.index_select(0, chosen)).unpack()
        return torch.bmm(weights.to(x.dtype), inputs[:, :, None])[:, :, 0]

    step = max(1, _MAX_UNPACKED // (stack.rows * stack.columns))
    return torch.cat([*map(products, x.repeat_interleave(len(choices) // len(x), 0).split(step), choices.split(step))])


def _cut_blocks(scales: Tensor, axis: int, block: int, span: range) -> tuple[Tensor, int]:
    low, high = span.start // block, -(-span.stop // block)
    if span.start % block == 0 or high - low == 1:
        return scales.narrow(axis, low, high - low), block
    smaller = math.gcd(block, span.start)
    return scales.index_select(
        axis, torch.arange(span.start, span.stop, smaller, device=scales.device) // block
    ), smaller


def _e2m1(nibbles: Tensor) -> Tensor:
    """The codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 negates."""
    code = (nibbles & 7).float()
    magnitude = (code + (code - 4).relu() + 2 * (code - 6).relu()) / 2
    return torch.where(nibbles > 7, -magnitude, magnitude)
