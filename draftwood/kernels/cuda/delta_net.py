"""Gated DeltaNet: a row's tokens by the recurrence, and its tree by the triangular form of `reference/delta_net.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.autotune import Autotuner
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch

MAX_NODES = 64  # Below one root. A larger system would not fit in shared memory.

_VALUES = 32  # The columns of a state that one program holds.
_CHANNELS = 256


@triton.jit(do_not_specialize=["depth", "first_slot"])
def _convolve(
    mixed, out, x, weights, inputs, node_inputs, rows, row_starts, counts, states, snapshots, slots, paths, stride,
    depth, first_slot, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One head of one token's queries, keys or values, from its own and its ancestors' inputs."""
    KEYS_END: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = KEYS_END + VALUE_HEADS * VALUE_DIM
    token, head, at = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    is_value = head >= 2 * KEY_HEADS
    channel = tl.where(is_value, KEYS_END + (head - 2 * KEY_HEADS) * VALUE_DIM, head * KEY_DIM) + at
    inside = at < tl.where(is_value, VALUE_DIM, KEY_DIM)
    row = tl.load(rows + token)
    if row < 0:  # Padding, which no later kernel visits.
        tl.store(out + token * VALUE_HEADS * VALUE_DIM + channel - KEYS_END, 0.0, mask=inside & is_value)
        return
    first, count, slot = tl.load(row_starts + row), tl.load(counts + row), tl.load(slots + token)
    state, snapshot = tl.load(states + row).to(tl.int64), tl.load(snapshots + token).to(tl.int64)
    place = tl.minimum(token - first, count - 1)  # In its lineage: the row's tokens, then its path.
    for step in range(depth):
        place += tl.load(paths + token * depth + step) >= 0
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        then = place - (TAPS - 1 - tap)
        ancestor = tl.load(paths + token * depth + then - count, mask=then >= count, other=0)
        source = tl.where(then >= count, token - (slot - ancestor), first + then)  # A tree's slots are consecutive.
        old = tl.load(inputs + (state * (TAPS - 1) + TAPS - 1 + then) * CHANNELS + channel, mask=inside & (then < 0))
        value = tl.where(then < 0, old, tl.load(x + source * stride + channel, mask=inside & (then >= 0)))
        total += tl.where(inside, value.to(tl.float32) * tl.load(weights + tap * CHANNELS + channel, mask=inside), 0)
        if tap > 0:
            tl.store(inputs + (snapshot * (TAPS - 1) + tap - 1) * CHANNELS + channel, value, inside & (snapshot >= 0))
    tl.store(node_inputs + (slot - first_slot).to(tl.int64) * CHANNELS + channel, value, inside & (place >= count))
    total *= tl.sigmoid(total)
    scale = tl.rsqrt(tl.sum(total * total) + 1e-6) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    tl.store(mixed + token * CHANNELS + channel, total * tl.where(is_value, 1.0, scale), mask=inside)


@triton.jit
def _gates(a, b, rate, bias):
    a = a.to(tl.float32) + bias
    softplus = tl.where(a < -10, tl.exp(tl.minimum(a, 0)), tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a))))
    return rate * softplus, tl.sigmoid(b.to(tl.float32))


