"""Tracks, on the device, which positions have entries in the cache of a drafter that reads hidden states.

That cache follows the target's pages, but skips the steps in which drafting is off. So each page has a bit for each of
its positions, which holds for every request that shares the page, until the controller hands the page out again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import upload
from draftwood.kernels.page_tables import PageTables

LOOSE_PAGES = 4  # Of a request's pages that have gaps, only the latest so many are attended to.


class Context(NamedTuple):
    """Entries in the form that attention takes. Keys carry their positions, so their order does not matter."""

    pages: Tensor  # [rows, pages]: those without gaps.
    lengths: Tensor  # [rows]: the entries in those.
    loose: Tensor  # [rows, slots]: the cache slots of the others, and -1.
    loose_positions: Tensor


class Coverage:
    def __init__(self, kernels: Kernels, pages: PageTables, num_pages: int) -> None:
        self._pages, self._held, device = pages, kernels.zeros((num_pages,), torch.int32), kernels.device
        self._reads_freely = not (kernels.is_asynchronous or kernels.captures)
        self._offsets = upload(range(PAGE_SIZE), np.int32, device)
        self._bits = upload([1 << offset for offset in range(PAGE_SIZE)], np.int32, device)
        self._bits_below = upload([(1 << count) - 1 for count in range(PAGE_SIZE + 1)], np.int32, device)
        self._firsts = upload(np.arange(pages.width) * PAGE_SIZE, np.int32, device)

    def forget(self, pages: Sequence[int]) -> None:
        if pages:
            self._held.index_fill_(0, upload(pages, np.int64, self._held.device), 0)

    def record(self, cache_slots: Tensor) -> None:
        """Note that these distinct entries were written."""
        pages = cache_slots // PAGE_SIZE
        self._held.index_add_(0, pages, self._bits[cache_slots % PAGE_SIZE] & ~self._held[pages])

    def holds(self, cache_slots: Tensor) -> Tensor:
        return self._held[cache_slots // PAGE_SIZE] & self._bits[cache_slots % PAGE_SIZE] != 0

    def context(self, slots: Tensor, starts: Tensor | None, ends: Tensor, width: int) -> Context:
        """The requests' entries between two positions, which lie in their first `width` pages."""
        pages, firsts = self._pages.rows(slots, width), self._firsts[:width]
        counts = (ends[:, None] - firsts).clamp_(0, PAGE_SIZE)
        wanted = self._bits_below[counts]
        bits = self._held[pages] & wanted
        if starts is not None:
            bits &= ~self._bits_below[(starts[:, None] - firsts).clamp_(0, PAGE_SIZE)]
        if self._reads_freely and torch.equal(bits, wanted):
            return Context(pages, ends, pages[:, :0], pages[:, :0])
        is_whole = bits == wanted
        table = pages.new_zeros(len(pages), width + 1)  # The last column takes the other pages.
        table.scatter_(1, torch.where(is_whole, is_whole.cumsum(dim=1) - 1, width), pages)
        latest = torch.where(bits.masked_fill_(is_whole, 0) != 0, firsts, -1).topk(min(LOOSE_PAGES, width)).indices
        places = torch.add(self._offsets, pages.gather(1, latest)[..., None], alpha=PAGE_SIZE)
        loose = torch.where(bits.gather(1, latest)[..., None] & self._bits != 0, places, -1)
        positions = torch.add(self._offsets, latest[..., None], alpha=PAGE_SIZE)
        return Context(table, (counts * is_whole).sum(dim=1, dtype=torch.int32), loose.flatten(1), positions.flatten(1))
