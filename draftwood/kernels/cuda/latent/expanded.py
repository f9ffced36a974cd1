"""Latent attention for prompts: each head's keys and values are made from the cache, one piece at a time.

At DeepSeek's sizes a query then spends 320 multiplications on a key, and not the 1,088 of the absorbed form.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.latent.plan import Piece, Run
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.rows import LOG2_E, LOWEST, PAGE, load_rows, softmax_step, store_rows
from draftwood.kernels.interface import LatentRule
from draftwood.kernels.layout import Batch

# From queries [tokens, heads, key dim] and a piece's keys and values [positions, heads, key dim + value dim] to
# outputs [tokens, heads, value dim], which may be a view, and their log-sum-exps [heads, tokens].
AttendPiece = Callable[[Tensor, Tensor, LatentRule, Batch, Piece], tuple[Tensor, Tensor]]


@triton.jit(do_not_specialize=["table_stride", "start"])
def _expand(
    expanded, cache, key_up, value_up, page_table, key_starts, table_stride, start,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, PLAIN_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, RANK: tl.constexpr, KEYS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, row, number = tl.program_id(0), tl.program_id(2), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    first_key = tl.load(key_starts + row)
    size = tl.load(key_starts + row + 1) - first_key
    if tl.program_id(1) * KEYS >= size:
        return
    is_there, position = number < size, start + number
    page = tl.load(page_table + row * table_stride + position // PAGE, mask=is_there, other=0)
    entries = cache + (page.to(tl.int64) * PAGE + position % PAGE) * (RANK + ROPE)
    plain, value = tl.arange(0, PLAIN_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    keys, values = tl.zeros([KEYS, PLAIN_BLOCK], tl.float32), tl.zeros([KEYS, VALUE_BLOCK], tl.float32)
    for step in range(0, RANK, STEP):
        at = step + tl.arange(0, STEP)
        latents = tl.load(entries[:, None] + at[None, :], mask=is_there[:, None] & (at[None, :] < RANK), other=0.0)
        latents, inner = latents.to(key_up.dtype.element_ty), at[:, None]
        up = tl.load(key_up + (head * PLAIN + plain) * RANK + inner, mask=(plain < PLAIN) & (inner < RANK), other=0)
        keys = tl.dot(latents, up, keys, input_precision="ieee")
        up = tl.load(value_up + (head * VALUE + value) * RANK + inner, mask=(value < VALUE) & (inner < RANK), other=0)
        values = tl.dot(latents, up, values, input_precision="ieee")
    rows = expanded + ((first_key + number).to(tl.int64) * HEADS + head) * (PLAIN + ROPE + VALUE)
    store_rows(rows, keys, is_there, PLAIN)
    store_rows(rows + PLAIN, load_rows(entries + RANK, is_there, ROPE, ROPE_BLOCK), is_there, ROPE)
    store_rows(rows + PLAIN + ROPE, values, is_there, VALUE)


@triton.jit
def _mix(
    mixed, best, total, q, q_rope, rows, is_there, is_seen, scale,
    PLAIN: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """The keys have two parts, since 192 is no power of two."""
    scores = tl.dot(q, tl.trans(load_rows(rows, is_there, PLAIN, q.shape[1])), input_precision="ieee")
    k_rope = load_rows(rows + PLAIN, is_there, ROPE, q_rope.shape[1])
    scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee") * scale
    if is_seen is not None:
        scores = tl.where(is_seen, scores, float("-inf"))
    return softmax_step(mixed, best, total, scores, load_rows(rows + PLAIN + ROPE, is_there, VALUE, mixed.shape[1]))


@triton.jit(do_not_specialize=["start", "tokens"])
def _attend_piece(
    out, log_totals, queries, expanded, row_starts, prefix_lengths, key_starts, start, tokens, scale,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, PLAIN_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(2)
    block = tl.num_programs(1) - 1 - tl.program_id(1)  # The last tokens see the most, so they start first.
    first, end = tl.load(row_starts + row) + block * QUERIES, tl.load(row_starts + row + 1)
    if first >= end:
        return
    token, first_key = first + tl.arange(0, QUERIES), tl.load(key_starts + row)
    is_real, size = token < end, tl.load(key_starts + row + 1) - first_key
    lengths = tl.minimum(tl.maximum(tl.load(prefix_lengths + token, mask=is_real, other=0) - start, 0), size)
    common, longest = tl.min(tl.where(is_real, lengths, size)) // KEYS * KEYS, tl.max(lengths)

    place = token.to(tl.int64) * HEADS + head
    q = load_rows(queries + place * (PLAIN + ROPE), is_real, PLAIN, PLAIN_BLOCK)
    q_rope = load_rows(queries + place * (PLAIN + ROPE) + PLAIN, is_real, ROPE, ROPE_BLOCK)
    mixed, total = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32), tl.zeros([QUERIES], tl.float32)
    best = tl.full([QUERIES], LOWEST, tl.float32)
    WIDTH: tl.constexpr = PLAIN + ROPE + VALUE
    expanded += (first_key.to(tl.int64) * HEADS + head) * WIDTH
    scale *= LOG2_E
    for step in range(0, common, KEYS):  # Every query sees these keys.
        rows, whole = expanded + (step + tl.arange(0, KEYS)) * (HEADS * WIDTH), tl.full([KEYS], 1, tl.int1)
        mixed, best, total = _mix(mixed, best, total, q, q_rope, rows, whole, None, scale, PLAIN, ROPE, VALUE)
    for step in range(common, longest, KEYS):
        number = step + tl.arange(0, KEYS)
        mixed, best, total = _mix(
            mixed, best, total, q, q_rope, expanded + number * (HEADS * WIDTH), number < longest,
            number[None, :] < lengths[:, None], scale, PLAIN, ROPE, VALUE,
        )  # fmt: skip
    total = tl.where(total > 0, total, 1.0)
    tl.store(log_totals + head * tokens + token, (best + tl.log2(total)) / LOG2_E, mask=is_real)
    store_rows(out + place * VALUE, mixed / total[:, None], is_real, VALUE)


@triton.jit(do_not_specialize=["first", "tokens", "has_earlier"])
def _merge_piece(
    out, merged, merged_logs, earlier, earlier_logs, part, part_logs, first, tokens, has_earlier,
    HEADS: tl.constexpr, VALUE: tl.constexpr, PART_STRIDE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    head, token = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    is_real, place, log_place = token < tokens, token.to(tl.int64) * HEADS + head, head * tokens + token
    goes_on = is_real & (has_earlier != 0)
    old_log = tl.load(earlier_logs + log_place, mask=goes_on, other=float("-inf"))
    new_log = tl.load(part_logs + log_place, mask=is_real, other=0)
    highest = tl.maximum(old_log, new_log)
    old_weight, new_weight = tl.exp(old_log - highest), tl.exp(new_log - highest)
    mixed = load_rows(earlier + place * VALUE, goes_on, VALUE, VALUE_BLOCK) * old_weight[:, None]
    mixed += load_rows(part + place * PART_STRIDE, is_real, VALUE, VALUE_BLOCK).to(tl.float32) * new_weight[:, None]
    mixed /= (old_weight + new_weight)[:, None]
    tl.store(merged_logs + log_place, highest + tl.log(old_weight + new_weight), mask=is_real)
    store_rows(merged + place * VALUE, mixed, is_real, VALUE)
    store_rows(out + (place + first * HEADS) * VALUE, mixed, is_real, VALUE)


def attend(out: Tensor, q: Tensor, rule: LatentRule, cache: Tensor, run: Run, attend_piece: AttendPiece) -> None:
    """Fills the run's tokens of `out`, for its rotated queries."""
    (tokens, heads, key_dim), (_, value, rank), table = q.shape, rule.value_up.shape, run.batch.page_table
    workspace = q.new_empty(run.capacity, heads, key_dim + value)
    # The pieces so far, in float32. Each merge reads one pair and writes the other.
    sums = [
        [q.new_empty(size, dtype=torch.float32) for size in ((tokens, heads, value), (heads, tokens))] for _ in "ab"
    ]
    for number, piece in enumerate(run.pieces):
        launch(
            _expand, (heads, blocks_in(piece.longest, 64), len(table)), workspace, cache, rule.key_up, rule.value_up,
            table, piece.key_starts, table.stride(0), piece.start,
            **_shape(q, rule), RANK=rank, KEYS=64, STEP=64 // q.itemsize, num_warps=8, num_stages=3,
        )  # fmt: skip
        part, part_logs = attend_piece(q, workspace[: piece.size], rule, run.batch, piece)
        launch(
            _merge_piece, (heads, blocks_in(tokens, 16)), out, *sums[0], *sums[1], part, part_logs, run.first, tokens,
            int(number > 0), HEADS=heads, VALUE=value, PART_STRIDE=part.stride(1), VALUE_BLOCK=block_for(value),
            TOKENS=16,
        )  # fmt: skip
        sums.reverse()


