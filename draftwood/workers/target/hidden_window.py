"""Rank 0's recent hidden states, from which a drafter catches up after it was off, or was replaced.

They are kept by cache page, so those of a shared prefix serve every request that hits it, and stay while it is hit.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.request_table import RequestTable, Spans
from draftwood.kernels.layout import upload

WINDOW_BYTES = {"cpu": 128 << 20, "cuda": 512 << 20}
REACH = 1024  # Of a longer prompt, so many positions are kept at each end.


@dataclass(slots=True)
class _Page:
    first_slot: int
    start: int  # It has the offsets from here to `end`.
    end: int
    sent: int  # The drafter has those before this.


class HiddenWindow:
    def __init__(
        self, requests: RequestTable, num_pages: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        """`shape` is a position's: taps and width."""
        self._requests = requests
        count = min(num_pages, WINDOW_BYTES[device.type] // (PAGE_SIZE * shape[0] * shape[1] * dtype.itemsize))
        self._states = torch.empty(count * PAGE_SIZE, *shape, dtype=dtype, device=device)
        self._unused = list(range((count - 1) * PAGE_SIZE, -1, -PAGE_SIZE))
        self._pages: OrderedDict[int, _Page] = OrderedDict()  # The least recently used first.
        self._may_owe = np.zeros(num_pages, bool)  # So that no step looks up each page of a long request.

    def keep(self, spans: Spans, are_sent: NDArray, hidden: Tensor) -> None:
        """`hidden` has the spans' positions."""
        places: dict[int, int] = {}  # By slot, since a page may be evicted in the step that wrote it.
        at, columns = 0, (each.tolist() for each in (*spans, self._requests.lengths[spans.slots], are_sent))
        for request, span_start, span_end, length, is_sent in zip(*columns, strict=True):
            for index in range(span_start // PAGE_SIZE, pages_for(span_end)):
                first, page = index * PAGE_SIZE, self._requests.pages.item(request, index)
                start, end = max(span_start - first, 0), min(span_end - first, PAGE_SIZE)
                if REACH <= first < length - REACH:
                    if stale := self._pages.pop(page, None):
                        self._unused.append(stale.first_slot)
                else:
                    slot = self._write(page, start, end, is_sent) + start
                    places.update(zip(range(slot, slot + end - start), range(at, at + end - start), strict=True))
                at += end - start
        if places:
            slots, sources = upload([[*places], [*places.values()]], np.int64, hidden.device)
            self._states[slots] = hidden if len(places) == at else hidden[sources]

    def touch(self, request: int, end: int) -> None:
        """Note the prefix hit of the request in a slot."""
        for page in self._requests.pages[request, : min(end, REACH) // PAGE_SIZE].tolist():
            if page in self._pages:
                self._pages.move_to_end(page)

    def take(self, requests: Sequence[int]) -> tuple[Spans, Tensor]:
        """What it has of the requests in these slots, and the drafter has not."""
        spans: list[tuple[int, int, int]] = []
        slots: list[int] = []
        for request in requests:
            computed = self._requests.computed.item(request)
            numbers = self._requests.pages[request, : pages_for(computed)]
            for index in self._may_owe[numbers].nonzero()[0].tolist():
                first, number = index * PAGE_SIZE, numbers.item(index)
                if (page := self._pages.get(number)) and page.sent < (end := min(page.end, computed - first)):
                    start = first + page.sent
                    if spans and spans[-1][::2] == (request, start):
                        start = spans.pop()[1]
                    spans.append((request, start, first + end))
                    slots += range(page.first_slot + page.sent, page.first_slot + end)
                    page.sent = end
                self._may_owe[number] = page is not None and page.sent < page.end
        return Spans.of(spans), self._states[upload(slots, np.int64, self._states.device)]

    def unsend(self) -> None:
        """For a new drafter."""
        for page in self._pages.values():
            page.sent = page.start
        self._may_owe[[*self._pages]] = True

    def _write(self, number: int, start: int, end: int, is_sent: bool) -> int:
        if (page := self._pages.pop(number, None)) is None:
            slot = self._unused.pop() if self._unused else self._pages.popitem(last=False)[1].first_slot
            page = _Page(slot, start, start, start)
        elif page.end != start:  # The page holds another text now.
            page.start = page.sent = start
        self._pages[number], page.end = page, end
        if is_sent:
            page.sent = end
        self._may_owe[number] = not is_sent
        return page.first_slot
