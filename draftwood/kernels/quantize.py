"""Rounds matrices to fewer bits, in plain torch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.stacks import Coding, Stack

GROUP = 32  # Columns that share a scale.
REACHES = tuple(6.5 + step / 4 for step in range(11))  # The codes that INT4 tries for a group's largest value.
_PIECE = 2**24  # Values held in float32 at once.
_LARGEST_FP8 = 448


def quantize(stack: Stack, coding: Coding, device: torch.device, home: torch.device | None = None) -> Stack:
    """To INT8 or FP8 with a scale for each row, or to INT4. `device` works a piece at a time, and `home` holds it."""
    (count, rows), columns, home = stack.codes.shape[:2], stack.columns, home or device
    encode, group, dtype = {
        Coding.FP8: (_to_fp8, columns, torch.float32),
        Coding.INT8: (_to_int8, columns, torch.float32),
        Coding.INT4: (_to_int4, GROUP, torch.bfloat16),
    }[coding]
    codes = torch.empty(count, rows, -(-columns // coding.per_item), dtype=torch.uint8, device=home)
    scales = torch.empty(count, rows, -(-columns // group), dtype=dtype, device=home)
    if not stack.codes.is_meta:
        matrices, height = max(_PIECE // (rows * columns), 1), max(_PIECE // columns, 1)
        for first, row in itertools.product(range(0, count, matrices), range(0, rows, height)):
            place = slice(first, first + matrices), slice(row, row + height)
            codes[place], scales[place] = encode(_unpack(stack, *place, device))
    return Stack(coding, columns, codes, scales, None, (1, group))


def _unpack(stack: Stack, matrices: slice, rows: slice, device: torch.device) -> Tensor:
    return stack.map(lambda each: each[matrices]).cut(rows, slice(None)).map(lambda each: each.to(device)).unpack()


def _to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """With a power of two as the scale, a weight is rounded alike in any shard of its row."""
    scales = (values.abs().amax(dim=-1, keepdim=True) / _LARGEST_FP8).log2().ceil().clamp(min=-126).exp2()
    return (values / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(dim=-1, keepdim=True) / 127
    return ((values / scales).nan_to_num_(0).round_().clamp_(-127, 127) + 128).to(torch.uint8), scales


def _to_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """A group's largest value gets a negative code, whatever its sign, so that all 16 codes are of use.

    Each of `REACHES` gives a set of codes, and least squares their scale. The best fit wins. Errors in large weights
    count for more, since those tend to meet large inputs.
    """
    columns = values.shape[-1]
    groups = F.pad(values, (0, -columns % GROUP)).unflatten(-1, (-1, GROUP))
    largest = groups.gather(-1, groups.abs().argmax(dim=-1, keepdim=True))
    shares = (groups / largest).nan_to_num_(0)
    importance, best, best_fit = shares.abs() + 0.25, torch.zeros_like(largest), torch.zeros_like(largest)
    for reach in REACHES:
        codes = (shares * -reach).round_().clamp_(-8, 7)
        products, squares = ((importance * codes * each).sum(dim=-1, keepdim=True) for each in (shares, codes))
        is_better = (fit := products.square() / squares) > best_fit
        best, best_fit = torch.where(is_better, products / squares, best), torch.where(is_better, fit, best_fit)
    scales = (best * largest).bfloat16()
    nibbles = ((groups / scales).nan_to_num_(0).round_().clamp_(-8, 7) + 8).to(torch.uint8).flatten(-2)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4)[..., : -(-columns // 2)], scales[..., 0]
