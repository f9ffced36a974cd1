"""RMS norms: in a launch of their own, or inside the product that follows."""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, launch
from draftwood.kernels.interface import Norm

# To normalize inside a product, each program reads all the inputs. With more than so many, that takes a launch's time.
_MOST_FUSED = 32768
_TILE = tl.constexpr(8192)


@triton.jit
def normalized(x, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One row, in float32."""
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < WIDTH, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    return values * (scale * tl.load(weight + at, mask=at < WIDTH, other=0).to(tl.float32))


@triton.jit
def inverse_rms(x, stride, count, eps, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, HEIGHT: tl.constexpr):
    """[HEIGHT], of the first `count` rows. Tiles of only TOKENS rows make this few trips to memory."""
    token, squares = tl.arange(0, TOKENS), tl.zeros([TOKENS], tl.float32)
    STEP: tl.constexpr = _TILE // TOKENS if TOKENS * COLUMNS > _TILE else triton.next_power_of_2(COLUMNS)
    for start in tl.static_range(0, COLUMNS, STEP):
        at = start + tl.arange(0, STEP)[None, :]
        values = tl.load(x + token[:, None] * stride + at, mask=(token < count)[:, None] & (at < COLUMNS), other=0)
        squares += tl.sum(values.to(tl.float32) * values.to(tl.float32), 1)
    squares = tl.sum(tl.where(tl.arange(0, HEIGHT)[:, None] == token[None, :], squares[None, :], 0), 1)
    return tl.rsqrt(squares / COLUMNS + eps)


@triton.jit
def _normalize(
    out, x, weight, gates, stride, gate_stride, eps, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = normalized(x + row * stride, weight, eps, WIDTH, BLOCK)
    if gates is not None:
        gate = tl.load(gates + row // HEADS * gate_stride + row % HEADS * WIDTH + at, mask=at < WIDTH).to(tl.float32)
        values *= gate * tl.sigmoid(gate)
    tl.store(out + row * WIDTH + at, values.to(out.dtype.element_ty), mask=at < WIDTH)


def normalize(x: Tensor, norm: Norm, gates: Tensor | None = None) -> Tensor:
    """With gates [tokens, heads * dim], x is [tokens, heads, dim], and the result has their type."""
    rows, width = x.reshape(-1, x.shape[-1]), x.shape[-1]
    out, block = (x if gates is None else gates).new_empty(x.shape), block_for(width)
    heads, gate_stride = (1, 0) if gates is None else (x.shape[1], gates.stride(0))
    launch(
        _normalize, (len(rows),), out, rows, norm.weight, gates, rows.stride(0), gate_stride, norm.eps,
        HEADS=heads, WIDTH=width, BLOCK=block, num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return out


def fuse_or_apply(x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
    """The inputs of a product, and the norm that is left for it to apply."""
    if norm is None or block_for(len(x), 1) * x.shape[1] <= _MOST_FUSED:
        return x, norm
    return normalize(x, norm), None
