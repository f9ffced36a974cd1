"""The experts of at most 16 tokens in two launches, with the shared expert as one more.

Nothing groups the tokens first. Each choice has its programs, and those of an expert's first choice work for every
token that chose it, so its weights are read once. The shared expert has the number -1, so that it starts first: it is
seldom quantized, and takes longest. In the buffers, its rows follow those of the choices.
"""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.experts.combine import combine_tile, shared_weights_of
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.split_k import MULTIPROCESSORS, Split, add_splits, arrives_last
from draftwood.kernels.cuda.tiles import accumulate, can_pair, format_of, operands, stacks_of
from draftwood.kernels.interface import Experts

MOST_TOKENS = 16
_HEIGHT = tl.constexpr(MOST_TOKENS)
_PROGRAMS = 2 * MULTIPROCESSORS  # A tile of 4-bit weights is small, so it takes more to keep the memory busy.


@triton.jit
def _takers(choices, number, count, PER_TOKEN: tl.constexpr):
    """A choice's expert, each token's row in the buffers, and the tokens that the choice works for."""
    token, slot = tl.arange(0, _HEIGHT), tl.arange(0, triton.next_power_of_2(PER_TOKEN))[None, :]
    numbers, expert = token[:, None] * PER_TOKEN + slot, tl.load(choices + tl.maximum(number, 0))
    chosen = tl.load(choices + numbers, mask=(token < count)[:, None] & (slot < PER_TOKEN), other=-1)
    rows = tl.min(tl.where(chosen == expert, numbers, _HEIGHT * PER_TOKEN), 1)
    is_taker = tl.where(number < 0, token < count, (rows < _HEIGHT * PER_TOKEN) & (tl.min(rows, 0) == number))
    return expert.to(tl.int64), tl.where(number < 0, count * PER_TOKEN + token, rows), is_taker


