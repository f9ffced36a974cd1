"""The requests that wait for a place in the batch."""

import heapq
from collections.abc import Callable, Iterator

from draftwood.cluster.scheduling.entry import Entry

_SLACK = 64  # Stale items that a heap may hold beyond as many as there are live ones.


class WaitingQueue:
    """Finds the next in order, and the one with the least to compute, in logarithmic time.

    An entry that leaves stays in the heaps, as its id, until it comes to the top.
    """

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._in_order: list[tuple[tuple[int, int], int]] = []
        self._by_size: list[tuple[int, float, int]] = []
        self._sizes: dict[int, float] = {}
        self._unsized: dict[int, Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, entry: Entry) -> bool:
        return entry.id in self._entries

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def add(self, entry: Entry) -> None:
        self._entries[entry.id] = self._unsized[entry.id] = entry
        heapq.heappush(self._in_order, (entry.order, entry.id))

    def discard(self, entry: Entry) -> None:
        for held in self._entries, self._sizes, self._unsized:
            held.pop(entry.id, None)
        if max(len(self._in_order), len(self._by_size)) > 2 * len(self) + _SLACK:
            self._in_order = sorted((each.order, each.id) for each in self)
            self._by_size = sorted((self._entries[key].priority, size, key) for key, size in self._sizes.items())

    def first(self) -> Entry:
        while self._in_order[0][1] not in self._entries:
            heapq.heappop(self._in_order)
        return self._entries[self._in_order[0][1]]

    def shortest(self, measure: Callable[[Entry], float]) -> Entry:
        """Among those of the best priority. Each is measured once, since that takes a search of the prefix cache."""
        while self._unsized:
            key, entry = self._unsized.popitem()
            self._sizes[key] = measure(entry)
            heapq.heappush(self._by_size, (entry.priority, self._sizes[key], key))
        while self._sizes.get((top := self._by_size[0])[2]) != top[1]:
            heapq.heappop(self._by_size)
        return self._entries[top[2]]
