"""The first launch of latent attention: it stores the new entries, and gives the queries the form that follows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.rows import put
from draftwood.kernels.interface import LatentRule

FEW_TOKENS = 32  # Up to here a product is bound by reading its weights, and takes narrow tiles to fill the card.


@triton.jit
def _rotated(rows, is_there, angles, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Float32 [rows, a block for ROPE], with each pair at (j, j + ROPE / 2) wherever it came from."""
    at = tl.arange(0, is_there.shape[1])[None, :]
    is_low = at < ROPE // 2
    pair = tl.where(is_low, at, at - ROPE // 2)
    low = rows + (2 * pair if INTERLEAVED else pair)
    x = tl.load(low, mask=is_there, other=0).to(tl.float32)
    y = tl.load(low + (1 if INTERLEAVED else ROPE // 2), mask=is_there, other=0).to(tl.float32)
    cos, sin = tl.load(angles + pair, mask=at < ROPE), tl.load(angles + ROPE // 2 + pair, mask=at < ROPE)
    return tl.where(is_low, x * cos - y * sin, y * cos + x * sin)


@triton.jit(do_not_specialize=["first", "tokens"])
def _prepare_latents(
    entries, cache, slots, rotary, norm_weight, queries, key_up, out, first, tokens, entry_stride, query_stride, eps,
    inverse_scale,
    HEADS: tl.constexpr, RANK: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr, PLAIN_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program for each token, then one for each tile of the product with `key_up`. None reads another's work."""
    START: tl.constexpr = PLAIN if key_up is None else RANK  # Of the rotated part of a head of `out`.
    program, plain = tl.program_id(0).to(tl.int64), tl.arange(0, PLAIN_BLOCK)
    if program < tokens:
        entry, angles = entries + (first + program) * entry_stride, rotary + (first + program) * ROPE
        slot, at, later = tl.load(slots + program).to(tl.int64), tl.arange(0, RANK_BLOCK), tl.arange(0, ROPE_BLOCK)
        latent = tl.load(entry + at, mask=at < RANK, other=0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * tl.load(norm_weight + at, at < RANK).to(tl.float32)
        place, turns = cache + slot * (RANK + ROPE), later[None, :] < ROPE
        put(place + at, latent * inverse_scale, (at < RANK) & (slot >= 0))
        key = _rotated(entry + RANK, turns, angles, ROPE, INTERLEAVED)
        put(place + RANK + later[None, :], key * inverse_scale, turns & (slot >= 0))
        if queries is not None:
            for first_head in range(0, HEADS, HEAD_BLOCK):
                heads = first_head + tl.arange(0, HEAD_BLOCK)[:, None]
                given = queries + (first + program) * query_stride + heads * (PLAIN + ROPE)
                made, is_there = out + (program * HEADS + heads) * (START + ROPE), heads < HEADS
                query = _rotated(given + PLAIN, is_there & turns, angles, ROPE, INTERLEAVED)
                put(made + START + later[None, :], query, is_there & turns)
                if key_up is None:
                    is_plain = is_there & (plain[None, :] < PLAIN)
                    tl.store(made + plain[None, :], tl.load(given + plain[None, :], mask=is_plain), mask=is_plain)
    elif key_up is not None:
        PARTS: tl.constexpr = (RANK + COLUMNS - 1) // COLUMNS
        tile = program - tokens
        token = tile // (HEADS * PARTS) * TOKENS + tl.arange(0, TOKENS)[:, None]
        head, column = tile // PARTS % HEADS, tile % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        rows = queries + (first + token) * query_stride + head * (PLAIN + ROPE)
        q = tl.load(rows + plain[None, :], mask=(token < tokens) & (plain[None, :] < PLAIN), other=0)
        weights = key_up + (head * PLAIN + plain[:, None]) * RANK + column
        up = tl.load(weights, mask=(plain[:, None] < PLAIN) & (column < RANK), other=0)
        absorbed = tl.dot(q, up, input_precision="ieee")
        put(out + (token * HEADS + head) * (RANK + ROPE) + column, absorbed, (token < tokens) & (column < RANK))


def store(entries: Tensor, rule: LatentRule, cache: Tensor, slots: Tensor, rotary: Tensor) -> None:
    _launch(entries, rule, cache, slots, rotary, None, None, None, 0)


def prepare(
    queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, slots: Tensor, rotary: Tensor, first: int,
    *, absorbs: bool,
) -> Tensor:  # fmt: skip
    """Stores the entries of the tokens from `first` on that `slots` is for, and returns their rotated queries.

    Those are [tokens, heads, rank + rope dim] if it absorbs `key_up`, and else [tokens, heads, plain dim + rope dim].
    """
    heads, plain, rank = rule.key_up.shape
    queries = _packed_by_token(queries)
    out = queries.new_empty(len(slots), heads, (rank if absorbs else plain) + rotary.shape[1])
    _launch(entries, rule, cache, slots, rotary, queries, rule.key_up if absorbs else None, out, first)
    return out


def _packed_by_token(x: Tensor) -> Tensor:
    """The tokens may lie apart, as in some columns of a wider product."""
    return x if x[:1].is_contiguous() else x.contiguous()


def _launch(
    entries: Tensor, rule: LatentRule, cache: Tensor, slots: Tensor, rotary: Tensor, queries: Tensor | None,
    key_up: Tensor | None, out: Tensor | None, first: int,
) -> None:  # fmt: skip
    (heads, plain, rank), rope, tokens = rule.key_up.shape, rotary.shape[1], len(slots)
    entries = _packed_by_token(entries)
    is_few = key_up is None or tokens <= FEW_TOKENS
    tile: dict[str, Any] = {"TOKENS": 16, "COLUMNS": 32} if is_few else {"TOKENS": 32, "COLUMNS": 64}
    tiles = 0 if key_up is None else blocks_in(tokens, tile["TOKENS"]) * heads * blocks_in(rank, tile["COLUMNS"])
    launch(
        _prepare_latents, (tokens + tiles,), entries, cache, slots, rotary, rule.norm.weight, queries, key_up, out,
        first, tokens, entries.stride(0), 0 if queries is None else queries.stride(0), rule.norm.eps,
        1 / rule.cache_scale, HEADS=heads, RANK=rank, PLAIN=plain, ROPE=rope, INTERLEAVED=rule.interleaved,
        HEAD_BLOCK=min(block_for(heads, 1), 16), RANK_BLOCK=block_for(rank), PLAIN_BLOCK=block_for(plain),
        ROPE_BLOCK=block_for(rope), **tile,
    )  # fmt: skip
