"""Repetition, frequency and presence penalties, and logit bias."""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.interface import IN_PROMPT, IS_END, ONE_USE, Penalties

_IS_END, _IN_PROMPT, _ONE_USE = map(tl.constexpr, (IS_END, IN_PROMPT, ONE_USE))
_BLOCK = 4096


@triton.jit(do_not_specialize=["depth"])
def _penalize(
    logits, histories, biases, terms, slots, branches, short, depth, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    node, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + node).to(tl.int64)
    if tl.load(terms + 4 * slot) == 0:
        return
    history = tl.load(histories + slot * (WIDTH + 1) + at, mask=at < WIDTH, other=0)
    for step in range(depth):
        history += tl.where(at == tl.load(branches + node * depth + step), _ONE_USE, 0)
    factor, uses = tl.where(history >= _IN_PROMPT, tl.load(terms + 4 * slot + 1), 1.0), history // _ONE_USE
    shift = tl.load(biases + slot * (WIDTH + 1) + at, mask=at < WIDTH, other=0.0)
    shift = shift - tl.load(terms + 4 * slot + 2) * uses - tl.where(uses > 0, tl.load(terms + 4 * slot + 3), 0.0)
    shift = tl.where((history & _IS_END) * tl.load(short + node) > 0, float("-inf"), shift)
    values = tl.load(logits + node * WIDTH + at, mask=at < WIDTH, other=0.0)
    tl.store(logits + node * WIDTH + at, tl.where(values > 0, values / factor, values * factor) + shift, at < WIDTH)


def penalize(logits: Tensor, penalties: Penalties, slots: Tensor, branches: Tensor, short: Tensor) -> Tensor:
    (nodes, width), tables = logits.shape, (penalties.history, penalties.bias, penalties.terms)
    assert logits.is_contiguous() and branches.is_contiguous()
    launch(
        _penalize, (nodes, blocks_in(width, _BLOCK)), logits, *tables, slots, branches, short, branches.shape[1],
        WIDTH=width, BLOCK=min(block_for(width), _BLOCK), num_warps=8,
    )  # fmt: skip
    return logits
