"""What precedes the delta rule: the causal convolution, the norms of queries and keys, and the gates."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, launch
from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch


class Convolved(NamedTuple):
    """All float32."""

    mixed: Tensor  # [tokens, queries + keys + values]
    decays: Tensor  # [tokens, value heads], g
    betas: Tensor  # [tokens, value heads]


@triton.jit(do_not_specialize=["depth", "first_slot"])
def _convolve(
    out, mixed, decays, betas, x, weights, rates, biases, inputs, node_inputs, node_keys, rows, row_starts, counts,
    states, snapshots, slots, paths, stride, depth, first_slot, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One head of one token's queries, keys or values, from its own and its ancestors' inputs."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    token, head, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    value_head = head - 2 * KEY_HEADS
    is_query, is_value = head < KEY_HEADS, value_head >= 0
    channel = tl.where(is_value, 2 * KEY_WIDTH + value_head * VALUE_DIM, head * KEY_DIM) + at
    inside = at < tl.where(is_value, VALUE_DIM, KEY_DIM)
    row = tl.load(rows + token)
    if row < 0:  # Padding, which no later kernel visits.
        tl.store(out + (token * VALUE_HEADS + value_head) * VALUE_DIM + at, 0.0, mask=inside & is_value)
        return
    first, count, node = tl.load(row_starts + row), tl.load(counts + row), tl.load(slots + token) - first_slot
    state, snapshot = tl.load(states + row).to(tl.int64), tl.load(snapshots + token).to(tl.int64)
    place = tl.minimum(token - first, count - 1)  # In its lineage: the row's tokens, then its path.
    for step in range(depth):
        place += tl.load(paths + token * depth + step) >= 0
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        then = place - (TAPS - 1 - tap)
        ancestor = tl.load(paths + token * depth + then - count, mask=then >= count, other=0) - first_slot
        source = tl.where(then >= count, token - (node - ancestor), first + then)  # A tree's slots are consecutive.
        old = tl.load(inputs + (state * (TAPS - 1) + TAPS - 1 + then) * CHANNELS + channel, mask=inside & (then < 0))
        value = tl.where(then < 0, old, tl.load(x + source * stride + channel, mask=inside & (then >= 0)))
        total += tl.where(inside, value.to(tl.float32) * tl.load(weights + tap * CHANNELS + channel, mask=inside), 0)
        if tap > 0:
            tl.store(inputs + (snapshot * (TAPS - 1) + tap - 1) * CHANNELS + channel, value, inside & (snapshot >= 0))
    total *= tl.sigmoid(total)
    if is_value:
        a = tl.load(x + token * stride + CHANNELS + value_head).to(tl.float32) + tl.load(biases + value_head)
        b = tl.load(x + token * stride + CHANNELS + VALUE_HEADS + value_head).to(tl.float32)
        softplus = tl.where(a < -10, tl.exp(tl.minimum(a, 0)), tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a))))
        tl.store(decays + token * VALUE_HEADS + value_head, tl.load(rates + value_head) * softplus)
        tl.store(betas + token * VALUE_HEADS + value_head, tl.sigmoid(b))
    else:
        total *= tl.rsqrt(tl.sum(total * total) + 1e-6) * tl.where(is_query, KEY_DIM**-0.5, 1.0)
    tl.store(mixed + token * CHANNELS + channel, total, mask=inside)
    if place >= count:
        is_key = (head >= KEY_HEADS) & (value_head < 0)
        tl.store(node_inputs + node.to(tl.int64) * CHANNELS + channel, value, mask=inside)
        tl.store(node_keys + node.to(tl.int64) * KEY_WIDTH + channel - KEY_WIDTH, total, mask=inside & is_key)


def convolve(out: Tensor, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Convolved:
    """It also clears the padding in `out`, and saves the snapshots' inputs and the nodes' inputs and keys."""
    recurrence, widths = batch.recurrence, (rule.channels, rule.value_heads, rule.value_heads)
    assert recurrence
    convolved = Convolved(*(x.new_empty((len(x), width), dtype=torch.float32) for width in widths))
    launch(
        _convolve, (len(x), 2 * rule.key_heads + rule.value_heads), out, *convolved, x, rule.convolution,
        rule.decay_rates, rule.decay_bias, states.inputs, states.node_inputs, states.node_keys, recurrence.rows,
        batch.row_starts, recurrence.counts, recurrence.states, recurrence.snapshots, batch.slots, batch.paths,
        x.stride(0), batch.paths.shape[1], states.first_slot,
        **heads_of(states), TAPS=len(rule.convolution), BLOCK=block_for(max(rule.key_dim, rule.value_dim)), num_warps=1,
    )  # fmt: skip
    return convolved


def heads_of(states: DeltaStates) -> dict[str, int]:
    sizes = *states.node_keys.shape[1:], *states.node_updates.shape[1:]
    return dict(zip(("KEY_HEADS", "KEY_DIM", "VALUE_HEADS", "VALUE_DIM"), sizes, strict=True))
