"""Products with stacks of matrices, for any number of tokens. A program goes through all columns."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.tiles import accumulate, format_of, operands
from draftwood.kernels.stacks import Stack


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


@triton.jit(do_not_specialize=["count"])
def _multiply(
    out, x, codes, scales, multipliers, up_codes, up_scales, up_multipliers, order, tiles, count, out_stride,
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
    sums, ups = accumulate(
        x + product // REPEATS * COLUMNS, is_real, None, None, codes, scales, multipliers, up_codes, up_scales,
        up_multipliers, matrix, wanted, 0, (COLUMNS + DEPTH - 1) // DEPTH,
        ROWS, COLUMNS, CODING, BLOCK_ROWS, BLOCK_COLUMNS, HEIGHT, WIDTH, DEPTH,
    )  # fmt: skip
    if up_codes is not None:
        sums *= tl.sigmoid(sums) * ups
    is_kept = is_real[:, None] & (wanted < ROWS)[None, :]
    tl.store(out + product[:, None] * out_stride + wanted[None, :], sums.to(out.dtype.element_ty), mask=is_kept)


def multiply(
    x: Tensor, stack: Stack, groups: Groups | None = None, *, up: Stack | None = None, out: Tensor | None = None
) -> Tensor:
    """As `Kernels.multiply`. With `up` it gives silu(stack) * up."""
    count = len(groups.order if groups else x)
    out = x.new_empty(count, stack.rows) if out is None else out
    height = groups.height if groups else 16 if count <= 32 else 64
    # Few inputs are bound by memory, and then narrow tiles keep more multiprocessors reading.
    width, depth = (32, 128) if height == 16 and x.itemsize == 2 else (64, 64) if x.itemsize == 2 else (64, 32)
    launch(
        _multiply, (len(groups.tiles) - 1 if groups else blocks_in(count, height), blocks_in(stack.rows, width)),
        out, x.contiguous(), *operands(stack), *operands(up), groups and groups.order, groups and groups.tiles,
        count, out.stride(0), REPEATS=count // max(len(x), 1), ROWS=stack.rows, COLUMNS=stack.columns,
        **format_of(stack), HEIGHT=height, WIDTH=width, DEPTH=min(depth, block_for(stack.columns, 32)), num_stages=3,
        num_warps=8 if height > 16 else 4,
    )  # fmt: skip
    return out
