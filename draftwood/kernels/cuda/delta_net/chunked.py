"""The chunked delta rule, for prompts (Yang et al., "Gated Delta Networks", 2024).

A chunk's triangular system does not depend on the state, so all of them are inverted in parallel. A scan then takes
each row's state through its chunks, with a few products for each. A snapshot ends a *segment* of its row. The parts of
a chunk on either side of it are separate systems, and the scan visits that chunk once for each.

flash-linear-attention's kernels return only a row's last state, and the host sizes their grid from the rows' lengths,
which a graph does not know.
"""

import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.delta_net.convolution import Convolved, heads_of
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.interface import DeltaStates
from draftwood.kernels.layout import Batch

CHUNK = 32  # Rows with fewer tokens are left to the recurrence.

_KEYS = 16  # Of a state, in one warp.


@triton.jit(do_not_specialize=["num_rows"])
def _invert_chunks(
    inverses, overlaps, fades, mixed, decays, betas, row_starts, counts, snapshots, num_rows, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
):  # fmt: skip
    """Row r's chunks are numbered from `row_starts[r] // CHUNK + r`, so the grid depends on no row's length."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    chunk, head, row = tl.program_id(0), tl.program_id(1), -1
    for start in range(0, num_rows, 128):
        rows = start + tl.arange(0, 128)
        numbers = tl.load(row_starts + rows, mask=rows < num_rows, other=0) // CHUNK + rows
        row += tl.sum(((rows < num_rows) & (numbers <= chunk)).to(tl.int32))
    first, count = tl.load(row_starts + row), tl.load(counts + row)
    done = (chunk - first // CHUNK - row) * CHUNK
    if (count < CHUNK) | (done >= count):
        return
    at = tl.arange(0, CHUNK)
    token, inside, i, j = first + done + at, done + at < count, at[:, None], at[None, :]
    queries = mixed + token[:, None] * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    coupling, overlap = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, KEY_DIM, 32):
        ks = start + tl.arange(0, 32)[None, :]
        q = tl.load(queries + ks, mask=inside[:, None] & (ks < KEY_DIM), other=0)
        k = tl.load(queries + KEY_WIDTH + ks, mask=inside[:, None] & (ks < KEY_DIM), other=0)
        coupling = tl.dot(k, tl.trans(k), coupling, input_precision="tf32x3")
        overlap = tl.dot(q, tl.trans(k), overlap, input_precision="tf32x3")

    lines = token * VALUE_HEADS + head
    decay, beta = tl.load(decays + lines, mask=inside, other=0), tl.load(betas + lines, mask=inside, other=0)
    segment = tl.cumsum((tl.load(snapshots + token - 1, mask=inside & (at > 0), other=-1) >= 0).to(tl.int32), 0)
    together = segment[:, None] == segment[None, :]
    # Each span's decays are summed afresh. After a strong decay, a difference of running sums would lose their digits.
    fading = tl.where(together & (i >= j), tl.exp(tl.cumsum(tl.where(i > j, decay[:, None], 0), 0)), 0)
    tl.store(fades + 2 * lines, tl.exp(tl.sum(tl.where(together & (j <= i), decay[None, :], 0), 1)), mask=inside)
    tl.store(fades + 2 * lines + 1, tl.exp(tl.sum(tl.where(together & (j > i), decay[None, :], 0), 1)), mask=inside)
    tl.store(overlaps + lines[:, None] * CHUNK + j, fading * overlap, mask=inside[:, None])

    # Inverted diagonal blocks are joined in pairs. A series in powers of the coupling would blow up on repeated keys.
    coupling = tl.where(i > j, beta[:, None] * fading * coupling, 0)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -coupling, 0))
    for level in range(1, LEVELS):
        joined = tl.dot(tl.where((i ^ j) >> level == 1, coupling, 0), inverse, input_precision="tf32x3")
        inverse -= tl.dot(inverse, joined, input_precision="tf32x3")
    tl.store(inverses + lines[:, None] * CHUNK + j, inverse * beta[None, :], mask=inside[:, None])


@triton.jit
def _scan_chunks(
    out, inverses, overlaps, fades, mixed, matrices, row_starts, counts, states, snapshots, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr,
    STRIPS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The state is [strips, keys, columns], a strip for each warp. Products over all keys would spill registers."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    head, row = tl.program_id(1), tl.program_id(2)
    first, count = tl.load(row_starts + row), tl.load(counts + row)
    if count < CHUNK:
        return
    at, vs = tl.arange(0, CHUNK), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    ks = tl.arange(0, STRIPS)[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    queries, values = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, mixed + 2 * KEY_WIDTH + head * VALUE_DIM
    cells = matrices + (head * KEY_DIM + ks[:, :, None]) * VALUE_DIM + vs[None, :, :]
    is_cell, own = (ks < KEY_DIM)[:, :, None] & (vs < VALUE_DIM)[None, :, :], tl.load(states + row).to(tl.int64)
    state, start, last = tl.load(cells + own * SIZE, mask=is_cell, other=0), first, first + count
    while start < last:
        stop = last
        for ahead in range(start, last, 1024):
            later = ahead + tl.arange(0, 1024)
            is_saved = tl.load(snapshots + later, mask=later < last, other=-1) >= 0
            stop = tl.minimum(stop, tl.min(tl.where(is_saved, later + 1, last)))
        for chunk in range(start - (start - first) % CHUNK, stop, CHUNK):
            token = chunk + at[:, None]
            inside, lines = (token >= start) & (token < stop), token * VALUE_HEADS + head
            has_k, has_v = inside[None, :, :] & (ks < KEY_DIM)[:, None, :], inside & (vs < VALUE_DIM)
            places = token[None, :, :] * CHANNELS + ks[:, None, :]
            k = tl.load(queries + KEY_WIDTH + places, mask=has_k, other=0)
            since = tl.load(fades + 2 * lines, mask=inside, other=0)
            wanted = tl.load(values + token * CHANNELS + vs, mask=has_v, other=0)
            wanted -= since * tl.sum(tl.dot(k, state, input_precision="tf32x3"), 0)
            inverse = tl.load(inverses + lines * CHUNK + at[None, :], mask=inside, other=0)
            updates = tl.dot(inverse, wanted, input_precision="tf32x3")
            q = tl.load(queries + places, mask=has_k, other=0)
            outputs = since * tl.sum(tl.dot(q, state, input_precision="tf32x3"), 0)
            overlap = tl.load(overlaps + lines * CHUNK + at[None, :], mask=inside, other=0)
            outputs = tl.dot(overlap, updates, outputs, input_precision="tf32x3")
            tl.store(out + lines * VALUE_DIM + vs, outputs, mask=has_v)
            state *= tl.load(fades + 2 * ((tl.minimum(chunk + CHUNK, stop) - 1) * VALUE_HEADS + head))
            updates *= tl.load(fades + 2 * lines + 1, mask=inside, other=0)
            copies = tl.broadcast_to(updates[None, :, :], (STRIPS, CHUNK, COLUMNS))
            state = tl.dot(tl.permute(k, (0, 2, 1)), copies, state, input_precision="tf32x3")
        snapshot = tl.load(snapshots + stop - 1).to(tl.int64)
        tl.store(cells + snapshot * SIZE, state, mask=is_cell & (snapshot >= 0))
        start = stop
    tl.store(cells + own * SIZE, state, mask=is_cell)


def scan(out: Tensor, convolved: Convolved, states: DeltaStates, batch: Batch, columns: int) -> None:
    """Takes the matrices of each row that has a whole chunk up to its root, with so many columns in a program."""
    recurrence, (tokens, heads, value_dim) = batch.recurrence, out.shape
    assert recurrence
    rows, constants = len(recurrence.states), {**heads_of(states), "CHUNK": CHUNK}
    # A token's line of the two matrices of its chunk. Then the decay of that chunk up to the token, and after it.
    systems = [out.new_empty((tokens, heads, width)) for width in (CHUNK, CHUNK, 2)]
    launch(
        _invert_chunks, (tokens // CHUNK + rows, heads), *systems, *convolved, batch.row_starts, recurrence.counts,
        recurrence.snapshots, rows, **constants, LEVELS=CHUNK.bit_length() - 1, num_stages=1,
    )  # fmt: skip
    strips = block_for(constants["KEY_DIM"]) // _KEYS
    launch(
        _scan_chunks, (blocks_in(value_dim, columns), heads, rows), out, *systems, convolved.mixed, states.matrices,
        batch.row_starts, recurrence.counts, recurrence.states, recurrence.snapshots,
        **constants, STRIPS=strips, KEYS=_KEYS, COLUMNS=columns, num_warps=strips, num_stages=2,
    )  # fmt: skip
