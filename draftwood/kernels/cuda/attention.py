"""Attention in two passes: all of a row's tokens over splits of its pages, then each over its own path.

The second pass merges everything by log-sum-exp, and takes flash-attention's first pass as well as ours. With EXTRA
dimensions it is latent attention: they enter the scores only, and the rest of each key is also its value.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.layout import Batch

_PAGE = tl.constexpr(PAGE_SIZE)
_SHORTEST_SPLIT = tl.constexpr(128)
_MOST_SPLITS = 32
_PROGRAMS = 384  # About two for each multiprocessor.


@triton.jit
def _load(rows, is_there, START: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + START + at, mask=is_there[:, None] & (at < WIDTH), other=0.0)


@triton.jit
def _absorb(
    mixed, best, total, q, q_extra, keys, values, places, is_there, is_seen, scale,
    DIM: tl.constexpr, EXTRA: tl.constexpr, DIM_BLOCK: tl.constexpr, EXTRA_BLOCK: tl.constexpr,
):  # fmt: skip
    """One step of the running softmax, over the entries at `places`."""
    k = _load(keys + places, is_there, 0, DIM, DIM_BLOCK).to(q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if EXTRA:
        k_extra = _load(keys + places, is_there, DIM, EXTRA, EXTRA_BLOCK).to(q.dtype)
        scores = tl.dot(q_extra, tl.trans(k_extra), scores, input_precision="ieee")
        v = k
    else:
        v = _load(values + places, is_there, 0, DIM, DIM_BLOCK).to(q.dtype)
    scores = tl.where(is_seen, scores * scale, float("-inf"))
    highest = tl.maximum(best, tl.max(scores, 1))
    weights, fading = tl.exp(scores - highest[:, None]), tl.exp(best - highest)
    mixed = tl.dot(weights.to(q.dtype), v, mixed * fading[:, None], input_precision="ieee")
    return mixed, highest, total * fading + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def _prefix(
    queries, keys, values, partial, log_totals, row_starts, prefix_lengths, page_table, table_stride, tokens, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, EXTRA: tl.constexpr, DIM_BLOCK: tl.constexpr,
    EXTRA_BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, head, split = tl.program_id(1), tl.program_id(2) % HEADS, tl.program_id(2) // HEADS
    first, end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    if tl.program_id(0) * QUERIES >= (end - first) * GROUP:
        return
    number = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)  # Of a token and a member of the head's group.
    token, query_head = (first + number // GROUP).to(tl.int64), head * GROUP + number % GROUP
    is_real = token < end
    lengths = tl.load(prefix_lengths + token, mask=is_real, other=0)
    longest = tl.max(lengths)
    span = tl.cdiv(tl.cdiv(longest, tl.num_programs(2) // HEADS), _SHORTEST_SPLIT) * _SHORTEST_SPLIT
    stop = tl.minimum((split + 1) * span, longest)

    rows = queries + (token * HEADS * GROUP + query_head) * (DIM + EXTRA)
    q, q_extra = _load(rows, is_real, 0, DIM, DIM_BLOCK), _load(rows, is_real, DIM, EXTRA, EXTRA_BLOCK)
    mixed, total = tl.zeros([QUERIES, DIM_BLOCK], tl.float32), tl.zeros([QUERIES], tl.float32)
    best = tl.full([QUERIES], -1e30, tl.float32)  # Finite, so that a query which sees nothing makes no NaN.
    for start in range(split * span, stop, KEYS):
        position = start + tl.arange(0, KEYS)
        page = tl.load(page_table + row * table_stride + position // _PAGE, mask=position < stop, other=0)
        places = ((page.to(tl.int64) * _PAGE + position % _PAGE) * HEADS + head) * (DIM + EXTRA)
        mixed, best, total = _absorb(
            mixed, best, total, q, q_extra, keys, values, places, position < stop, position[None, :] < lengths[:, None],
            scale, DIM, EXTRA, DIM_BLOCK, EXTRA_BLOCK,
        )  # fmt: skip
    has_seen, at = total > 0, tl.arange(0, DIM_BLOCK)[None, :]
    total = tl.where(has_seen, total, 1.0)
    log_total = tl.where(has_seen, best + tl.log(total), float("-inf"))
    tl.store(log_totals + (split * HEADS * GROUP + query_head) * tokens + token, log_total, mask=is_real)
    rows = partial + ((split * tokens + token) * HEADS * GROUP + query_head) * DIM
    tl.store(rows[:, None] + at, mixed / total[:, None], mask=has_seen[:, None] & (at < DIM))


@triton.jit(do_not_specialize=["depth", "splits"])
def _paths(
    out, queries, keys, values, partial, log_totals, slots, prefix_lengths, paths, depth, splits, scale, value_scale,
    gates, gate_token_stride, gate_head_stride, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    EXTRA: tl.constexpr, DIM_BLOCK: tl.constexpr, EXTRA_BLOCK: tl.constexpr,
):  # fmt: skip
    token, tokens, head = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.program_id(1)
    member = tl.program_id(2) * 16 + tl.arange(0, 16)
    query_head, is_real = head * GROUP + member, (member < GROUP) & (tl.load(slots + token) >= 0)
    mixed, total = tl.zeros([16, DIM_BLOCK], tl.float32), tl.zeros([16], tl.float32)
    best = tl.full([16], -1e30, tl.float32)
    # For an empty prefix, flash-attention was given one entry of no meaning.
    has_prefix = is_real & (tl.load(prefix_lengths + token) > 0)
    for split in range(splits):
        place = (split * HEADS * GROUP + query_head) * tokens + token
        log_total = tl.load(log_totals + place, mask=has_prefix, other=float("-inf"))
        rows = partial + ((split * tokens + token) * HEADS * GROUP + query_head) * DIM
        part = _load(rows, log_total > float("-inf"), 0, DIM, DIM_BLOCK).to(tl.float32)
        highest = tl.maximum(best, log_total)
        weight, fading = tl.exp(log_total - highest), tl.exp(best - highest)
        mixed, total, best = mixed * fading[:, None] + part * weight[:, None], total * fading + weight, highest

    rows = queries + (token * HEADS * GROUP + query_head) * (DIM + EXTRA)
    q, q_extra = _load(rows, is_real, 0, DIM, DIM_BLOCK), _load(rows, is_real, DIM, EXTRA, EXTRA_BLOCK)
    for start in range(0, depth, 16):
        step = start + tl.arange(0, 16)
        slot = tl.load(paths + token * depth + step, mask=step < depth, other=-1).to(tl.int64)
        mixed, best, total = _absorb(
            mixed, best, total, q, q_extra, keys, values, (slot * HEADS + head) * (DIM + EXTRA), slot >= 0,
            (slot >= 0)[None, :], scale, DIM, EXTRA, DIM_BLOCK, EXTRA_BLOCK,
        )  # fmt: skip
    mixed *= value_scale / tl.where(total > 0, total, 1.0)[:, None]
    if gates is not None:
        rows = gates + token * gate_token_stride + query_head * gate_head_stride
        mixed *= tl.sigmoid(_load(rows, is_real, 0, DIM, DIM_BLOCK).to(tl.float32))
    at, rows = tl.arange(0, DIM_BLOCK)[None, :], out + (token * HEADS * GROUP + query_head) * DIM
    tl.store(rows[:, None] + at, mixed.to(out.dtype.element_ty), mask=(member < GROUP)[:, None] & (at < DIM))


def attend_prefix(q: Tensor, keys: Tensor, values: Tensor, batch: Batch, scale: float) -> tuple[Tensor, Tensor]:
    """Outputs [splits, tokens, query heads, dim] and their log-sum-exps [splits, query heads, tokens]."""
    (tokens, query_heads, _), (rows, pages), shape = q.shape, batch.page_table.shape, _shape(q, keys, values)
    is_wide, is_float32 = shape["DIM"] > 128, q.dtype is torch.float32
    queries = min(block_for(batch.row_bound * shape["GROUP"]), 16 if is_float32 else 32 if is_wide else 64)
    wanted = _PROGRAMS // (blocks_in(tokens * shape["GROUP"], queries) * shape["HEADS"])
    splits = max(min(wanted, _MOST_SPLITS, blocks_in(pages * PAGE_SIZE, _SHORTEST_SPLIT.value)), 1)
    partial = q.new_empty((splits, tokens, query_heads, shape["DIM"]), dtype=torch.float32)
    log_totals = q.new_empty((splits, query_heads, tokens), dtype=torch.float32)
    launch(
        _prefix, (blocks_in(batch.row_bound * shape["GROUP"], queries), rows, splits * shape["HEADS"]),
        q, keys, values, partial, log_totals, batch.row_starts, batch.prefix_lengths, batch.page_table,
        batch.page_table.stride(0), tokens, scale,
        **shape, QUERIES=queries, KEYS=16 if is_float32 else 32 if is_wide else 64, num_stages=1 if is_float32 else 2,
    )  # fmt: skip
    return partial, log_totals


def attend_paths(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    prefix: tuple[Tensor, Tensor],
    scales: tuple[float, float],
    gates: Tensor | None = None,
) -> Tensor:
    """[tokens, query heads, dim], which is zero for padding. The scales are of the scores and of the values."""
    shape = _shape(q, keys, values)
    out = q.new_empty(*q.shape[:2], shape["DIM"])
    launch(
        _paths, (len(q), shape["HEADS"], blocks_in(shape["GROUP"], 16)), out, q, keys, values, *prefix, batch.slots,
        batch.prefix_lengths, batch.paths, batch.paths.shape[1], len(prefix[0]), *map(float, scales),
        gates, *((0, 0) if gates is None else gates.stride()[:2]), **shape, num_stages=1,
    )  # fmt: skip
    return out


def _shape(q: Tensor, keys: Tensor, values: Tensor) -> dict[str, Any]:
    dim, extra = values.shape[2], keys.shape[2] - values.shape[2]
    blocks = {"DIM_BLOCK": block_for(dim), "EXTRA_BLOCK": block_for(extra), "num_warps": 8 if dim > 128 else 4}
    return {"HEADS": keys.shape[1], "GROUP": q.shape[1] // keys.shape[1], "DIM": dim, "EXTRA": extra, **blocks}