@triton.jit(do_not_specialize=["depth", "first_slot"])
def _recur(
    out, mixed, x, rates, biases, matrices, node_keys, node_updates, node_decays, row_starts, counts, states, snapshots,
    slots, paths, stride, depth, first_slot, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    row, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    if first == end:
        return
    last, key_head = first + tl.load(counts + row), head // (VALUE_HEADS // KEY_HEADS)
    ks, vs = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    in_k, in_v = ks < KEY_DIM, vs < VALUE_DIM
    q_at, k_at = key_head * KEY_DIM + ks, (KEY_HEADS + key_head) * KEY_DIM + ks
    out_at = head * VALUE_DIM + vs
    v_at = 2 * KEY_HEADS * KEY_DIM + out_at
    cells, is_cell = matrices + (head * KEY_DIM + ks[:, None]) * VALUE_DIM + vs[None, :], in_k[:, None] & in_v[None, :]
    own, rate, bias = tl.load(states + row).to(tl.int64) * SIZE, tl.load(rates + head), tl.load(biases + head)
    state = tl.load(cells + own, mask=is_cell, other=0)
    for token in range(first, last):
        line, gates = mixed + token * CHANNELS, x + token * stride + CHANNELS + head
        query, key = tl.load(line + q_at, mask=in_k, other=0), tl.load(line + k_at, mask=in_k, other=0)
        decay, beta = _gates(tl.load(gates), tl.load(gates + VALUE_HEADS), rate, bias)
        state *= tl.exp(decay)
        update = beta * (tl.load(line + v_at, mask=in_v, other=0) - tl.sum(state * key[:, None], 0))
        state += key[:, None] * update[None, :]
        tl.store(out + token * VALUE_HEADS * VALUE_DIM + out_at, tl.sum(state * query[:, None], 0), mask=in_v)
        snapshot = tl.load(snapshots + token)
        if snapshot >= 0:
            tl.store(cells + snapshot.to(tl.int64) * SIZE, state, mask=is_cell)
    tl.store(cells + own, state, mask=is_cell)

    if NODES > 0:  # noqa: SIM102
        if last < end:
            node = last + tl.arange(0, NODES)
            is_node = node < end
            has_v = is_node[:, None] & in_v[None, :]
            lines, slot = mixed + node[:, None] * CHANNELS, tl.load(slots + node, mask=is_node, other=-2)
            lineage, levels = tl.zeros([NODES, NODES], tl.int1), 0
            for step in range(depth):
                ancestor = tl.load(paths + node * depth + step, mask=is_node, other=-1)
                lineage |= ancestor[:, None] == slot[None, :]
                levels += tl.max(ancestor) >= 0
            a = tl.load(x + node * stride + CHANNELS + head, mask=is_node, other=0)
            b = tl.load(x + node * stride + CHANNELS + VALUE_HEADS + head, mask=is_node, other=0)
            decays, betas = _gates(a, b, rate, bias)
            sums = tl.sum(tl.where(lineage, decays[None, :], 0), 1)
            fading = tl.exp(tl.where(lineage, sums[:, None] - sums[None, :], float("-inf")))
            tl.debug_barrier()  # The state is read back in strips, since all of it at once would spill registers.
            recalled, outputs = tl.zeros([NODES, VALUES], tl.float32), tl.zeros([NODES, VALUES], tl.float32)
            coupling, overlaps = tl.zeros([NODES, NODES], tl.float32), tl.zeros([NODES, NODES], tl.float32)
            kept = (slot - first_slot).to(tl.int64)
            keeps_keys = (tl.program_id(2) == 0) & (head % (VALUE_HEADS // KEY_HEADS) == 0)
            for start in range(0, KEY_DIM, 16):
                at = start + tl.arange(0, 16)
                has_k, place = is_node[:, None] & (at < KEY_DIM)[None, :], key_head * KEY_DIM + at[None, :]
                q = tl.load(lines + place, mask=has_k, other=0)
                k = tl.load(lines + KEY_HEADS * KEY_DIM + place, mask=has_k, other=0)
                strip = matrices + own + (head * KEY_DIM + at[:, None]) * VALUE_DIM + vs[None, :]
                strip = tl.load(strip, mask=(at < KEY_DIM)[:, None] & in_v[None, :], other=0)
                recalled = tl.dot(k, strip, recalled, input_precision="tf32x3")
                outputs = tl.dot(q, strip, outputs, input_precision="tf32x3")
                coupling = tl.dot(k, tl.trans(k), coupling, input_precision="tf32x3")
                overlaps = tl.dot(q, tl.trans(k), overlaps, input_precision="tf32x3")
                tl.store(node_keys + kept[:, None] * KEY_HEADS * KEY_DIM + place, k, mask=has_k & keeps_keys)
            values = tl.load(lines + v_at[None, :], mask=has_v, other=0)
            wanted = betas[:, None] * (values - tl.exp(sums)[:, None] * recalled)
            coupling = tl.where(node[:, None] > node[None, :], betas[:, None] * fading * coupling, 0)
            updates = wanted
            for _ in range(1, levels):  # Forward substitution, a whole level of the tree at a time.
                updates = wanted - tl.dot(coupling, updates, input_precision="tf32x3")
            outputs = tl.dot(fading * overlaps, updates, tl.exp(sums)[:, None] * outputs, input_precision="tf32x3")
            tl.store(out + node[:, None] * VALUE_HEADS * VALUE_DIM + out_at[None, :], outputs, mask=has_v)
            tl.store(node_updates + kept[:, None] * VALUE_HEADS * VALUE_DIM + out_at[None, :], updates, mask=has_v)
            if tl.program_id(2) == 0:
                tl.store(node_decays + kept * VALUE_HEADS + head, sums, mask=is_node)


@triton.jit(do_not_specialize=["depth", "first_slot"])
def _shift(
    inputs, news, sources, destinations, row_starts, counts, paths, stride, depth, first_slot,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, KEPT_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A state's latest inputs, after a row's tokens or else after a path's nodes."""
    move, age = tl.program_id(0), tl.arange(0, KEPT_BLOCK)[:, None]
    destination = tl.load(destinations + move).to(tl.int64)
    if destination < 0:
        return
    if paths is None:
        then = tl.load(counts + move) - KEPT + age
        line = tl.load(row_starts + move) + then
    else:
        then = age - KEPT
        for step in range(depth):
            then += tl.load(paths + move * depth + step) >= 0
        line = tl.load(paths + move * depth + then, mask=(age < KEPT) & (then >= 0), other=0) - first_slot
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, source = (age < KEPT) & (channel < CHANNELS), tl.load(sources + move).to(tl.int64)
    old = tl.load(inputs + (source * KEPT + KEPT + then) * CHANNELS + channel, mask=inside & (then < 0))
    new = tl.load(news + line.to(tl.int64) * stride + channel, mask=inside & (then >= 0))
    tl.debug_barrier()  # It may write where it has read.
    tl.store(inputs + (destination * KEPT + age) * CHANNELS + channel, tl.where(then < 0, old, new), mask=inside)


@triton.jit(do_not_specialize=["depth", "first_slot"])
def _advance(
    matrices, node_keys, node_updates, node_decays, sources, destinations, paths, depth, first_slot,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    move, head = tl.program_id(0), tl.program_id(1)
    destination = tl.load(destinations + move).to(tl.int64)
    if destination < 0:
        return
    ks, vs = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    cells = matrices + (head * KEY_DIM + ks[:, None]) * VALUE_DIM + vs[None, :]
    is_cell = (ks < KEY_DIM)[:, None] & (vs < VALUE_DIM)[None, :]
    state, reached = (
        tl.load(cells + tl.load(sources + move).to(tl.int64) * SIZE, mask=is_cell),
        tl.zeros([], tl.float32),
    )
    for step in range(depth):
        slot = tl.load(paths + move * depth + step)
        if slot >= 0:
            node = (slot - first_slot).to(tl.int64)
            key_head = node * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS)
            key = tl.load(node_keys + key_head * KEY_DIM + ks, mask=ks < KEY_DIM)
            update = tl.load(node_updates + (node * VALUE_HEADS + head) * VALUE_DIM + vs, mask=vs < VALUE_DIM)
            total = tl.load(node_decays + node * VALUE_HEADS + head)
            state, reached = state * tl.exp(total - reached) + key[:, None] * update[None, :], total
    tl.store(cells + destination * SIZE, state, mask=is_cell)


def verify(x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch, autotuner: Autotuner | None = None) -> Tensor:
    recurrence, shape, depth = batch.recurrence, _shape(states), batch.paths.shape[1]
    assert recurrence
    mixed = x.new_empty((len(x), rule.channels), dtype=torch.float32)
    out = x.new_empty((len(x), rule.value_heads, rule.value_dim), dtype=torch.float32)
    common = (batch.row_starts, recurrence.counts, recurrence.states, recurrence.snapshots, batch.slots, batch.paths)
    numbers = x.stride(0), depth, states.first_slot
    launch(
        _convolve, (len(x), 2 * rule.key_heads + rule.value_heads), mixed, out, x, rule.convolution, states.inputs,
        states.node_inputs, recurrence.rows, *common, *numbers,
        **shape, TAPS=len(rule.convolution), BLOCK=block_for(max(rule.key_dim, rule.value_dim)), num_warps=1,
    )  # fmt: skip
    _shift_inputs(states, x, recurrence.states, recurrence.states, (batch.row_starts, recurrence.counts, None), 0)
    nodes = recurrence.node_bound and block_for(recurrence.node_bound)
    launch(
        _recur, (len(recurrence.states), rule.value_heads, blocks_in(rule.value_dim, _VALUES)), out, mixed, x,
        rule.decay_rates, rule.decay_bias, states.matrices, states.node_keys, states.node_updates, states.node_decays,
        *common, *numbers,
        **shape, KEYS=block_for(rule.key_dim), VALUES=_VALUES, NODES=nodes,
        num_warps=8 if nodes > 16 else 4, num_stages=1,
    )  # fmt: skip
    return out


def commit(states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
    shape, depth = _shape(states), paths.shape[1]
    launch(
        _advance, (len(sources), shape["VALUE_HEADS"], blocks_in(shape["VALUE_DIM"], _VALUES)), states.matrices,
        states.node_keys, states.node_updates, states.node_decays, sources, destinations, paths, depth,
        states.first_slot, **shape, KEYS=block_for(shape["KEY_DIM"]), VALUES=_VALUES,
    )  # fmt: skip
    _shift_inputs(states, states.node_inputs, sources, destinations, (None, None, paths), depth)


def _shift_inputs(
    states: DeltaStates,
    news: Tensor,
    sources: Tensor,
    destinations: Tensor,
    places: tuple[Tensor | None, ...],
    depth: int,
) -> None:
    _, kept, channels = states.inputs.shape
    launch(
        _shift, (len(sources), blocks_in(channels, _CHANNELS)), states.inputs, news, sources, destinations, *places,
        news.stride(0), depth, states.first_slot,
        CHANNELS=channels, KEPT=kept, KEPT_BLOCK=block_for(kept, 1), BLOCK=_CHANNELS,
    )  # fmt: skip


def _shape(states: DeltaStates) -> dict[str, int]:
    sizes = *states.node_keys.shape[1:], *states.node_updates.shape[1:]
    return dict(zip(("KEY_HEADS", "KEY_DIM", "VALUE_HEADS", "VALUE_DIM"), sizes, strict=True))
