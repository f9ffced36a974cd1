"""Rounds matrices to fewer bits.

Eight bits are integers, not FP8: three bits of mantissa move a head's logits about four times as far.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.stacks import Coding, Stack

_GROUP = 32  # Columns that share a scale in INT4.
_PIECE = 2**24  # Values held in float32 at once.


def quantize(stack: Stack, coding: Coding, device: torch.device, home: torch.device | None = None) -> Stack:
    """To INT8 with a scale for each row, or to INT4. `device` does the work a piece at a time, and `home` holds it."""
    (count, rows), columns, home = stack.codes.shape[:2], stack.columns, home or device
    encode, group, dtype = {
        Coding.INT8: (_to_int8, columns, torch.float32),
        Coding.INT4: (_to_int4, _GROUP, torch.bfloat16),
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


def _to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(dim=-1, keepdim=True) / 127
    return ((values / scales).nan_to_num_(0).round_().clamp_(-127, 127) + 128).to(torch.uint8), scales


def _to_int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """A group's largest value gets the code -8, whatever its sign, so that all 16 codes are of use."""
    columns = values.shape[-1]
    groups = F.pad(values, (0, -columns % _GROUP)).unflatten(-1, (-1, _GROUP))
    scales = (groups.gather(-1, groups.abs().argmax(dim=-1, keepdim=True)) / -8).bfloat16()
    nibbles = ((groups / scales).nan_to_num_(0).round_().clamp_(-8, 7) + 8).to(torch.uint8).flatten(-2)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4)[..., : -(-columns // 2)], scales[..., 0]
