"""The inner loop of every product with a stack of matrices. Codes are unpacked a tile at a time, in registers."""

from typing import Any

import torch
import triton
import triton.language as tl

from draftwood.kernels.interface import Matrix, QuantizedMatrix
from draftwood.kernels.stacks import Coding, Stack

_PLAIN, _FP8, _INT8, _INT4 = (
    tl.constexpr(int(coding)) for coding in (Coding.PLAIN, Coding.FP8, Coding.INT8, Coding.INT4)
)


@triton.jit
def _as_floats(stored):
    if stored.dtype == tl.uint8:
        stored = stored.to(tl.float8e4nv, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def _unpack(
    codes, scales, matrix, rows, start, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CODING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[WIDTH, DEPTH] weights from the column `start` on, without their matrix's multiplier."""
    PER_ITEM: tl.constexpr = 1 if CODING <= _INT8 else 2
    ITEMS: tl.constexpr = (COLUMNS + PER_ITEM - 1) // PER_ITEM
    at = start // PER_ITEM + tl.arange(0, DEPTH // PER_ITEM)[None, :]
    weights = tl.load(codes + (matrix * ROWS + rows[:, None]) * ITEMS + at, mask=at < ITEMS, other=0)
    if CODING != _PLAIN:
        if CODING == _FP8:
            weights = _as_floats(weights)
        elif CODING == _INT8:
            weights = weights.to(tl.float32) - 128
        elif CODING == _INT4:
            weights = tl.interleave(weights & 15, weights >> 4).to(tl.float32) - 8
        else:  # An E2M1 code in a float16's place is 2^-14 of its value.
            nibbles = tl.interleave(weights & 15, weights >> 4).to(tl.uint16)
            weights = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384
        BLOCKS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
        scales += (matrix * ((ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS) + rows[:, None] // BLOCK_ROWS) * BLOCKS
        if BLOCKS == 1 or BLOCK_COLUMNS % DEPTH == 0:
            weights *= _as_floats(tl.load(scales + start // BLOCK_COLUMNS))
        else:
            RUN: tl.constexpr = BLOCK_COLUMNS if DEPTH % BLOCK_COLUMNS == 0 else 1  # Columns that share one load.
            block = (start + RUN * tl.arange(0, DEPTH // RUN)[None, :]) // BLOCK_COLUMNS
            factors = _as_floats(tl.load(scales + block, mask=block < BLOCKS, other=0))
            weights = tl.reshape(tl.reshape(weights, WIDTH, DEPTH // RUN, RUN) * factors[:, :, None], WIDTH, DEPTH)
    return weights


@triton.jit
def accumulate(
    x_rows, is_real, inverse_rms, norm_weight, codes, scales, multipliers, up_codes, up_scales, up_multipliers, matrix,
    wanted, first, stop, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[HEIGHT, WIDTH] sums of inputs times the `wanted` rows, over the tiles of columns from `first` to `stop`.

    The second result is the same for the up projection, if there is one. Inputs are normalized if there is a weight.
    """
    rows = tl.minimum(wanted, ROWS - 1)
    sums, ups = tl.zeros([HEIGHT, WIDTH], tl.float32), tl.zeros([HEIGHT, WIDTH], tl.float32)
    for tile in range(first, stop):
        start = tile * DEPTH
        at = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x_rows[:, None] + at, mask=is_real[:, None] & (at < COLUMNS), other=0)
        if norm_weight is not None:  # Rounded as a norm of its own would be.
            factors = inverse_rms[:, None] * tl.load(norm_weight + at, mask=at < COLUMNS, other=0).to(tl.float32)
            inputs = (inputs.to(tl.float32) * factors).to(inputs.dtype)
        w = _unpack(codes, scales, matrix, rows, start, ROWS, COLUMNS, CODING, BLOCK_ROWS, BLOCK_COLUMNS, WIDTH, DEPTH)
        sums = tl.dot(inputs, tl.trans(w.to(inputs.dtype)), sums, input_precision="ieee")
        if up_codes is not None:
            up = _unpack(
                up_codes, up_scales, matrix, rows, start, ROWS, COLUMNS, CODING, BLOCK_ROWS, BLOCK_COLUMNS, WIDTH, DEPTH
            )
            ups = tl.dot(inputs, tl.trans(up.to(inputs.dtype)), ups, input_precision="ieee")
    if multipliers is not None:
        sums *= tl.load(multipliers + matrix)
    if up_multipliers is not None:
        ups *= tl.load(up_multipliers + matrix)
    return sums, ups


def operands(stack: Stack | None) -> list[Any]:
    """Its codes, scales and multipliers, as `accumulate` takes them."""
    if stack is None:
        return [None] * 3
    scales = stack.scales
    return [
        stack.codes,
        scales.view(torch.uint8) if scales is not None and scales.itemsize == 1 else scales,
        stack.multipliers,
    ]


def format_of(stack: Stack | None, prefix: str = "") -> dict[str, int]:
    values = (int(stack.coding), *stack.block) if stack else (0, 1, 1)
    return {prefix + name: value for name, value in zip(("CODING", "BLOCK_ROWS", "BLOCK_COLUMNS"), values, strict=True)}


def name_of(stack: Stack) -> str:
    """For the autotuner."""
    blocks = "" if stack.scales is None else " in blocks of {} x {}".format(*stack.block)
    return f"{stack.coding.name} {stack.rows} x {stack.columns}{blocks}"


def stacks_of(matrix: Matrix | QuantizedMatrix) -> tuple[Stack, ...]:
    """Its rows in parts. A gated matrix has at least two."""
    if isinstance(matrix, QuantizedMatrix):
        return matrix.parts
    return tuple(map(Stack.plain, matrix.weight.chunk(1 + matrix.gated)))


def can_pair(*parts: Stack) -> bool:
    """Whether they are a gate and an up projection that one loop can read."""
    return len(parts) == 2 and len({(part.coding, part.block, part.rows, len(part.tensors)) for part in parts}) == 1