@triton.jit(do_not_specialize=["count"])
def _expand(
    inner, x, choices, gate_codes, gate_scales, gate_multipliers, up_codes, up_scales, up_multipliers,
    shared_codes, shared_scales, shared_multipliers, shared_up_codes, shared_up_scales, shared_up_multipliers,
    partials, counters, count, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CODING: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, SHARED_CODING: tl.constexpr,
    SHARED_BLOCK_ROWS: tl.constexpr, SHARED_BLOCK_COLUMNS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """silu(gate) * up."""
    block, split, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    number = tl.program_id(2) - (0 if shared_codes is None else 1)
    expert, rows, is_taker = _takers(choices, number, count, PER_TOKEN)
    if tl.max(is_taker.to(tl.int32), 0) == 0:
        return
    x_rows, wanted = x + tl.arange(0, _HEIGHT) * COLUMNS, block * WIDTH + tl.arange(0, WIDTH)
    first, stop = split * SPAN, tl.minimum((split + 1) * SPAN, (COLUMNS + DEPTH - 1) // DEPTH)
    gates, ups = tl.zeros([_HEIGHT, WIDTH], tl.float32), tl.zeros([_HEIGHT, WIDTH], tl.float32)
    if number >= 0:
        gates, ups = accumulate(
            x_rows, is_taker, None, None, gate_codes, gate_scales, gate_multipliers, up_codes, up_scales,
            up_multipliers, expert, wanted, first, stop,
            ROWS, COLUMNS, CODING, BLOCK_ROWS, BLOCK_COLUMNS, _HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
    elif shared_codes is not None:
        gates, ups = accumulate(
            x_rows, is_taker, None, None, shared_codes, shared_scales, shared_multipliers, shared_up_codes,
            shared_up_scales, shared_up_multipliers, 0, wanted, first, stop,
            ROWS, COLUMNS, SHARED_CODING, SHARED_BLOCK_ROWS, SHARED_BLOCK_COLUMNS, _HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
    counter = counters + tl.program_id(2) * blocks + block
    gates, ups, is_taker = add_splits(
        gates, ups, is_taker, partials, rows * blocks + block, counter, split, SPLITS, True, WIDTH
    )
    values, is_kept = gates * tl.sigmoid(gates) * ups, is_taker[:, None] & (wanted < ROWS)[None, :]
    tl.store(inner + rows[:, None] * ROWS + wanted[None, :], values.to(inner.dtype.element_ty), mask=is_kept)


@triton.jit(do_not_specialize=["count"])
def _contract(
    out, inner, choices, codes, scales, multipliers, shared_codes, shared_scales, shared_multipliers, outputs, weights,
    shared_weights, residual, counters, count, WEIGHTS: tl.constexpr, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, CODING: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    SHARED_CODING: tl.constexpr, SHARED_BLOCK_ROWS: tl.constexpr, SHARED_BLOCK_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The down projections. The last program of a block of rows combines them."""
    block, number = tl.program_id(0), tl.program_id(1) - (0 if shared_codes is None else 1)
    expert, rows, is_taker = _takers(choices, number, count, PER_TOKEN)
    x_rows, wanted = inner + rows * COLUMNS, block * WIDTH + tl.arange(0, WIDTH)
    TILES: tl.constexpr = (COLUMNS + DEPTH - 1) // DEPTH
    if tl.max(is_taker.to(tl.int32), 0) > 0:
        sums = tl.zeros([_HEIGHT, WIDTH], tl.float32)
        if number >= 0:
            sums = accumulate(
                x_rows, is_taker, None, None, codes, scales, multipliers, None, None, None, expert, wanted, 0, TILES,
                ROWS, COLUMNS, CODING, BLOCK_ROWS, BLOCK_COLUMNS, _HEIGHT, WIDTH, DEPTH,
            )[0]  # fmt: skip
        elif shared_codes is not None:
            sums = accumulate(
                x_rows, is_taker, None, None, shared_codes, shared_scales, shared_multipliers, None, None, None, 0,
                wanted, 0, TILES,
                ROWS, COLUMNS, SHARED_CODING, SHARED_BLOCK_ROWS, SHARED_BLOCK_COLUMNS, _HEIGHT, WIDTH, DEPTH,
            )[0]  # fmt: skip
        is_stored = is_taker[:, None] & (wanted < ROWS)[None, :]
        tl.store(outputs + rows[:, None] * ROWS + wanted[None, :], sums.to(outputs.dtype.element_ty), mask=is_stored)
    if arrives_last(counters + block, tl.num_programs(1)):
        token = tl.arange(0, _HEIGHT)[:, None]
        combine_tile(
            out, outputs, weights, None if shared_codes is None else outputs + count * PER_TOKEN * ROWS, shared_weights,
            residual, tl.minimum(token, count - 1), wanted[None, :], (token < count) & (wanted < ROWS)[None, :],
            WEIGHTS, PER_TOKEN, ROWS,
        )  # fmt: skip


def may_take(experts: Experts) -> bool:
    if shared := experts.shared:
        gate_up = stacks_of(shared.gate_up)
        if not can_pair(*gate_up) or gate_up[0].rows != experts.gate.rows:
            return False
    return can_pair(experts.gate, experts.up)


def mix(
    x: Tensor, experts: Experts, choices: Tensor, weights: Tensor, residual: Tensor | None, counters: Tensor
) -> Tensor:
    (count, per_token), rows, hidden, shared = choices.shape, experts.gate.rows, experts.down.rows, experts.shared
    shared_gate, shared_up, shared_down = (
        (*stacks_of(shared.gate_up), *stacks_of(shared.down)) if shared else [None] * 3
    )
    numbers, lines = count * per_token + bool(shared), count * (per_token + bool(shared))
    inner, outputs, out = x.new_empty(lines, rows), x.new_empty(lines, hidden), x.new_empty(count, hidden)

    width, depth = 32, min(128 if x.itemsize == 2 else 32, block_for(columns := x.shape[1], 32))
    blocks = blocks_in(rows, width)
    # By a power of two of tokens, so that the warm-up meets every variant.
    split = Split.of(blocks_in(columns, depth), blocks * block_for(count, 1) * per_token, _PROGRAMS)
    launch(
        _expand, (blocks, split.count, numbers), inner, x, choices, *operands(experts.gate), *operands(experts.up),
        *operands(shared_gate), *operands(shared_up), split.partials(x, lines * blocks, 2 * width),
        counters[: numbers * blocks], count, PER_TOKEN=per_token, ROWS=rows, COLUMNS=columns, **format_of(experts.gate),
        **format_of(shared_gate, "SHARED_"), WIDTH=width, DEPTH=depth, SPLITS=split.count, SPAN=split.span,
        num_stages=3,
    )  # fmt: skip

    width, depth = min(128, block_for(hidden)), min(64 if x.itemsize == 2 else 32, block_for(rows, 32))
    blocks = blocks_in(hidden, width)
    launch(
        _contract, (blocks, numbers), out, inner, choices, *operands(experts.down), *operands(shared_down), outputs,
        weights, shared_weights_of(weights, per_token), residual, counters[:blocks], count, WEIGHTS=weights.shape[1],
        PER_TOKEN=per_token, ROWS=hidden, COLUMNS=rows, **format_of(experts.down), **format_of(shared_down, "SHARED_"),
        WIDTH=width, DEPTH=depth, num_warps=8, num_stages=2,
    )  # fmt: skip
    return out
