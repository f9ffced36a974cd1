"""Products with stacks of matrices. Codes are unpacked a tile at a time, in registers."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.stacks import Coding, Stack

_PLAIN, _FP8, _INT4 = (tl.constexpr(int(coding)) for coding in (Coding.PLAIN, Coding.FP8, Coding.INT4))


@dataclass(frozen=True, slots=True)
class Groups:
    """Products in order of their matrix, cut into tiles that each have one matrix."""

    order: Tensor  # [products] int32
    tiles: Tensor  # [1 + tiles, 4] int32: two counters, then for each its matrix, its start in `order` and its size
    height: int


@triton.jit(do_not_specialize=["count"])
def _group(order, tiles, choices, count, HEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """Each program gathers one matrix's products. Where they land depends on timing, and no result does."""
    matrix, size = tl.program_id(0), 0
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        size += tl.sum((tl.load(choices + at, mask=at < count, other=-1) == matrix).to(tl.int32))
    if size > 0:
        first, tile = tl.atomic_add(tiles, size), 1 + tl.atomic_add(tiles + 1, tl.cdiv(size, HEIGHT))
        for done in range(0, size, HEIGHT):
            entry = tiles + 4 * (tile + done // HEIGHT)
            tl.store(entry, matrix)
            tl.store(entry + 1, first + done)
            tl.store(entry + 2, tl.minimum(size - done, HEIGHT))
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            is_mine = tl.load(choices + at, mask=at < count, other=-1) == matrix
            tl.store(order + first + tl.cumsum(is_mine.to(tl.int32), 0) - 1, at, mask=is_mine)
            first += tl.sum(is_mine.to(tl.int32))


def group(choices: Tensor, matrices: int, height: int | None = None) -> Groups:
    count = len(choices)
    height = height or (16 if count <= 16 * matrices else 64)
    groups = Groups(torch.empty_like(choices), choices.new_zeros(1 + min(count, matrices + count // height), 4), height)
    launch(_group, (matrices,), groups.order, groups.tiles, choices, count, HEIGHT=height, BLOCK=1024)
    return groups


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
    PER_ITEM: tl.constexpr = 1 if CODING <= _FP8 else 2
    ITEMS: tl.constexpr = (COLUMNS + PER_ITEM - 1) // PER_ITEM
    at = start // PER_ITEM + tl.arange(0, DEPTH // PER_ITEM)[None, :]
    weights = tl.load(codes + (matrix * ROWS + rows[:, None]) * ITEMS + at, mask=at < ITEMS, other=0)
    if CODING != _PLAIN:
        if CODING == _FP8:
            weights = _as_floats(weights)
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


@triton.jit(do_not_specialize=["count"])
def _multiply(
    out, x, codes, scales, multipliers, up_codes, up_scales, up_multipliers, order, tiles, factors, count, out_stride,
    REPEATS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    place = tl.arange(0, HEIGHT)
    if order is None:
        matrix, product = tl.zeros([], tl.int64), (tl.program_id(0) * HEIGHT + place).to(tl.int64)
        is_real = product < count
    else:
        tile = tiles + 4 * (1 + tl.program_id(0))
        size = tl.load(tile + 2)
        if size == 0:
            return
        matrix, is_real = tl.load(tile).to(tl.int64), place < size
        product = tl.load(order + tl.load(tile + 1) + place, mask=is_real, other=0).to(tl.int64)
    wanted = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    rows = tl.minimum(wanted, ROWS - 1)
    sums, ups = tl.zeros([HEIGHT, WIDTH], tl.float32), tl.zeros([HEIGHT, WIDTH], tl.float32)
    for start in range(0, COLUMNS, DEPTH):
        at = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(
            x + product[:, None] // REPEATS * COLUMNS + at, mask=is_real[:, None] & (at < COLUMNS), other=0
        )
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
    if up_codes is not None:
        sums *= tl.sigmoid(sums) * ups
    if factors is not None:
        sums *= tl.load(factors + product, mask=is_real, other=0)[:, None]
    is_kept = is_real[:, None] & (wanted < ROWS)[None, :]
    tl.store(out + product[:, None] * out_stride + wanted[None, :], sums.to(out.dtype.element_ty), mask=is_kept)


def can_pair(gate: Stack, up: Stack) -> bool:
    return (gate.coding, gate.block, len(gate.tensors)) == (up.coding, up.block, len(up.tensors))


def multiply(
    x: Tensor,
    stack: Stack,
    groups: Groups | None = None,
    *,
    up: Stack | None = None,
    factors: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `Kernels.multiply`. With `up` it gives silu(stack) * up, and each product may have a factor."""
    count = len(groups.order if groups else x)
    out = x.new_empty(count, stack.rows) if out is None else out
    height = groups.height if groups else 16 if count <= 32 else 64
    # Few inputs are bound by memory, and then narrow tiles keep more multiprocessors reading.
    width, depth = (32, 128) if height == 16 and x.itemsize == 2 else (64, 64) if x.itemsize == 2 else (64, 32)
    launch(
        _multiply, (len(groups.tiles) - 1 if groups else blocks_in(count, height), blocks_in(stack.rows, width)),
        out, x.contiguous(), *_tensors(stack), *_tensors(up), groups and groups.order, groups and groups.tiles, factors,
        count, out.stride(0),
        REPEATS=count // max(len(x), 1), ROWS=stack.rows, COLUMNS=stack.columns, CODING=int(stack.coding),
        BLOCK_ROWS=stack.block[0], BLOCK_COLUMNS=stack.block[1], HEIGHT=height, WIDTH=width,
        DEPTH=min(depth, block_for(stack.columns, 32)), num_stages=3,
    )  # fmt: skip
    return out


def _tensors(stack: Stack | None) -> list[Any]:
    if stack is None:
        return [None] * 3
    is_fp8 = stack.scales is not None and stack.scales.itemsize == 1
    return [
        stack.codes,
        stack.scales.view(torch.uint8) if is_fp8 and stack.scales is not None else stack.scales,
        stack.multipliers,
    ]
