"""Latent attention in the latent space, where all heads share each entry. No key or value is ever made.

One launch attends over splits of each row's pages, and over the trees' paths as one more split. Another merges the
splits and applies `value_up`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.cuda.latent.plan import Run
from draftwood.kernels.cuda.latent.prepare import FEW_TOKENS
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.rows import LOG2_E, LOWEST, PAGE, load_rows, softmax_step, store_rows
from draftwood.kernels.cuda.split_k import MULTIPROCESSORS, arrives_last
from draftwood.kernels.interface import LatentRule
from draftwood.kernels.layout import Batch

_SHORTEST_SPLIT = tl.constexpr(64)  # A shorter one would write more than it reads.
_TOKENS = tl.constexpr(16)  # In a tile of the merge.


@triton.jit
def _locate(block, row_starts, rows, HEADS: tl.constexpr, QUERIES: tl.constexpr):
    """With each row's queries cut into blocks: the row that has this block, its number there, and the count of all."""
    row, before, blocks = 0, 0, 0
    for done in range(0, rows, 128):
        at = done + tl.arange(0, 128)
        sizes = tl.load(row_starts + at + 1, at < rows, 0) - tl.load(row_starts + at, at < rows, 0)
        counts = tl.cdiv(sizes * HEADS, QUERIES)
        is_before = blocks + tl.cumsum(counts) <= block
        row += tl.sum(is_before.to(tl.int32))
        before += tl.sum(tl.where(is_before, counts, 0))
        blocks += tl.sum(counts)
    return row, block - before, blocks


