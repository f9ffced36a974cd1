"""The kernels of a decoding step: a row's tokens one at a time, its tree as one triangular system, and the commit.

A program holds a part of one head's state. It also shifts a share of the convolution's inputs, which the
convolution itself cannot do while its other programs read them.
"""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.delta_net.chunked import CHUNK
from draftwood.kernels.cuda.delta_net.convolution import Convolved, heads_of
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.interface import DeltaStates
from draftwood.kernels.layout import Batch

MAX_NODES = 64  # Below one root. A larger system would not fit in registers.

_COLUMNS = 16  # Of a state, in one program. Each repeats its tree's products of keys, so fewer would slow a full batch.
_LONE_COLUMNS, _LONE_NODES = 8, 16  # A lone row with a small tree repeats little, and leaves most of the card idle.
_LINES, _STEPS = 8, 8  # A program of the commit has so many keys of a state, and takes so many nodes at once.


@triton.jit
def _shift(
    source, destination, news, then, program, CHANNELS: tl.constexpr, KEPT: tl.constexpr, AGES: tl.constexpr,
    SHARE: tl.constexpr,
):  # fmt: skip
    """Each kept input becomes the new one at `news` [ages, 1] or, if its place `then` is negative, an old one."""
    age, channel = tl.arange(0, AGES)[:, None], program * SHARE + tl.arange(0, SHARE)[None, :]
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


@triton.jit(do_not_specialize=["depth", "first_slot", "is_scanned"])
def _recur(
    out, mixed, decays, betas, x, matrices, inputs, node_updates, node_decays, row_starts, counts, states, snapshots,
    slots, paths, stride, depth, first_slot, is_scanned, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, KEPT: tl.constexpr,
    AGES: tl.constexpr, SHARE: tl.constexpr, NODES: tl.constexpr, CHUNK: tl.constexpr,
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
    if (count < CHUNK) | (is_scanned == 0):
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
    program = head * tl.num_programs(0) + tl.program_id(0)
    _shift(recent, recent, x + (first + then).to(tl.int64) * stride, then, program, CHANNELS, KEPT, AGES, SHARE)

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
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, KEPT: tl.constexpr, AGES: tl.constexpr,
    SHARE: tl.constexpr,
):  # fmt: skip
    """No sum runs over keys here, so a program takes whole lines of the state, which lie together in memory."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    head, move = tl.program_id(1), tl.program_id(2)
    source, destination = tl.load(sources + move).to(tl.int64), tl.load(destinations + move).to(tl.int64)
    if destination < 0:
        return
    ks, vs = tl.program_id(0) * KEYS + tl.arange(0, KEYS)[:, None], tl.arange(0, COLUMNS)[None, :]
    cells, is_cell = matrices + (head * KEY_DIM + ks) * VALUE_DIM + vs, (ks < KEY_DIM) & (vs < VALUE_DIM)
    state, reached, length = tl.load(cells + source * SIZE, mask=is_cell, other=0), tl.zeros([], tl.float32), 0
    for start in range(0, depth, STEPS):
        step = start + tl.arange(0, STEPS)[:, None, None]
        slot = tl.load(paths + move * depth + step, mask=step < depth, other=-1)
        node, on_path = (slot - first_slot).to(tl.int64), slot >= 0
        key_line, line = node * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS), node * VALUE_HEADS + head
        keys = tl.load(node_keys + key_line * KEY_DIM + ks, mask=on_path & (ks < KEY_DIM), other=0)
        updates = tl.load(node_updates + line * VALUE_DIM + vs, mask=on_path & (vs < VALUE_DIM), other=0)
        sums = tl.load(node_decays + line, mask=on_path, other=0)
        last = tl.minimum(tl.min(sums), reached)  # G only falls along a path.
        state = state * tl.exp(last - reached) + tl.sum(keys * tl.exp(last - sums) * updates, 0)
        reached, length = last, length + tl.sum(on_path.to(tl.int32))
    tl.store(cells + destination * SIZE, state, mask=is_cell)
    then = length - KEPT + tl.arange(0, AGES)[:, None]
    latest = tl.load(paths + move * depth + then, mask=(then >= 0) & (then < length), other=0) - first_slot
    before, after = inputs + source * KEPT * CHANNELS, inputs + destination * KEPT * CHANNELS
    program = head * tl.num_programs(0) + tl.program_id(0)
    _shift(before, after, node_inputs + latest.to(tl.int64) * CHANNELS, then, program, CHANNELS, KEPT, AGES, SHARE)


def recur(out: Tensor, convolved: Convolved, x: Tensor, states: DeltaStates, batch: Batch, *, is_scanned: bool) -> None:
    """If `is_scanned`, each row with a whole chunk before its tree has its matrices at the root already."""
    recurrence, (_, heads, key_dim, value_dim) = batch.recurrence, states.matrices.shape
    assert recurrence
    nodes = recurrence.node_bound and block_for(recurrence.node_bound)
    columns = _LONE_COLUMNS if len(x) == 1 + recurrence.node_bound and nodes <= _LONE_NODES else _COLUMNS
    blocks = blocks_in(value_dim, columns)
    launch(
        _recur, (blocks, heads, len(recurrence.states)), out, *convolved, x, states.matrices, states.inputs,
        states.node_updates, states.node_decays, batch.row_starts, recurrence.counts, recurrence.states,
        recurrence.snapshots, batch.slots, batch.paths, x.stride(0), batch.paths.shape[1], states.first_slot,
        int(is_scanned), **heads_of(states), **_shift_among(blocks * heads, states),
        KEYS=block_for(key_dim), COLUMNS=columns, NODES=nodes, CHUNK=CHUNK,
    )  # fmt: skip


def commit(states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
    """See `Kernels.advance_states`."""
    _, heads, key_dim, value_dim = states.matrices.shape
    blocks = blocks_in(key_dim, _LINES)
    launch(
        _advance, (blocks, heads, len(sources)), states.matrices, states.inputs, states.node_inputs, states.node_keys,
        states.node_updates, states.node_decays, sources, destinations, paths, paths.shape[1], states.first_slot,
        **heads_of(states), **_shift_among(blocks * heads, states),
        KEYS=_LINES, COLUMNS=block_for(value_dim), STEPS=_STEPS,
    )  # fmt: skip


def _shift_among(programs: int, states: DeltaStates) -> dict[str, int]:
    _, kept, channels = states.inputs.shape
    return {"KEPT": kept, "AGES": block_for(kept, 1), "SHARE": block_for(blocks_in(channels, programs))}
