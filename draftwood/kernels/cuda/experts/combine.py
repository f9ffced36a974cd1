"""The weighted sum of each token's experts, with the shared expert and the residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch


@triton.jit
def combine_tile(
    out, outputs, weights, shared, shared_weights, residual, token, column, is_kept, WEIGHTS: tl.constexpr,
    PER_TOKEN: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """For tokens [tokens, 1] and columns [1, width]. The outputs may come from other programs of this launch."""
    total, places = tl.zeros(is_kept.shape, tl.float32), token * HIDDEN + column
    for slot in tl.static_range(PER_TOKEN):
        term = tl.load(outputs + (token * PER_TOKEN + slot) * HIDDEN + column, is_kept, 0, cache_modifier=".cg")
        if weights is None:
            total += term.to(tl.float32)
        else:
            total += term.to(tl.float32) * tl.load(weights + token * WEIGHTS + slot)
    if shared is not None:
        own = tl.load(shared + places, is_kept, 0, cache_modifier=".cg").to(tl.float32)
        total += own if shared_weights is None else own * tl.load(shared_weights + token * WEIGHTS)
    if residual is not None:
        total += tl.load(residual + places, is_kept, 0).to(tl.float32)
    tl.store(out + places, total.to(out.dtype.element_ty), mask=is_kept)


@triton.jit
def _combine(
    out, outputs, weights, shared, shared_weights, residual, WEIGHTS: tl.constexpr, PER_TOKEN: tl.constexpr,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) + tl.zeros([1, 1], tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    combine_tile(
        out, outputs, weights, shared, shared_weights, residual, token, column, column < HIDDEN,
        WEIGHTS, PER_TOKEN, HIDDEN,
    )  # fmt: skip


def combine(
    outputs: Tensor, weights: Tensor, per_token: int, shared: Tensor | None, residual: Tensor | None, *, summed: bool
) -> Tensor:
    """Of outputs [tokens * per token, hidden], or [tokens, hidden] if they are already weighted and `summed`."""
    tokens, hidden = len(weights), outputs.shape[1]
    out, width = torch.empty_like(outputs[:tokens]), min(block_for(hidden), 1024)
    launch(
        _combine, (tokens, blocks_in(hidden, width)), out, outputs, None if summed else weights, shared,
        shared_weights_of(weights, per_token), residual,
        WEIGHTS=weights.shape[1], PER_TOKEN=1 if summed else per_token, HIDDEN=hidden, WIDTH=width,
    )  # fmt: skip
    return out


def shared_weights_of(weights: Tensor, per_token: int) -> Tensor | None:
    return weights[:, per_token] if weights.shape[1] > per_token else None
