"""Top-k, top-p and min-p without a sort, in at most four passes over a row.

A token's key is an integer that orders by logit and then by falling id, so a filter keeps the keys from some floor up.
One pass lists the few tokens that could be at the floor, and a many-way search narrows that list to one. Each lane of a
program has a list of its own, so nothing is atomic. Weights are summed as integers, so no order of summation matters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import blocks_in, launch
from draftwood.kernels.interface import Filters
from draftwood.kernels.reference.kernels import row_slices

_ID_BITS = tl.constexpr(22)
_LAST_ID = tl.constexpr(2**22 - 1)
_BEYOND = tl.constexpr(2**60)  # Above every key.
_WAYS = tl.constexpr(8)
_RUN = tl.constexpr(4)  # Logits that a lane reads at once.
_LANES = tl.constexpr(1024)


@triton.jit
def _flip(bits):
    """Between the bits of a float32 and an integer that orders as it does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keys(values, tokens):
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # Both zeros are equal.
    return _flip(bits).to(tl.int64) << _ID_BITS | (_LAST_ID - tokens)


@triton.jit
def _weights(keys, best, scale):
    """exp((logit - best) * scale) in units of 2^-40. It shifts, as a conversion to 64 bits is slow on most cards."""
    values = _flip((keys >> _ID_BITS).to(tl.int32)).to(tl.float32, bitcast=True)
    bits = tl.exp((values - best) * scale).to(tl.int32, bitcast=True)
    return (bits & 0x7FFFFF | 0x800000).to(tl.int64) << 17 >> tl.minimum(127 - (bits >> 23), 63).to(tl.int64)


@triton.jit
def _read(row, start, width):
    tokens = start + tl.arange(0, _RUN)[:, None] * _LANES + tl.arange(0, _LANES)[None, :]
    return tl.load(row + tokens, mask=tokens < width, other=float("-inf")), tokens


@triton.jit
def _list(lists, row, floor, best, scale, least, width):
    """Lists the keys from `floor` up. Returns each lane's count, and their total weight.

    With a scale, those that weigh less than `least` count towards the total and are not listed.
    """
    counts, total = tl.zeros([_LANES], tl.int32), tl.zeros([_LANES], tl.int64)
    tl.debug_barrier()
    for start in range(0, width, _RUN * _LANES):
        values, tokens = _read(row, start, width)
        keys = _keys(values, tokens)
        is_listed = (keys >= floor) & (values > float("-inf"))
        if scale is not None:
            weights = tl.where(is_listed, _weights(keys, best, scale), 0)
            total += tl.sum(weights, 0)
            is_listed &= weights >= least
        places = counts[None, :] + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        tl.store(lists + places * _LANES + tl.arange(0, _LANES)[None, :], keys, mask=is_listed)
        counts += tl.sum(is_listed.to(tl.int32), 0)
    return counts, tl.sum(total)


@triton.jit
def _narrow(lists, counts, low, high):
    """Keeps the listed keys from `low` to `high`. Returns the new counts, and the least and the greatest key."""
    lanes, kept = tl.arange(0, _LANES), tl.zeros([_LANES], tl.int32)
    least, greatest = tl.full([_LANES], _BEYOND, tl.int64), tl.full([_LANES], -_BEYOND, tl.int64)
    tl.debug_barrier()  # The thread that wrote a lane need not be the one that reads it.
    for place in range(tl.max(counts)):
        keys = tl.load(lists + place * _LANES + lanes, mask=place < counts, other=0)
        is_kept = (place < counts) & (keys >= low) & (keys <= high)
        tl.debug_barrier()
        tl.store(lists + kept * _LANES + lanes, keys, mask=is_kept)
        kept += is_kept.to(tl.int32)
        least = tl.where(is_kept, tl.minimum(least, keys), least)
        greatest = tl.where(is_kept, tl.maximum(greatest, keys), greatest)
    tl.debug_barrier()
    return kept, tl.min(least), tl.max(greatest)


