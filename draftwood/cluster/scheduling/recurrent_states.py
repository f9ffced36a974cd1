"""The states of a recurrent model: one for each running request, and the rest as snapshots for the prefix cache.

A recurrent layer can resume only where it has a snapshot. Each belongs to the page that it follows, and is taken:

- near the end of a prompt, which the next turn repeats even if its template drops the answer's thinking;
- at an answer's latest page, which the next turn repeats otherwise;
- where a prompt leaves a cached text, such as after a system prompt.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.step import Row

BLANK = 0  # The state at the start of a text, which is never written.

_TEMPLATE_TAIL = 8  # Tokens at the end of a prompt that its template may write otherwise in a history.


@dataclass(slots=True)
class _Holder:
    state: int
    prompt_end: int
    wanted: list[int]  # Positions in its prompt.
    latest: int | None = None  # The page of its answer's snapshot.


class StatePool:
    def __init__(self, total: int, takes_snapshots: bool) -> None:
        self._takes_snapshots = takes_snapshots
        self._unused = list(range(total - 1, BLANK, -1))
        self._snapshots: OrderedDict[int, int] = OrderedDict()  # By page, the least recently used first.
        self._holders: dict[int, _Holder] = {}

    @property
    def free(self) -> int:
        """States that could be handed out, snapshots included."""
        return len(self._unused) + len(self._snapshots)

    def resumable(self, pages: Sequence[int]) -> int:
        """How many of a prefix's pages a request can skip."""
        return next((count for count in range(len(pages), 0, -1) if pages[count - 1] in self._snapshots), 0)

    def admit(self, request: int, matched: Sequence[int], length: int) -> tuple[int, int]:
        """The state that a request with so many tokens starts from, and its own."""
        origin = BLANK
        if count := self.resumable(matched):
            origin = self._snapshots[matched[count - 1]]
            self._snapshots.move_to_end(matched[count - 1])
        ends = {len(matched), (length - _TEMPLATE_TAIL) // PAGE_SIZE, (length - 1) // PAGE_SIZE}
        self._holders[request] = _Holder(self._take(), length, sorted(PAGE_SIZE * end for end in ends if end > count))
        return origin, self._holders[request].state

    def offer(self, request: int, start: int, end: int) -> tuple[tuple[int, int], ...]:
        """For `Row.snapshots`: positions in a chunk, each with the state in which to save what it has there."""
        wanted = self._holders[request].wanted if self._takes_snapshots else ()
        return tuple((position, self._take()) for position in wanted if start < position <= end and self.free)

    def offer_page(self, least: int, most: int) -> int | None:
        """For `Row.page_snapshot`, if a page ends among the positions that the row may reach."""
        return self._take() if self._takes_snapshots and least + -least % PAGE_SIZE <= most and self.free else None

    def take_back(self, row: Row) -> None:
        self._unused += [state for _, state in row.snapshots]
        self._unused += [] if row.page_snapshot is None else [row.page_snapshot]

    def settle(self, request: int, offers: Sequence[tuple[int, int]], pages: Sequence[int], computed: int) -> None:
        """Keep the offers that a row reached. Its pages up to there are in the prefix cache by now."""
        holder = self._holders[request]
        for position, state in offers:
            if position > computed or (page := pages[position // PAGE_SIZE - 1]) in self._snapshots:
                self._unused.append(state)
                continue
            self._snapshots[page] = state
            if position >= holder.prompt_end:
                self.forget(holder.latest)
                holder.latest = page

    def release(self, request: int) -> None:
        self._unused.append(self._holders.pop(request).state)

    def forget(self, page: int | None) -> None:
        if page is not None and page in self._snapshots:
            self._unused.append(self._snapshots.pop(page))

    def _take(self) -> int:
        """Taking a snapshot that the same plan restores from is safe: the ranks restore first, and all at once."""
        return self._unused.pop() if self._unused else self._snapshots.popitem(last=False)[1]
