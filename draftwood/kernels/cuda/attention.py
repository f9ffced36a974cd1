"""Attention in two passes: all of a row's tokens over splits of its pages, then each over its own path.

The second pass merges everything by log-sum-exp, and takes flash-attention's first pass as well as ours.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.rows import LOG2_E, LOWEST, PAGE, load_rows, softmax_step, store_rows
from draftwood.kernels.cuda.split_k import MULTIPROCESSORS
from draftwood.kernels.layout import Batch

_SHORTEST_SPLIT = tl.constexpr(64)
_MOST_SPLITS = MULTIPROCESSORS  # A rank may have one KV head, and a step one row.
_PROGRAMS = 2 * MULTIPROCESSORS
_SPLITS, _NODES = tl.constexpr(32), tl.constexpr(16)  # In one round of the second pass.


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def _prefix(
    queries, keys, values, partial, log_totals, row_starts, prefix_lengths, page_table, table_stride, tokens, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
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

    q = load_rows(queries + (token * HEADS * GROUP + query_head) * DIM, is_real, DIM, BLOCK)
    mixed, total = tl.zeros([QUERIES, BLOCK], tl.float32), tl.zeros([QUERIES], tl.float32)
    best = tl.full([QUERIES], LOWEST, tl.float32)
    for start in range(split * span, stop, KEYS):
        position = start + tl.arange(0, KEYS)
        page = tl.load(page_table + row * table_stride + position // PAGE, mask=position < stop, other=0)
        places = ((page.to(tl.int64) * PAGE + position % PAGE) * HEADS + head) * DIM
        k = load_rows(keys + places, position < stop, DIM, BLOCK).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        v = load_rows(values + places, position < stop, DIM, BLOCK).to(q.dtype)
        scores = tl.where(position[None, :] < lengths[:, None], scores * (scale * LOG2_E), float("-inf"))
        mixed, best, total = softmax_step(mixed, best, total, scores, v)
    has_seen = total > 0
    total = tl.where(has_seen, total, 1.0)
    log_total = tl.where(has_seen, (best + tl.log2(total)) / LOG2_E, float("-inf"))
    tl.store(log_totals + (split * HEADS * GROUP + query_head) * tokens + token, log_total, mask=is_real)
    rows = partial + ((split * tokens + token) * HEADS * GROUP + query_head) * DIM
    store_rows(rows, mixed / total[:, None], has_seen, DIM)


@triton.jit
def _merge(mixed, best, total, scores, values):
    """One round of one query's running softmax."""
    highest = tl.maximum(best, tl.max(scores))
    weights, fading = tl.exp(scores - highest), tl.exp(best - highest)
    mixed = mixed * fading + tl.sum(weights[:, None] * values.to(tl.float32), 0)
    return mixed, highest, total * fading + tl.sum(weights)


@triton.jit(do_not_specialize=["depth", "splits"])
def _paths(
    out, queries, keys, values, partial, log_totals, slots, prefix_lengths, paths, depth, splits, scale, value_scale,
    gates, gate_token_stride, gate_head_stride, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each query, to which a split is one more entry, with its log-sum-exp for a score."""
    token, tokens, head = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.program_id(1)
    at, never, is_real = tl.arange(0, BLOCK), float("-inf"), tl.load(slots + token) >= 0
    mixed, best, total = tl.zeros([BLOCK], tl.float32), tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    # For an empty prefix, flash-attention was given one entry of no meaning.
    has_prefix = is_real & (tl.load(prefix_lengths + token) > 0)
    for start in range(0, splits, _SPLITS):
        split = (start + tl.arange(0, _SPLITS)).to(tl.int64)
        places = (split * HEADS * GROUP + head) * tokens + token
        scores = tl.load(log_totals + places, mask=has_prefix & (split < splits), other=never)
        parts = load_rows(partial + ((split * tokens + token) * HEADS * GROUP + head) * DIM, scores > never, DIM, BLOCK)
        mixed, best, total = _merge(mixed, best, total, scores, parts)

    own = (token * HEADS * GROUP + head) * DIM + at
    q = tl.load(queries + own, mask=is_real & (at < DIM), other=0).to(tl.float32)
    for start in range(0, depth, _NODES):
        step = start + tl.arange(0, _NODES)
        slot = tl.load(paths + token * depth + step, mask=step < depth, other=-1).to(tl.int64)
        entries = (slot * HEADS + head // GROUP) * DIM
        products = tl.sum(load_rows(keys + entries, slot >= 0, DIM, BLOCK).to(tl.float32) * q[None, :], 1)
        v = load_rows(values + entries, slot >= 0, DIM, BLOCK)
        mixed, best, total = _merge(mixed, best, total, tl.where(slot >= 0, products * scale, never), v)
    mixed *= value_scale / tl.where(total > 0, total, 1.0)
    if gates is not None:
        gate = tl.load(gates + token * gate_token_stride + head * gate_head_stride + at, is_real & (at < DIM), other=0)
        mixed *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out + own, mixed.to(out.dtype.element_ty), mask=at < DIM)


def attend_prefix(q: Tensor, keys: Tensor, values: Tensor, batch: Batch, scale: float) -> tuple[Tensor, Tensor]:
    """Outputs [splits, tokens, query heads, dim] and their log-sum-exps [splits, query heads, tokens]."""
    (tokens, query_heads, dim), (rows, pages), shape = q.shape, batch.page_table.shape, _shape(q, keys)
    is_wide, is_float32 = dim > 128, q.dtype is torch.float32
    queries = min(block_for(batch.row_bound * shape["GROUP"]), 16 if is_float32 else 32 if is_wide else 64)
    wanted = _PROGRAMS // (blocks_in(tokens * shape["GROUP"], queries) * shape["HEADS"])
    splits = max(min(wanted, _MOST_SPLITS, blocks_in(pages * PAGE_SIZE, _SHORTEST_SPLIT.value)), 1)
    partial = q.new_empty((splits, tokens, query_heads, dim), dtype=torch.float32)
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
    out, gate_strides = q.new_empty(q.shape), (0, 0) if gates is None else gates.stride()[:2]
    launch(
        _paths, tuple(q.shape[:2]), out, q, keys, values, *prefix, batch.slots, batch.prefix_lengths, batch.paths,
        batch.paths.shape[1], len(prefix[0]), *map(float, scales), gates, *gate_strides, **_shape(q, keys),
        num_stages=1,
    )  # fmt: skip
    return out


def _shape(q: Tensor, keys: Tensor) -> dict[str, int]:
    (_, query_heads, dim), heads = q.shape, keys.shape[1]
    warps = 8 if dim > 128 else 4
    return {"HEADS": heads, "GROUP": query_heads // heads, "DIM": dim, "BLOCK": block_for(dim), "num_warps": warps}
