"""Where a drafter keeps its entries for each of the target's pages. A *place* is a page of its own cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import upload
from draftwood.kernels.page_tables import PageTables

_HEAD, _TAIL = 64, 256  # The pages at either end of a running request, to which drafts attend most.
_MOST_HITS = 4  # Each prefix hit lets a page stay for another turn of the pool, up to so many.
_EVICTED_SHARE = 16  # Choosing takes a pass over the pool, so one in so many places is freed at once.


class DraftPages(PageTables):
    """Every page has the place of its own number. The last place is the spare slot's."""

    def __init__(self, kernels: Kernels, requests: RequestTable, num_pages: int) -> None:
        super().__init__(kernels, requests, num_pages)
        self.num_places = num_pages + 1

    def places(self, pages: NDArray) -> NDArray:
        return pages

    def blanked(self, plan: StepPlan) -> Sequence[int]:
        """After `follow`: the places whose entries are void."""
        return plan.blank_pages

    def release(self, slot: int, length: int) -> None:
        pass

    def claim(self, slots: NDArray, positions: NDArray) -> tuple[NDArray | None, Sequence[int]]:
        """Before these are written. Gives which have a place, unless all do, and the places whose entries are void."""
        return None, ()


class PooledPages(DraftPages):
    """A bounded pool, for a target with more pages than the drafter has room for.

    A page without a place points to one that is never written, so it is a gap like those that a pause leaves.
    """

    def __init__(self, kernels: Kernels, requests: RequestTable, num_pages: int, size: int, *, is_gapless: bool):
        """If the drafter cannot skip a gap, running requests keep all their places."""
        super().__init__(kernels, requests, num_pages)
        self.num_places, self._size, self._requests, self._is_gapless = size + 2, size, requests, is_gapless
        self._place_of = np.append(np.full(num_pages, size), size + 1).astype(np.int32)
        self._on_device = upload(self._place_of.copy(), np.int32, kernels.device)
        self._page_in, self._free = np.full(size, -1), list(range(size - 1, -1, -1))
        self._used, self._hits = np.zeros((2, size + 1), np.int64)  # By place: the clock at its latest use, and hits.
        self._clock = 0  # Places handed out so far.
        self._is_full = False  # Of running requests, until one ends.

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
        for new in plan.admissions:
            self._hits[self._places_of(new.slot, new.cached)] += 1

    def blanked(self, plan: StepPlan) -> Sequence[int]:
        return ()

    def release(self, slot: int, length: int) -> None:
        self._used[self._places_of(slot, length)], self._is_full = self._clock, False

    def claim(self, slots: NDArray, positions: NDArray) -> tuple[NDArray | None, Sequence[int]]:
        pages = self._requests.pages[slots, positions // PAGE_SIZE]
        if not (missing := [*dict.fromkeys(pages[self._place_of[pages] == self._size].tolist())]):
            return None, ()
        if len(missing) > len(self._free) and not self._is_full:
            self._make_room(len(missing) - len(self._free), self._place_of[pages])
        places = [self._free.pop() for _ in missing[: len(self._free)]]
        self._clock += len(places)
        self._page_in[places], self._used[places], self._hits[places] = missing[: len(places)], self._clock, 0
        self._assign(missing[: len(places)], places)
        return None if len(places) == len(missing) else self._place_of[pages] < self._size, places

    def _make_room(self, count: int, kept: NDArray) -> None:
        """Idle pages go first, by age and hits, then the middles of running requests, and then their ends."""
        tiers = np.zeros(self._size + 1, np.int8)
        running = [self._places_of(slot, self._requests.lengths[slot]) for slot in self._requests.admissions]
        for places in running:
            tiers[places] = 3 if self._is_gapless else 1
        for places in () if self._is_gapless else running:
            tiers[places[:_HEAD]] = tiers[places[-_TAIL:]] = 2
        tiers[kept] = 3
        candidates = ((tiers[:-1] < 3) & (self._page_in >= 0)).nonzero()[0]
        worth = self._used[candidates] + self._size * self._hits[candidates].clip(max=_MOST_HITS)
        self._is_full = self._is_gapless and len(candidates) < count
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

    def _places_of(self, slot: int, length: int) -> NDArray:
        return self._place_of[self._requests.pages[slot, : pages_for(length)]]