@triton.jit(do_not_specialize=["table_stride", "depth", "tokens", "rows", "wanted", "most_splits"])
def _attend_splits(
    partial, log_totals, counts, queries, cache, row_starts, prefix_lengths, page_table, paths, table_stride, depth,
    tokens, rows, wanted, most_splits, scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr, RANK_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The programs divide the work by the rows that are there. Most of a graph's may be empty, or all."""
    _, _, blocks = _locate(0, row_starts, rows, HEADS, QUERIES)
    page_splits = tl.maximum(tl.minimum(wanted // tl.maximum(blocks, 1), most_splits), 1)
    program, splits = tl.program_id(0), page_splits + tl.minimum(depth, 1)
    if program == 0:
        size = 1 + tl.cdiv(tokens, _TOKENS) * HEADS
        for done in range(0, size, 256):
            at = done + tl.arange(0, 256)
            tl.store(counts + at, tl.where(at == 0, splits, 0), mask=at < size)
    if program >= blocks * splits:
        return
    split = program // blocks
    row, block, _ = _locate(program % blocks, row_starts, rows, HEADS, QUERIES)
    first, end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    number = block * QUERIES + tl.arange(0, QUERIES)
    token, head = first + number // HEADS, number % HEADS
    is_real, on_pages = token < end, split < page_splits

    # Each query sees the positions from `low` to `high`. The paths, end to end, are a table with pages of one slot.
    lengths = tl.load(prefix_lengths + token, mask=is_real, other=0)
    low = tl.where(on_pages, 0, token * depth)
    high = tl.where(on_pages, lengths, tl.where(is_real, low + depth, 0))
    start, stop = tl.min(low), tl.max(high)
    if on_pages:
        span = tl.cdiv(tl.cdiv(stop, page_splits), _SHORTEST_SPLIT) * _SHORTEST_SPLIT
        start, stop = split * span, tl.minimum((split + 1) * span, stop)

    own = queries + ((head // GROUP * tokens + token).to(tl.int64) * GROUP + head % GROUP) * (RANK + ROPE)
    q = load_rows(own, is_real & (start < stop), RANK, RANK_BLOCK)
    q_rope = load_rows(own + RANK, is_real & (start < stop), ROPE, ROPE_BLOCK)
    mixed, total = tl.zeros([QUERIES, RANK_BLOCK], tl.float32), tl.zeros([QUERIES], tl.float32)
    best = tl.full([QUERIES], LOWEST, tl.float32)
    table = tl.where(on_pages, page_table + row * table_stride, paths)
    for step in range(start, stop, KEYS):
        position = step + tl.arange(0, KEYS)
        page = tl.load(table + tl.where(on_pages, position // PAGE, position), mask=position < stop, other=-1)
        entries = cache + tl.where(on_pages, page * PAGE + position % PAGE, page).to(tl.int64) * (RANK + ROPE)
        latents = load_rows(entries, page >= 0, RANK, RANK_BLOCK).to(q.dtype)
        k_rope = load_rows(entries + RANK, page >= 0, ROPE, ROPE_BLOCK).to(q.dtype)
        scores = tl.dot(q, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee") * (scale * LOG2_E)
        is_seen = (page >= 0)[None, :] & (position[None, :] >= low[:, None]) & (position[None, :] < high[:, None])
        mixed, best, total = softmax_step(mixed, best, total, tl.where(is_seen, scores, float("-inf")), latents)
    has_seen, place = total > 0, (head.to(tl.int64) * tokens + token) * splits + split
    total = tl.where(has_seen, total, 1.0)
    tl.store(log_totals + place, tl.where(has_seen, best + tl.log2(total), float("-inf")), mask=is_real)
    store_rows(partial + place * RANK, mixed / total[:, None], has_seen, RANK)


@triton.jit(do_not_specialize=["first", "tokens", "rows"])
def _merge_splits(
    out, shares, counts, partial, log_totals, value_up, row_starts, first, tokens, rows,
    HEADS: tl.constexpr, RANK: tl.constexpr, VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """A program merges some columns of the latent, and multiplies them by its share of `value_up`."""
    PARTS: tl.constexpr = (RANK + COLUMNS - 1) // COLUMNS
    part, tile, head = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    token, column = tile * _TOKENS + tl.arange(0, _TOKENS), part * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.arange(0, VALUE_BLOCK)[None, :]
    is_there = (value < VALUE) & (column[:, None] < RANK)
    up = tl.load(value_up + (head * VALUE + value) * RANK + column[:, None], mask=is_there, other=0)

    splits = tl.load(counts)
    stop = tl.minimum((tile + 1) * _TOKENS, tl.load(row_starts + rows)) * splits  # Nothing was written for padding.
    # A merge is attention, too: each token sees its own splits, and their log-sum-exps are the scores.
    mixed, total = tl.zeros([_TOKENS, COLUMNS], tl.float32), tl.zeros([_TOKENS], tl.float32)
    best = tl.full([_TOKENS], LOWEST, tl.float32)
    for step in range(tile * _TOKENS * splits, stop, STEP):
        number = step + tl.arange(0, STEP)
        place = head * tokens * splits + number
        logs = tl.load(log_totals + place, mask=number < stop, other=float("-inf"))
        is_written = (logs > float("-inf"))[:, None] & (column[None, :] < RANK)
        parts = tl.load(partial + place[:, None] * RANK + column[None, :], mask=is_written, other=0)
        scores = tl.where((number // splits)[None, :] == token[:, None], logs[None, :], float("-inf"))
        mixed, best, total = softmax_step(mixed, best, total, scores, parts)
    mixed /= tl.where(total > 0, total, 1.0)[:, None]
    is_real, own = token < tokens, token * HEADS + head
    share = tl.dot(mixed.to(up.dtype), up, input_precision="ieee")
    store_rows(shares + (own * PARTS + part) * VALUE, share, is_real, VALUE)

    if arrives_last(counts + 1 + tile * HEADS + head, PARTS):
        sums, is_wanted = tl.zeros([_TOKENS, VALUE_BLOCK], tl.float32), is_real[:, None] & (value < VALUE)
        for each in tl.static_range(PARTS):
            sums += tl.load(shares + (own[:, None] * PARTS + each) * VALUE + value, is_wanted, 0, cache_modifier=".cg")
        store_rows(out + (own + first * HEADS) * VALUE, sums, is_real, VALUE)


def attend(out: Tensor, q: Tensor, rule: LatentRule, cache: Tensor, run: Run) -> None:
    """Fills the run's tokens of `out`, for its absorbed queries. Padding gets zeros."""
    (heads, value, rank), tokens, batch = rule.value_up.shape, len(q), run.batch
    counts, partial, log_totals = attend_splits(q[None], rule, cache, batch)
    rows, tiles = len(batch.page_table), blocks_in(tokens, _TOKENS.value)
    # With 32 columns, one token has 128 programs at 8 heads and a rank of 512. Many tokens have few splits.
    columns, step = (32, 256) if tokens <= FEW_TOKENS else (128, 64)
    columns = min(columns, block_for(rank))
    shares = q.new_empty((tokens, heads, parts := blocks_in(rank, columns), value), dtype=torch.float32)
    launch(
        _merge_splits, (parts, tiles, heads), out, shares, counts, partial, log_totals, rule.value_up,
        batch.row_starts, run.first, tokens, rows,
        HEADS=heads, RANK=rank, VALUE=value, VALUE_BLOCK=block_for(value), COLUMNS=columns, STEP=step, num_stages=1,
    )  # fmt: skip


def attend_splits(q: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """For queries [groups, tokens, heads of a group, width]: counts, and each split's mixed latent and log-sum-exp."""
    (groups, tokens, group, width), rank = q.shape, rule.rank
    heads = groups * group
    (rows, pages), depth, is_float32 = batch.page_table.shape, batch.paths.shape[1], q.dtype is torch.float32
    queries = min(block_for(batch.row_bound * heads), 16 if is_float32 else 32)
    # The blocks of queries, if the rows are as long as they may be, and at worst.
    blocks = blocks_in(tokens * heads, min(queries, batch.row_bound * heads))
    most_blocks = min(rows * blocks_in(batch.row_bound * heads, queries), tokens * heads // queries + rows)
    wanted = _programs_on_pages(blocks, q.device)
    most_splits = max(min(wanted // blocks, blocks_in(pages * PAGE_SIZE, _SHORTEST_SPLIT.value)), 1)
    programs = min(max(wanted, most_blocks), most_blocks * most_splits) + most_blocks * (depth > 0)

    room = heads * tokens * (most_splits + (depth > 0))  # For [heads, tokens, splits].
    partial, log_totals = q.new_empty(room, rank), q.new_empty(room, dtype=torch.float32)
    # The number of splits, then of the programs that have finished each tile of the merge. The first launch sets them.
    counts = q.new_empty(1 + blocks_in(tokens, _TOKENS.value) * heads, dtype=torch.int32)
    launch(
        _attend_splits, (programs,), partial, log_totals, counts, q, cache, batch.row_starts, batch.prefix_lengths,
        batch.page_table, batch.paths, batch.page_table.stride(0), depth, tokens, rows, wanted, most_splits, rule.scale,
        HEADS=heads, RANK=rank, ROPE=width - rank, RANK_BLOCK=block_for(rank), ROPE_BLOCK=block_for(width - rank),
        GROUP=group, QUERIES=queries, KEYS=16 if is_float32 else 32, num_warps=8, num_stages=1 if is_float32 else 2,
    )  # fmt: skip
    return counts, partial, log_totals


def _programs_on_pages(blocks: int, device: torch.device) -> int:
    """A multiprocessor holds one program. Few blocks fill the card once, with their paths. Many take two turns."""
    count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else MULTIPROCESSORS
    return count - blocks if blocks <= count // 8 else 2 * count
