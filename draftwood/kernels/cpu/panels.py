"""Packs matrices in the panels that `linear.c` and `integers.c` read."""

from collections.abc import Sequence
from ctypes import addressof
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.arena import Arena
from draftwood.kernels.cpu.library import FORMATS, MatrixStruct
from draftwood.kernels.interface import Matrix
from draftwood.kernels.quantize import GROUP
from draftwood.kernels.stacks import Coding, Stack


@dataclass(frozen=True, slots=True)
class PackedMatrix(Matrix):
    struct: MatrixStruct


@dataclass(frozen=True, slots=True)
class IntegerMatrix(PackedMatrix):
    """One matrix, or a layer's experts. These views of its weight are [matrices, panels, 2, lanes, groups, ...]."""

    words: Tensor
    scales: Tensor

    def write_rows(self, rows: Tensor, stack: Stack) -> None:
        """For one matrix that is not gated."""
        lanes, (words, scales) = self.words.shape[3], _in_groups(stack, stack.coding)
        places = 0, rows // (2 * lanes), rows // lanes % 2, rows % lanes
        self.words[places], self.scales[places] = words[0], scales[0]


def takes_integers(stack: Stack) -> bool:
    height, width = stack.block
    return stack.coding in (Coding.INT8, Coding.INT4) and height == 1 and (width % GROUP == 0 or width >= stack.columns)


class Packer:
    def __init__(self, target: str) -> None:
        self._library, self._build, self._arena = library.load(target), library.BUILDS[target], Arena()

    def floats(self, weight: Tensor, bias: Tensor | None, gated: bool) -> PackedMatrix:
        out_features, in_features = len(weight) // (1 + gated), weight.shape[1]
        steps = in_features + in_features % 2 * (weight.dtype is torch.bfloat16 and self._build.pairs_bfloat16)
        size = self._panels(out_features, gated) * steps * 2 * self._build.lanes
        packed = self._arena.allocate(size * weight.itemsize).view(weight.dtype)
        fields = self._fields(packed, bias, (1, out_features, in_features, gated), Coding.PLAIN, weight.dtype)
        matrix, weight = PackedMatrix(*fields), weight.contiguous()
        self._library.pack(addressof(matrix.struct), weight.data_ptr())
        return matrix

    def integers(self, parts: Sequence[Stack], bias: Tensor | None, gated: bool) -> IntegerMatrix:
        """If some parts have 8 bits, all get as many."""
        coding, lanes = min(part.coding for part in parts), self._build.lanes
        words, scales = (torch.cat(each, dim=1) for each in zip(*(_in_groups(p, coding) for p in parts), strict=True))
        count, rows, groups, length = words.shape
        panels, code_bytes = self._panels(rows // (1 + gated), gated), length * 2 * lanes * 4
        packed = self._arena.allocate(count * panels * groups * (code_bytes + 2 * lanes * scales.itemsize))
        stored_words, stored_scales = packed.view(count, panels, groups, -1).tensor_split([code_bytes], dim=3)
        views = (
            stored_words.view(torch.int32).unflatten(3, (length, 2, lanes)).permute(0, 1, 4, 5, 2, 3),
            stored_scales.view(scales.dtype).unflatten(3, (2, lanes)).permute(0, 1, 3, 4, 2),
        )
        for view, values in zip(views, (words, scales), strict=True):
            view.copy_(self._by_panel(values, gated))
        shape = count, rows // (1 + gated), parts[0].columns, gated
        return IntegerMatrix(*self._fields(packed, bias, shape, coding, scales.dtype), *views)

    def _panels(self, out_features: int, gated: bool) -> int:
        return -(-out_features * (1 + gated) // (2 * self._build.lanes))

    def _by_panel(self, values: Tensor, gated: bool) -> Tensor:
        """From [matrices, rows, ...] to [matrices, panels, 2, lanes, ...], with zeros after the last row."""
        lanes, halves = self._build.lanes, values.unflatten(1, (1 + gated, -1))
        if missing := -halves.shape[2] % (lanes if gated else 2 * lanes):
            halves = F.pad(halves, [0, 0] * (halves.ndim - 3) + [0, missing])
        return halves.unflatten(2, (-1, lanes)).transpose(1, 2) if gated else halves[:, 0].unflatten(1, (-1, 2, lanes))

    def _fields(
        self, packed: Tensor, bias: Tensor | None, shape: tuple[int, int, int, bool], coding: Coding, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None, int, int, bool, MatrixStruct]:
        """Of a `PackedMatrix`, whose shape is its matrices, outputs and inputs, and whether it is gated."""
        bias = None if bias is None else self._by_panel(bias[None], shape[3]).contiguous()
        address = None if bias is None else bias.data_ptr()
        return packed, bias, *shape[1:], MatrixStruct(packed.data_ptr(), address, *shape, coding, FORMATS[dtype])


def _in_groups(stack: Stack, coding: Coding) -> tuple[Tensor, Tensor]:
    """Int32 words [matrices, rows, groups, words] of the codes in `coding`, and scales [matrices, rows, groups]."""
    assert stack.scales is not None
    codes, groups = stack.codes, -(-stack.columns // GROUP)
    if coding is not stack.coding:
        codes = torch.stack([codes & 15, codes >> 4], dim=3).flatten(2) + (128 - 8)
    codes = F.pad(codes, (0, groups * GROUP // coding.per_item - codes.shape[2]))  # These meet inputs of zero.
    words = codes.contiguous().view(torch.int32).unflatten(2, (groups, -1))
    return words, stack.scales.index_select(2, torch.arange(groups) * GROUP // stack.block[1])
