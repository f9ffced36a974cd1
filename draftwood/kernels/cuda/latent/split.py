"""Absorbed attention over a cache of which each rank holds some pages.

A rank joins its splits into one partial result for each query. After the exchange, the query's own rank merges those
and applies `value_up`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.latent.absorbed import attend_splits
from draftwood.kernels.cuda.latent.prepare import FEW_TOKENS
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.rows import LOG2_E, LOWEST
from draftwood.kernels.interface import PARTIAL_TAIL, LatentRule
from draftwood.kernels.layout import Batch

_TAIL = tl.constexpr(PARTIAL_TAIL)
_TOKENS = tl.constexpr(16)  # In a tile of the merge.


@triton.jit(do_not_specialize=["tokens", "rows"])
def _join_splits(
    partials, counts, latents, log_totals, row_starts, tokens, rows,
    GROUP: tl.constexpr, RANK: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    token, head, part = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    column, splits = part * COLUMNS + tl.arange(0, COLUMNS), tl.load(counts)
    stop = tl.where(token < tl.load(row_starts + rows), splits, 0)  # Nothing was written for padding.
    mixed, total, best = tl.zeros([COLUMNS], tl.float32), tl.zeros([1], tl.float32), tl.full([1], LOWEST, tl.float32)
    for step in range(0, stop, STEP):
        number = step + tl.arange(0, STEP)
        place = (head * tokens + token) * splits + number
        logs = tl.load(log_totals + place, mask=number < stop, other=float("-inf"))
        is_written = (logs > float("-inf"))[:, None] & (column[None, :] < RANK)
        parts = tl.load(latents + place[:, None] * RANK + column[None, :], mask=is_written, other=0).to(tl.float32)
        highest = tl.maximum(best, tl.max(logs))
        weights, fading = tl.exp2(logs - highest), tl.exp2(best - highest)
        mixed = mixed * fading + tl.sum(parts * weights[:, None], 0)
        total, best = total * fading + tl.sum(weights), highest
    dtype: tl.constexpr = partials.dtype.element_ty
    has_seen = total > 0
    total = tl.where(has_seen, total, 1.0)
    partial = partials + ((head // GROUP * tokens + token) * GROUP + head % GROUP) * (RANK + _TAIL)
    tl.store(partial + column, (mixed / total).to(dtype), mask=column < RANK)
    if part == 0:
        log, at = tl.where(has_seen, (best + tl.log2(total)) / LOG2_E, 0.0), tl.arange(0, _TAIL)
        high = log.to(dtype).to(tl.float32)
        tail = tl.where(at == 0, tl.where(has_seen, high, float("-inf")), tl.where(at == 1, log - high, 0.0))
        tl.store(partial + RANK + at, tail.to(dtype))


@triton.jit
def _log_total(tails, is_real):
    high = tl.load(tails, mask=is_real, other=float("-inf")).to(tl.float32)
    return high + tl.load(tails + 1, mask=is_real, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _merge_partials(
    out, partials, value_up, tokens,
    RANKS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, VALUE: tl.constexpr,
    VALUES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program makes some of a head's values, for a tile of tokens."""
    token, head = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64), tl.program_id(1)
    value, is_real = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :], token < tokens
    first, stride = partials + (token * GROUP + head) * (RANK + _TAIL), tokens.to(tl.int64) * GROUP * (RANK + _TAIL)
    total, best = tl.zeros([_TOKENS], tl.float32), tl.full([_TOKENS], LOWEST, tl.float32)
    for sender in tl.static_range(RANKS):
        log = _log_total(first + sender * stride + RANK, is_real)
        highest = tl.maximum(best, log)
        total, best = total * tl.exp(best - highest) + tl.exp(log - highest), highest
    total = tl.where(total > 0, total, 1.0)

    sums = tl.zeros([_TOKENS, VALUES], tl.float32)
    for start in range(0, RANK, COLUMNS):
        column, mixed = start + tl.arange(0, COLUMNS), tl.zeros([_TOKENS, COLUMNS], tl.float32)
        is_there = is_real[:, None] & (column[None, :] < RANK)
        for sender in tl.static_range(RANKS):
            partial = first + sender * stride
            weight = tl.exp(_log_total(partial + RANK, is_real) - best) / total
            latents = tl.load(partial[:, None] + column[None, :], mask=is_there, other=0)
            mixed += latents.to(tl.float32) * weight[:, None]
        weights = value_up + (head * VALUE + value) * RANK + column[:, None]
        up = tl.load(weights, mask=(value < VALUE) & (column[:, None] < RANK), other=0)
        sums = tl.dot(mixed.to(up.dtype), up, sums, input_precision="ieee")
    place = out + (token[:, None] * HEADS + head) * VALUE + value
    tl.store(place, sums.to(out.dtype.element_ty), mask=is_real[:, None] & (value < VALUE))


def attend_partial(queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> Tensor:
    (ranks, tokens, group, _), rank = queries.shape, rule.rank
    splits = attend_splits(queries.contiguous(), rule, cache, batch)
    partials = queries.new_empty(ranks, tokens, group, rank + PARTIAL_TAIL)
    # Few tokens have many splits, and need narrow parts to fill the card.
    columns, step = (min(128, block_for(rank)), 32) if tokens <= FEW_TOKENS else (block_for(rank), 4)
    launch(
        _join_splits, (tokens, ranks * group, blocks_in(rank, columns)), partials, *splits, batch.row_starts, tokens,
        len(batch.page_table), GROUP=group, RANK=rank, COLUMNS=columns, STEP=step, num_stages=1,
    )  # fmt: skip
    return partials


def merge_partials(partials: Tensor, rule: LatentRule) -> Tensor:
    (ranks, tokens, group, _), (heads, value, rank) = partials.shape, rule.value_up.shape
    out = partials.new_empty(tokens, heads * value)
    values = 16 if tokens <= FEW_TOKENS else min(64, block_for(value))
    columns = min(64 if partials.dtype is torch.float32 else 128, block_for(rank))
    launch(
        _merge_partials, (blocks_in(tokens, _TOKENS.value), heads, blocks_in(value, values)), out,
        partials.contiguous(), rule.value_up, tokens,
        RANKS=ranks, GROUP=group, HEADS=heads, RANK=rank, VALUE=value, VALUES=values, COLUMNS=columns, num_warps=8,
        num_stages=1,
    )  # fmt: skip
    return out
