"""Sums over several programs of one launch, so that a narrow product can fill the card.

Each program stores its part and then counts itself in. The last one to arrive adds up the parts in their own order,
so the result does not depend on timing. No program waits for another, and a counter ends at zero, as it began.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import blocks_in

# An RTX PRO 6000's. It is no property of the device, so that the router has the same bits on unlike cards.
MULTIPROCESSORS = 188
_MOST_SPLITS, _LEAST_SPAN = 16, 2
_COUNTERS = 4096


@dataclass(frozen=True, slots=True)
class Split:
    count: int
    span: int  # The tiles of columns in each.

    @staticmethod
    def of(tiles: int, programs: int, wanted: int = MULTIPROCESSORS) -> "Split":
        """Of a loop over `tiles`, so that its `programs` become about as many as are wanted."""
        span = max(tiles // blocks_in(wanted, programs), blocks_in(tiles, _MOST_SPLITS), _LEAST_SPAN)
        return Split(count := blocks_in(tiles, span), blocks_in(tiles, count))

    def partials(self, like: Tensor, lines: int, width: int) -> Tensor | None:
        """Room for `add_splits`. `width` counts the gate and the up projection."""
        return like.new_empty(lines, self.count, width, dtype=torch.float32) if self.count > 1 else None


def new_counters(device: torch.device) -> Tensor:
    """For all the launches of one stream."""
    return torch.zeros(_COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(counter, programs):
    """If so, it can load what the others stored before they arrived, as long as it bypasses L1."""
    tl.debug_barrier()  # One thread counts, once all have stored.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def add_splits(
    sums, ups, is_real, partials, lines, counter, split, SPLITS: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr
):
    """The totals of a tile's sums, and which of its rows this program has to finish: none, unless it came last."""
    if SPLITS > 1:
        LINE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
        places = partials + lines[:, None] * (SPLITS * LINE) + tl.arange(0, WIDTH)[None, :]
        tl.store(places + split * LINE, sums, mask=is_real[:, None])
        if GATED:
            tl.store(places + split * LINE + WIDTH, ups, mask=is_real[:, None])
        is_real = is_real & arrives_last(counter, SPLITS)
        sums, ups = tl.zeros_like(sums), tl.zeros_like(ups)
        for each in tl.static_range(SPLITS):
            sums += tl.load(places + each * LINE, mask=is_real[:, None], other=0, cache_modifier=".cg")
            if GATED:
                ups += tl.load(places + each * LINE + WIDTH, mask=is_real[:, None], other=0, cache_modifier=".cg")
    return sums, ups, is_real
