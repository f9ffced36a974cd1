"""The kernels of a decoding step: a row's tokens one at a time, its tree as one triangular system, and the commit.

A program holds some columns of one head's state. It also shifts a share of the convolution's inputs, which the
convolution itself cannot do while its other programs read them.
"""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.delta_net.convolution import Convolved, heads_of
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.interface import DeltaStates
from draftwood.kernels.layout import Batch

MAX_NODES = 64  # Below one root. A larger system would not fit in shared memory.

_COLUMNS = 16  # The fewest that a product takes.
_LONE_COLUMNS = 8  # A pass of one token has no product, and needs more programs to fill the card.


@triton.jit
def _shift(
    source, destination, news, then, CHANNELS: tl.constexpr, KEPT: tl.constexpr, AGES: tl.constexpr, SHARE: tl.constexpr
):
    """Each kept input becomes the new one at `news` [ages, 1] or, if its place `then` is negative, an old one."""
    age = tl.arange(0, AGES)[:, None]
    channel = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * SHARE + tl.arange(0, SHARE)[None, :]
    inside = (age < KEPT) & (channel < CHANNELS)
    old = tl.load(source + (KEPT + then) * CHANNELS + channel, mask=inside & (then < 0))
    new = tl.load(news + channel, mask=inside & (then >= 0))
    tl.debug_barrier()  # It may write where it has read.
    tl.store(destination + age * CHANNELS + channel, tl.where(then < 0, old, new), mask=inside)