@triton.jit
def _search(lists, counts, wanted, best, scale):
    """The last of the fewest best listed keys that amount to `wanted`: in weight with a scale, or else in number."""
    ways, wanted = tl.arange(0, _WAYS), wanted.to(tl.int64)
    counts, low, high = _narrow(lists, counts, -_BEYOND, _BEYOND)
    while low < high:
        step = (high - low) // _WAYS + 1
        pivots, sums = low + ways * step, tl.zeros([_WAYS, _LANES], tl.int64)
        for place in range(tl.max(counts)):
            keys = tl.load(lists + place * _LANES + tl.arange(0, _LANES), mask=place < counts, other=low)
            amounts = tl.where(place < counts, 1 if scale is None else _weights(keys, best, scale), 0)
            sums += tl.where(keys[None, :] >= pivots[:, None], amounts[None, :], 0)
        from_pivots = tl.sum(sums, 1)
        suffices = (from_pivots >= wanted) | (ways == 0)
        low = tl.max(tl.where(suffices, pivots, low))
        wanted -= tl.max(tl.where(suffices, 0, from_pivots))
        counts, low, high = _narrow(lists, counts, low, low + step - 1)
    return low


# A request's top-k sets the width of what the ranks gather, so one binary serves every width and slice.
@triton.jit(do_not_specialize=["logits", "scales", "top_ks", "top_ps", "min_ps", "width"])
def _truncate(logits, lists, scales, top_ks, top_ps, min_ps, width):
    node = tl.program_id(0).to(tl.int64)
    row, lists = logits + node * width, lists + node * tl.cdiv(width, _LANES) * _LANES
    scale, top_k, top_p = tl.load(scales + node), tl.load(top_ks + node), tl.load(top_ps + node)
    maxima = tl.full([_LANES], float("-inf"), tl.float32)
    for start in range(0, width, _RUN * _LANES):
        values, _ = _read(row, start, width)
        maxima = tl.maximum(maxima, tl.max(tl.where(values == values, values, float("inf")), 0))
    best = tl.max(maxima)
    if tl.abs(best) == float("inf"):
        return

    floor = tl.full([], -_BEYOND, tl.int64)
    if top_k < width:
        if top_k <= _LANES:  # At least k logits reach the k-th of the lanes' maxima.
            tl.store(lists + tl.arange(0, _LANES), _keys(maxima, _LAST_ID))
            floor = _search(lists, tl.full([_LANES], 1, tl.int32), top_k, best, None)
        counts, _total = _list(lists, row, floor, best, None, None, width)
        floor = _search(lists, counts, top_k, best, None)
    if top_p < 1:
        # A whole row of lighter tokens weighs less than 1 - p of the best one, so none of them is kept.
        least = ((1 - top_p) * (2.0**40 / width)).to(tl.int64)
        counts, total = _list(lists, row, floor, best, scale, least, width)
        wanted = tl.maximum(tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)), 1)
        floor = _search(lists, counts, wanted, best, scale)

    min_p = tl.load(min_ps + node)
    log_min_p = tl.where(min_p > 0, tl.log(tl.where(min_p > 0, min_p, 1.0)), float("-inf"))
    for start in range(0, width, _RUN * _LANES):
        values, tokens = _read(row, start, width)
        is_kept = (_keys(values, tokens) >= floor) & ((values - best) * scale >= log_min_p)
        tl.store(row + tokens, tl.where(is_kept, values, float("-inf")), mask=tokens < width)


def truncate(logits: Tensor, filters: Filters) -> Tensor:
    """As `Kernels.truncate`. A row with a NaN or +inf stays as it is."""
    logits, width = logits.contiguous(), logits.shape[1]
    assert width <= _LAST_ID.value
    room = blocks_in(width, _LANES.value) * _LANES.value
    for nodes in row_slices(*logits.shape):
        rows, own = logits[nodes], filters[nodes]
        lists = rows.new_empty(len(rows), room, dtype=torch.int64)
        launch(_truncate, (len(rows),), rows, lists, own.scales, own.top_k, own.top_p, own.min_p, width, num_warps=16)
    return logits