def attend_piece(q: Tensor, expanded: Tensor, rule: LatentRule, batch: Batch, piece: Piece) -> tuple[Tensor, Tensor]:
    """The `AttendPiece` in Triton."""
    tokens, (heads, value, _) = len(q), rule.value_up.shape
    out, log_totals = q.new_empty(tokens, heads, value), q.new_empty((heads, tokens), dtype=torch.float32)
    # Two programs fit on an SM120 multiprocessor.
    queries, keys = (32, 16) if q.dtype is torch.float32 else (64, 32)
    launch(
        _attend_piece, (heads, blocks_in(batch.row_bound, queries), len(batch.page_table)), out, log_totals, q,
        expanded, batch.row_starts, batch.prefix_lengths, piece.key_starts, piece.start, tokens, rule.scale,
        **_shape(q, rule), QUERIES=queries, KEYS=keys, num_stages=2,
    )  # fmt: skip
    return out, log_totals


def _shape(q: Tensor, rule: LatentRule) -> dict[str, int]:
    heads, plain, _ = rule.key_up.shape
    widths = {"PLAIN": plain, "ROPE": q.shape[2] - plain, "VALUE": rule.value_up.shape[1]}
    return {"HEADS": heads, **widths, **{f"{name}_BLOCK": block_for(width) for name, width in widths.items()}}
