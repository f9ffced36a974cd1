"""Kernels that work on one token at a time: RoPE with the cache write, the MLP's gate, and moving entries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.rows import put
from draftwood.kernels.interface import KeyValues, Norm


@triton.jit
def _gate(out, x, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * WIDTH + at, mask=at < WIDTH).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * WIDTH + at, mask=at < WIDTH).to(tl.float32)
    put(out + row * WIDTH + at, gate * tl.sigmoid(gate) * up, at < WIDTH)


def gate(x: Tensor) -> Tensor:
    """silu(first half) * second half."""
    out = x.new_empty(len(x), width := x.shape[1] // 2)
    launch(_gate, (len(x), blocks_in(width, 1024)), out, x, WIDTH=width, BLOCK=min(block_for(width), 1024))
    return out


@triton.jit
def _turned(x, weight, angles, eps, DIM: tl.constexpr, TURNED: tl.constexpr, BLOCK: tl.constexpr):
    """One head, normalized if there is a weight, with RoPE on its first TURNED dimensions."""
    at = tl.arange(0, BLOCK)
    is_low, turns = at < TURNED // 2, at < TURNED
    partner = tl.where(is_low, at + TURNED // 2, at - TURNED // 2)
    own = tl.load(x + at, mask=at < DIM, other=0).to(tl.float32)
    other = tl.load(x + partner, mask=turns, other=0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(own * own) / DIM + eps)
        own *= scale * tl.load(weight + at, mask=at < DIM, other=0).to(tl.float32)
        other *= scale * tl.load(weight + partner, mask=turns, other=0).to(tl.float32)
    pair = tl.where(is_low, at, partner)
    cos, sin = tl.load(angles + pair, mask=turns, other=1), tl.load(angles + TURNED // 2 + pair, mask=turns, other=0)
    return own * cos + tl.where(is_low, -other, other) * sin


@triton.jit
def _store(
    qkv, queries, keys, values, slots, rotary, q_weight, k_weight, stride, eps, key_scale, value_scale,
    QUERY_HEADS: tl.constexpr, GATED: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, head, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    x, angles = qkv + token * stride + (head + GATED * tl.minimum(head, QUERY_HEADS)) * DIM, rotary + token * TURNED
    if head < QUERY_HEADS:
        query = _turned(x, q_weight, angles, eps, DIM, TURNED, BLOCK)
        put(queries + (token * QUERY_HEADS + head) * DIM + at, query, at < DIM)
    else:
        slot = tl.load(slots + token).to(tl.int64)
        place, is_kept = (slot * HEADS + head - QUERY_HEADS) * DIM + at, (at < DIM) & (slot >= 0)
        put(keys + place, _turned(x, k_weight, angles, eps, DIM, TURNED, BLOCK) / key_scale, is_kept)
        put(values + place, tl.load(x + HEADS * DIM + at, mask=at < DIM).to(tl.float32) / value_scale, is_kept)


def store(
    qkv: Tensor,
    cache: KeyValues,
    slots: Tensor,
    rotary: Tensor,
    norms: tuple[Norm, Norm] | None,
    *,
    gated: bool = False,
) -> Tensor:
    """Writes keys and values, and returns the rotated queries [tokens, heads, dim], of which there may be none."""
    heads, dim = cache.heads, cache.head_dim
    queries = qkv.new_empty(len(qkv), count := (qkv.shape[1] // dim - 2 * heads) // (1 + gated), dim)
    weights, eps = ([norm.weight for norm in norms], norms[0].eps) if norms else ([None, None], 0.0)
    launch(
        _store, (len(qkv), count + heads), qkv, queries if count else qkv, cache.keys, cache.values, slots, rotary,
        *weights, qkv.stride(0), eps, *map(float, cache.scales),
        QUERY_HEADS=count, GATED=int(gated), HEADS=heads, DIM=dim, TURNED=rotary.shape[1], BLOCK=block_for(dim),
        num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _move(first, second, sources, destinations, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    source = tl.load(sources + tl.program_id(0)).to(tl.int64)
    destination = tl.load(destinations + tl.program_id(0)).to(tl.int64)
    if (source >= 0) & (destination >= 0):
        at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.store(first + destination * WIDTH + at, tl.load(first + source * WIDTH + at, mask=at < WIDTH), at < WIDTH)
        if second is not None:
            tl.store(second + destination * WIDTH + at, tl.load(second + source * WIDTH + at, at < WIDTH), at < WIDTH)


def move(first: Tensor, second: Tensor | None, sources: Tensor, destinations: Tensor) -> None:
    as_bytes = [None if cache is None else cache.view(torch.uint8) for cache in (first, second)]
    width = first.stride(0) * first.itemsize
    block = min(block_for(width), 2048)
    launch(_move, (len(sources), blocks_in(width, block)), *as_bytes, sources, destinations, WIDTH=width, BLOCK=block)
