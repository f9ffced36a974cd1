"""Where a drafter keeps its entries for each of the target's pages. A *place* is a page of its own cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import upload
from draftwood.kernels.page_tables import PageTables

_HEAD, _TAIL = 64, 256  # The pages at either end of a running request, to which drafts attend most.
_MOST_HITS = 4  # Each prefix hit lets a page stay for another turn of the pool, up to so many.
_EVICTED_SHARE = 16  # Choosing takes a pass over the pool, so one in so many places is freed at once.
_IDLE, _MIDDLE, _END, _KEPT = range(4)  # The order of eviction.


class DraftPages(PageTables):
    """Every page has the place of its own number. The last place is the spare slot's."""

    def __init__(self, kernels: Kernels, requests: RequestTable, num_pages: int) -> None:
        super().__init__(kernels, requests, num_pages)
        self.num_places = num_pages + 1
        self.is_served = np.ones(self.spare, bool)  # By request slot. The others may lose their places.

    def places(self, pages: NDArray) -> NDArray:
        return pages

    def blanked(self, plan: StepPlan) -> Sequence[int]:
        """After `follow`: the places whose entries are void."""
        return plan.blank_pages

    def release(self, slot: int) -> None:
        pass

    def claim(self, slots: NDArray, positions: NDArray) -> tuple[NDArray | None, Sequence[int]]:
        """Before these are written. Gives which have a place, unless all do, and the places whose entries are void."""
        return None, ()


class PooledPages(DraftPages):
    """A bounded pool, for a target with more pages than the drafter has room for.

    A page without a place points to one that is never written, so it is a gap like those that a pause leaves.
    """

    def __init__(self, kernels: Kernels, requests: RequestTable, num_pages: int, size: int, *, is_gapless: bool):
        """If the drafter cannot skip a gap, it serves the oldest requests that fit whole, which keep their places."""
        super().__init__(kernels, requests, num_pages)
        self.num_places, self._size, self._requests, self._is_gapless = size + 2, size, requests, is_gapless
        self._place_of = np.append(np.full(num_pages, size), size + 1).astype(np.int32)
        self._on_device = upload(self._place_of.copy(), np.int32, kernels.device)
        self._page_in, self._free = np.full(size, -1), list(range(size - 1, -1, -1))
        self._used, self._hits = np.zeros((2, size + 1), np.int64)  # By place: the clock at its latest use, and hits.
        self._clock = 0  # Places handed out so far.
        self._counts: dict[int, int] = {}  # By slot, oldest first: the pages of which the plans have told.
        self._slack = size  # At least so many places are not needed by the requests that are served.

    def rows(self, slots: Tensor, width: int) -> Tensor:
        return self._on_device[super().rows(slots, width)]

    def pages(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._on_device[super().pages(slots, positions)]

    def places(self, pages: NDArray) -> NDArray:
        return self._place_of[pages]

    def follow(self, plan: StepPlan) -> None:
        super().follow(plan)
        if plan.blank_pages:
            places = self._place_of[np.unique(plan.blank_pages)]
            self._evict(places[places < self._size])
        for slot in (ended := [*dict(plan.released), *(new.slot for new in plan.admissions)]):
            self._counts.pop(slot, None)
        for row in (row for row in plan.rows if row.pages):
            if row.slot not in self._counts:  # An admission may come some plans before its first row.
                cached = self._requests.admissions[row.slot].cached // PAGE_SIZE
                self._hits[self._place_of[[*row.pages[:cached]]]] += 1
            self._counts[row.slot] = row.first_page + len(row.pages)
            self._slack -= len(row.pages)
        if self._is_gapless and (ended or self._slack < 0):
            self._choose_served()

    def blanked(self, plan: StepPlan) -> Sequence[int]:
        return ()

    def release(self, slot: int) -> None:
        """Before the plan that says so."""
        self._used[self._place_of[self._pages_of(slot)]] = self._clock

    def claim(self, slots: NDArray, positions: NDArray) -> tuple[NDArray | None, Sequence[int]]:
        pages = self._requests.pages[slots, positions // PAGE_SIZE]
        if not (missing := [*dict.fromkeys(pages[self._place_of[pages] == self._size].tolist())]):
            return None, ()
        if len(missing) > len(self._free):
            self._make_room(len(missing) - len(self._free), self._place_of[pages])
        places = [self._free.pop() for _ in missing[: len(self._free)]]
        self._clock += len(places)
        self._page_in[places], self._used[places], self._hits[places] = missing[: len(places)], self._clock, 0
        self._assign(missing[: len(places)], places)
        return None if len(places) == len(missing) else self._place_of[pages] < self._size, places

    def _choose_served(self) -> None:
        is_needed, self._slack, self.is_served[:] = np.zeros(len(self._place_of), bool), self._size, True
        for slot in self._counts:
            pages = self._pages_of(slot)
            self.is_served[slot] = (count := np.count_nonzero(~is_needed[pages])) <= self._slack
            if self.is_served[slot]:
                is_needed[pages], self._slack = True, self._slack - int(count)

    def _make_room(self, count: int, kept: NDArray) -> None:
        """Idle pages go first, by age and hits, then the middles of running requests, and then their ends."""
        tiers = np.full(self._size + 1, _IDLE, np.int8)
        running = [self._place_of[self._pages_of(slot)] for slot in self._counts if self.is_served[slot]]
        for places in running:
            tiers[places] = _KEPT if self._is_gapless else _MIDDLE
        for places in () if self._is_gapless else running:
            tiers[places[:_HEAD]] = tiers[places[-_TAIL:]] = _END
        tiers[kept] = _KEPT
        candidates = ((tiers[:-1] < _KEPT) & (self._page_in >= 0)).nonzero()[0]
        worth = self._used[candidates] + self._size * self._hits[candidates].clip(max=_MOST_HITS)
        self._evict(candidates[np.lexsort((worth, tiers[candidates]))[: max(count, self._size // _EVICTED_SHARE)]])

    def _evict(self, places: NDArray) -> None:
        self._assign(self._page_in[places].tolist(), [self._size] * len(places))
        self._page_in[places] = -1
        self._free += places.tolist()

    def _assign(self, pages: list[int], places: list[int]) -> None:
        if pages:
            self._place_of[pages] = places
            changes = upload([pages, places], np.int32, self._on_device.device)
            self._on_device[changes[0]] = changes[1]

    def _pages_of(self, slot: int) -> NDArray:
        return self._requests.pages[slot, : self._counts.get(slot, 0)]