@triton.jit
def _recall(probes, keys, is_node, root, in_v, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """Each node's probe times the state, and times each key. All of the state at once would spill registers."""
    recalled = tl.zeros([is_node.shape[0], in_v.shape[0]], tl.float32)
    overlaps = tl.zeros([is_node.shape[0], is_node.shape[0]], tl.float32)
    for start in range(0, KEY_DIM, 16):
        at = start + tl.arange(0, 16)
        has_k = is_node[:, None] & (at < KEY_DIM)[None, :]
        probe = tl.load(probes[:, None] + at[None, :], mask=has_k, other=0)
        key = tl.load(keys[:, None] + at[None, :], mask=has_k, other=0)
        strip = tl.load(root[None, :] + at[:, None] * VALUE_DIM, mask=(at < KEY_DIM)[:, None] & in_v[None, :], other=0)
        recalled = tl.dot(probe, strip, recalled, input_precision="tf32x3")
        overlaps = tl.dot(probe, tl.trans(key), overlaps, input_precision="tf32x3")
    return recalled, overlaps


@triton.jit(do_not_specialize=["depth", "first_slot", "scanned_from"])
def _recur(
    out, mixed, decays, betas, x, matrices, inputs, node_updates, node_decays, row_starts, counts, states, snapshots,
    slots, paths, stride, depth, first_slot, scanned_from, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, KEPT: tl.constexpr,
    AGES: tl.constexpr, SHARE: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    head, row = tl.program_id(1), tl.program_id(2)
    first, end, count = tl.load(row_starts + row), tl.load(row_starts + row + 1), tl.load(counts + row)
    if first == end:
        return
    last, own = first + count, tl.load(states + row).to(tl.int64)
    ks, vs = tl.arange(0, KEYS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_k, in_v = ks < KEY_DIM, vs < VALUE_DIM
    queries, values = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, mixed + 2 * KEY_WIDTH + head * VALUE_DIM
    matrices += head * KEY_DIM * VALUE_DIM
    if count < scanned_from:
        cells, is_cell = matrices + ks[:, None] * VALUE_DIM + vs[None, :], in_k[:, None] & in_v[None, :]
        state = tl.load(cells + own * SIZE, mask=is_cell, other=0)
        for token in range(first, last):
            query = tl.load(queries + token * CHANNELS + ks, mask=in_k, other=0)
            key = tl.load(queries + token * CHANNELS + KEY_WIDTH + ks, mask=in_k, other=0)
            value = tl.load(values + token * CHANNELS + vs, mask=in_v, other=0)
            line, snapshot = token * VALUE_HEADS + head, tl.load(snapshots + token)
            state *= tl.exp(tl.load(decays + line))
            state += key[:, None] * (tl.load(betas + line) * (value - tl.sum(state * key[:, None], 0)))[None, :]
            tl.store(out + line * VALUE_DIM + vs, tl.sum(state * query[:, None], 0), mask=in_v)
            if snapshot >= 0:
                tl.store(cells + snapshot.to(tl.int64) * SIZE, state, mask=is_cell)
        tl.store(cells + own * SIZE, state, mask=is_cell)
    recent, then = inputs + own * KEPT * CHANNELS, count - KEPT + tl.arange(0, AGES)[:, None]
    _shift(recent, recent, x + (first + then).to(tl.int64) * stride, then, CHANNELS, KEPT, AGES, SHARE)

    if NODES > 0:  # noqa: SIM102
        if last < end:
            node = last + tl.arange(0, NODES)
            is_node, lines = node < end, node * VALUE_HEADS + head
            has_v, slot = is_node[:, None] & in_v[None, :], tl.load(slots + node, mask=is_node, other=-2)
            lineage, levels = tl.zeros([NODES, NODES], tl.int1), tl.zeros([NODES], tl.int32)
            for step in range(depth):
                ancestor = tl.load(paths + node * depth + step, mask=is_node, other=-1)
                lineage |= ancestor[:, None] == slot[None, :]
                levels += ancestor >= 0
            beta = tl.load(betas + lines, mask=is_node, other=0)[:, None]
            sums = tl.sum(tl.where(lineage, tl.load(decays + lines, mask=is_node, other=0)[None, :], 0), 1)
            fading = tl.exp(tl.where(lineage, sums[:, None] - sums[None, :], float("-inf")))
            kept = (slot - first_slot).to(tl.int64) * VALUE_HEADS + head
            tl.store(node_decays + kept, sums, mask=is_node & (tl.program_id(0) == 0))

            tl.debug_barrier()  # Other threads have written parts of the state.
            root, q, k = matrices + own * SIZE + vs, queries + node * CHANNELS, queries + node * CHANNELS + KEY_WIDTH
            recalled, coupling = _recall(k, k, is_node, root, in_v, KEY_DIM, VALUE_DIM)
            coupling = tl.where(node[:, None] > node[None, :], beta * fading * coupling, 0)
            wanted = tl.load(values + node[:, None] * CHANNELS + vs[None, :], mask=has_v, other=0)
            wanted = beta * (wanted - tl.exp(sums)[:, None] * recalled)
            updates = wanted
            for _ in range(1, tl.max(levels)):  # Forward substitution, a whole level of the tree at a time.
                updates = wanted - tl.dot(coupling, updates, input_precision="tf32x3")
            tl.store(node_updates + kept[:, None] * VALUE_DIM + vs[None, :], updates, mask=has_v)
            outputs, overlaps = _recall(q, k, is_node, root, in_v, KEY_DIM, VALUE_DIM)
            outputs = tl.dot(fading * overlaps, updates, tl.exp(sums)[:, None] * outputs, input_precision="tf32x3")
            tl.store(out + lines[:, None] * VALUE_DIM + vs[None, :], outputs, mask=has_v)


@triton.jit(do_not_specialize=["depth", "first_slot"])
def _advance(
    matrices, inputs, node_inputs, node_keys, node_updates, node_decays, sources, destinations, paths, depth,
    first_slot, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, KEPT: tl.constexpr, AGES: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    head, move = tl.program_id(1), tl.program_id(2)
    source, destination = tl.load(sources + move).to(tl.int64), tl.load(destinations + move).to(tl.int64)
    if destination < 0:
        return
    ks, vs = tl.arange(0, KEYS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells = matrices + (head * KEY_DIM + ks[:, None]) * VALUE_DIM + vs[None, :]
    is_cell = (ks < KEY_DIM)[:, None] & (vs < VALUE_DIM)[None, :]
    state, reached, length = tl.load(cells + source * SIZE, mask=is_cell), tl.zeros([], tl.float32), 0
    for step in range(depth):
        slot = tl.load(paths + move * depth + step)
        if slot >= 0:
            node = (slot - first_slot).to(tl.int64)
            key_head = node * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS)
            key = tl.load(node_keys + key_head * KEY_DIM + ks, mask=ks < KEY_DIM)
            update = tl.load(node_updates + (node * VALUE_HEADS + head) * VALUE_DIM + vs, mask=vs < VALUE_DIM)
            total = tl.load(node_decays + node * VALUE_HEADS + head)
            state, reached = state * tl.exp(total - reached) + key[:, None] * update[None, :], total
            length += 1
    tl.store(cells + destination * SIZE, state, mask=is_cell)
    then = length - KEPT + tl.arange(0, AGES)[:, None]
    latest = tl.load(paths + move * depth + then, mask=(then >= 0) & (then < length), other=0) - first_slot
    before, after = inputs + source * KEPT * CHANNELS, inputs + destination * KEPT * CHANNELS
    _shift(before, after, node_inputs + latest.to(tl.int64) * CHANNELS, then, CHANNELS, KEPT, AGES, SHARE)


def recur(out: Tensor, convolved: Convolved, x: Tensor, states: DeltaStates, batch: Batch, scanned_from: int) -> None:
    """A row with at least `scanned_from` tokens before its tree has its matrices at the root already."""
    recurrence = batch.recurrence
    assert recurrence
    grid, constants = _split(states, _LONE_COLUMNS if len(x) == 1 and not recurrence.node_bound else _COLUMNS)
    nodes = recurrence.node_bound and block_for(recurrence.node_bound)
    launch(
        _recur, (*grid, len(recurrence.states)), out, *convolved, x, states.matrices, states.inputs,
        states.node_updates, states.node_decays, batch.row_starts, recurrence.counts, recurrence.states,
        recurrence.snapshots, batch.slots, batch.paths, x.stride(0), batch.paths.shape[1], states.first_slot,
        scanned_from, **constants, NODES=nodes, num_stages=3,
    )  # fmt: skip


def commit(states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
    """See `Kernels.advance_states`."""
    grid, constants = _split(states, _COLUMNS)
    launch(
        _advance, (*grid, len(sources)), states.matrices, states.inputs, states.node_inputs, states.node_keys,
        states.node_updates, states.node_decays, sources, destinations, paths, paths.shape[1], states.first_slot,
        **constants,
    )  # fmt: skip


def _split(states: DeltaStates, columns: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The programs of one state, and their constants."""
    (_, heads, key_dim, value_dim), (_, kept, channels) = states.matrices.shape, states.inputs.shape
    blocks = blocks_in(value_dim, columns)
    shift = {"KEPT": kept, "AGES": block_for(kept, 1), "SHARE": block_for(blocks_in(channels, blocks * heads))}
    return (blocks, heads), {**heads_of(states), "KEYS": block_for(key_dim), "COLUMNS": columns, **shift}
