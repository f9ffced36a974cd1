"""What the attention kernels share: loading and storing rows of a cache, and a running softmax over them."""

import triton
import triton.language as tl

from draftwood.core.config import PAGE_SIZE

PAGE = tl.constexpr(PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # Starts a running maximum. It is finite, so that a query which sees nothing makes no NaN.


@triton.jit
def load_rows(rows, is_there, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + at, mask=is_there[:, None] & (at < WIDTH), other=0.0)


@triton.jit
def store_rows(rows, values, is_there, WIDTH: tl.constexpr):
    at = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + at, values.to(rows.dtype.element_ty), mask=is_there[:, None] & (at < WIDTH))


@triton.jit
def softmax_step(mixed, best, total, scores, values):
    """Adds `values` [keys, width] to a running softmax. `scores` [queries, keys] are logarithms to base 2."""
    highest = tl.maximum(best, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - highest[:, None]), tl.exp2(best - highest)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None], input_precision="ieee")
    return mixed, highest, total * fading + tl.sum(weights, 1)


@triton.jit
def put(pointers, values, mask):
    """Stores float32 values, within the range of an FP8 cache if that is where they go."""
    if pointers.dtype.element_ty == tl.float8e4nv:
        values = tl.minimum(tl.maximum(values, -448.0), 448.0)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
