"""Hands out the pages of a cache that is split along the sequence."""

from collections import deque
from collections.abc import Sequence

from draftwood.cluster.scheduling.pages import PagePool

_RECENT = 8  # Pages of a request for each rank, which the next one is to even out.
_SPARE = 4  # Blank pages for each rank, beyond which no cached page is evicted for the sake of evenness.


class SplitPagePool(PagePool):
    """Page p lies on rank p % ranks. The ranks take turns within each request, in proportion to their shares.

    A step lasts as long as the rank that has the most entries to read, so every stretch of a text is spread evenly.
    """

    def __init__(self, shares: Sequence[int], share_prefixes: bool) -> None:
        super().__init__(sum(shares), share_prefixes)
        self._shares, self._size = shares, len(shares)
        self._held, self._touched = [0] * self._size, [0] * self._size
        self._blank_on: list[list[int]] = [[] for _ in shares]

    @property
    def touched(self) -> int:
        return sum(self._touched)

    def allocate(self, count: int, after: Sequence[int] = ()) -> list[int]:
        assert count <= self.free
        window = _RECENT * self._size
        recent, pages = deque(page % self._size for page in after[-window:]), []
        counts, ranks = [*map(recent.count, range(self._size))], [r for r, share in enumerate(self._shares) if share]

        def lead(rank: int) -> float:
            """Among ranks that the request has used alike, the emptiest comes first."""
            return (counts[rank] + self._held[rank] / self._shares[rank]) / self._shares[rank]

        while self._blank:
            self._set_aside(self._blank.pop())
        for _ in range(count):
            rank = min(ranks, key=lead)
            while not self._has_blank(rank) and self._cached and self.free - len(self._cached) < _SPARE * self._size:
                self._set_aside(self._evict())
            if not self._has_blank(rank):
                rank = min(filter(self._has_blank, ranks), key=lead)
            pages.append(self._take(rank))
            recent.append(rank)
            counts[rank] += 1
            if len(recent) > window:
                counts[recent.popleft()] -= 1
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._held[page % self._size] += page not in self._holders
        super().hold(pages)

    def release(self, pages: Sequence[int]) -> None:
        super().release(pages)
        for page in set(pages):
            self._held[page % self._size] -= page not in self._holders

    def _set_aside(self, page: int) -> None:
        self._blank_on[page % self._size].append(page)

    def _has_blank(self, rank: int) -> bool:
        return bool(self._blank_on[rank]) or self._touched[rank] < self._shares[rank]

    def _take(self, rank: int) -> int:
        if self._blank_on[rank]:
            page = self._blank_on[rank].pop()
        else:
            page, self._touched[rank] = self._touched[rank] * self._size + rank, self._touched[rank] + 1
        self.hold([page])
        return page
