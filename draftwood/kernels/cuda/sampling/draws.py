"""Masked sampling with the noise of `kernels/sampling/noise.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.interface import Draw, TokenMasks

_BLOCK, _RANKED_BLOCK = 4096, 1024


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _scores(logits, scales, noise_scales, keys, node, at, tokens, WIDTH: tl.constexpr):
    scores = tl.load(logits + node * WIDTH + at, mask=at < WIDTH, other=float("-inf")) * tl.load(scales + node)
    noise_scale = tl.load(noise_scales + node)
    if noise_scale != 0:
        key = tl.load(keys + node)
        bits = _mix(_mix(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
        uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        rest = 1 - uniform  # -log1p(-uniform) follows, with this subtraction's rounding divided out again.
        waiting = tl.where(rest == 1, uniform, tl.log(rest) * uniform / tl.where(rest == 1, -1.0, rest - 1))
        scores -= tl.log(waiting) * noise_scale
    return scores


@triton.jit(do_not_specialize=["first_token", "mask_bytes"])
def _choose(
    best_scores, best_tokens, logits, scales, noise_scales, keys, table, choices, first_token, mask_bytes,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    node = tl.program_id(0).to(tl.int64)
    best, winners = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        token = first_token + at
        scores = _scores(logits, scales, noise_scales, keys, node, at, token, WIDTH)
        if table is not None:
            choice = tl.load(choices + node).to(tl.int64)
            bits = tl.load(table + choice * mask_bytes + (token >> 3), mask=(at < WIDTH) & (choice >= 0), other=255)
            scores = tl.where((bits.to(tl.int32) >> (token & 7)) & 1 == 1, scores, float("-inf"))
        winners, best = tl.where(scores > best, at, winners), tl.where(scores > best, scores, best)
    highest = tl.max(best)
    tl.store(best_scores + node, highest)
    tl.store(best_tokens + node, first_token + tl.min(tl.where(best == highest, winners, WIDTH - 1)))


def choose(logits: Tensor, draw: Draw, masks: TokenMasks | None, first_token: int) -> tuple[Tensor, Tensor]:
    nodes, width = logits.shape
    scores, tokens = (logits.new_empty(nodes, 1, dtype=dtype) for dtype in (torch.float32, torch.int32))
    table, choices, size = (masks.table, masks.choices, masks.table.stride(0)) if masks else (None, None, 0)
    launch(
        _choose, (nodes,), scores, tokens, logits, draw.scales, draw.noise_scales, draw.keys, table, choices,
        first_token, size, WIDTH=width, BLOCK=min(block_for(width), _BLOCK), num_warps=16,
    )  # fmt: skip
    return scores, tokens


@triton.jit(do_not_specialize=["first_token", "k"])
def _rank_blocks(
    listed_scores, listed_columns, block_totals, logits, scales, noise_scales, keys, token_ids, first_token, k,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Lists the k best of a block, best first. A NaN ranks last, and makes the block's log-sum-exp NaN."""
    node, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block = node * tl.num_programs(1) + tl.program_id(1)
    tokens = first_token + at if token_ids is None else tl.load(token_ids + at, mask=at < WIDTH, other=0)
    scores = _scores(logits, scales, noise_scales, keys, node, at, tokens, WIDTH)
    tl.store(block_totals + block, _log_sum_exp(scores))
    scores = tl.where(scores == scores, scores, float("-inf"))
    for rank in range(k):
        best, column = _best(scores, at, WIDTH)
        tl.store(listed_scores + block * k + rank, best)
        tl.store(listed_columns + block * k + rank, column)
        scores, at = tl.where(at == column, float("-inf"), scores), tl.where(at == column, WIDTH, at)


@triton.jit(do_not_specialize=["first_token", "k"])
def _merge_blocks(
    best_scores, best_tokens, log_totals, listed_scores, listed_columns, block_totals, first_token, k,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    node, is_real = tl.program_id(0).to(tl.int64), tl.arange(0, LANES) < BLOCKS
    blocks = node * BLOCKS + tl.arange(0, LANES)
    tl.store(log_totals + node, _log_sum_exp(tl.load(block_totals + blocks, mask=is_real, other=float("-inf"))))
    heads = blocks * k
    for rank in range(k):
        columns = tl.load(listed_columns + heads, mask=is_real, other=WIDTH)
        best, column = _best(tl.load(listed_scores + heads, mask=is_real, other=float("-inf")), columns, WIDTH)
        tl.store(best_scores + node * k + rank, best)
        tl.store(best_tokens + node * k + rank, first_token + column)
        heads += (columns == column).to(tl.int64)


@triton.jit
def _best(scores, columns, WIDTH: tl.constexpr):
    """The highest score and its lowest column. `WIDTH` stands for no column."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, columns, WIDTH))


@triton.jit
def _log_sum_exp(values):
    shift = tl.max(tl.where(tl.abs(values) < float("inf"), values, -3e38))
    return shift + tl.log(tl.sum(tl.exp(values - shift)))


def top_scores(logits: Tensor, draw: Draw, first_token: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `Kernels.top_scores`, in two launches. Torch's top-k and log-sum-exp take about twenty."""
    (nodes, width), k = logits.shape, min(k, logits.shape[1])
    block = min(block_for(width), _RANKED_BLOCK)
    blocks = blocks_in(width, block)

    def room(*shape: int) -> tuple[Tensor, Tensor, Tensor]:
        return logits.new_empty(*shape, k), logits.new_empty(*shape, k, dtype=torch.int32), logits.new_empty(shape)

    lists, results = room(nodes, blocks), room(nodes)
    launch(
        _rank_blocks, (nodes, blocks), *lists, logits.contiguous(), draw.scales, draw.noise_scales, draw.keys,
        draw.token_ids, first_token, k, WIDTH=width, BLOCK=block,
    )  # fmt: skip
    launch(
        _merge_blocks, (nodes,), *results, *lists, first_token, k, WIDTH=width, BLOCKS=blocks,
        LANES=block_for(blocks, 32), num_warps=1,
    )  # fmt: skip
    return results
