"""A small model with recurrent layers as a drafter, such as a Qwen3.5.

A state only ever takes in settled text, so nothing has to be undone. The kernels solve a tree below a state as a whole,
so each depth's pass runs the nodes above it again, which costs little while reading the weights takes the time.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import Drafter
from draftwood.drafters.batches import TextFacts, flat_batch
from draftwood.drafters.standalone import StandaloneDrafter, StandaloneSpec
from draftwood.drafters.trees.growth import Expand
from draftwood.drafters.trees.ranking import Search
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Arrays, Batch, Recurrence, Tensors, upload

_BLANK = 0  # The state before a text. Each request slot's follows it, and then the snapshots.
_SNAPSHOTS_A_SLOT, _MOST_SNAPSHOTS = 4, 64


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(StandaloneSpec):
    def load(self, kernels: Kernels) -> Drafter:
        return RecurrentDrafter(self, kernels)


def _snapshot_states(slots: int) -> range:
    first = slots + 2  # After the spare slot's.
    return range(first, first + min(_SNAPSHOTS_A_SLOT * slots, _MOST_SNAPSHOTS))


class Snapshots:
    """States at the ends of pages, from which a prefix hit goes on. The least recently used makes room."""

    def __init__(self, states: range) -> None:
        self.size, self._free = len(states), [*states]
        self._by_page: OrderedDict[int, tuple[int, int]] = OrderedDict()  # A position, and the state there.

    def add(self, page: int, position: int) -> int:
        """The state to fill, or -1 if the page has one."""
        if page in self._by_page:
            return -1
        state = self._free.pop() if self._free else self._by_page.popitem(last=False)[1][1]
        self._by_page[page] = position, state
        return state

    def forget(self, page: int) -> None:
        if found := self._by_page.pop(page, None):
            self._free.append(found[1])

    def latest(self, pages: NDArray, limit: int) -> tuple[int, int]:
        """In a request with these pages: the last position up to the limit that has a state, and that state."""
        held = [
            (at, page) for page, (at, _) in self._by_page.items() if at <= limit and pages[at // PAGE_SIZE - 1] == page
        ]
        if not held:
            return 0, _BLANK
        self._by_page.move_to_end(page := max(held)[1])
        return self._by_page[page]


class RecurrentDrafter(StandaloneDrafter):
    _on_host: tuple[list[int], list[int]] = ([], [])  # For the `Recurrence` of the pass over text that is laid out.

    def __init__(self, spec: RecurrentSpec, kernels: Kernels) -> None:
        super().__init__(spec, kernels)
        self._state_size, self.cache_costs = self.cache_costs.state, replace(self.cache_costs, state=0)

    def state_bytes(self, slots: int) -> int:
        return self._state_size * _snapshot_states(slots).stop

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        states = _snapshot_states(slots := len(requests.lengths))
        self._snapshots, self._num_states = Snapshots(states), states.stop
        super().allocate(requests, num_pages)
        self._reached = np.full(slots, -1)  # The positions that each slot's state has taken in, or -1 for a stale one.
        self._answer_pages = np.full(slots, -1)  # Of each one's snapshot inside its answer, which moves along with it.

    def _allocate_caches(self, num_pages: int, num_nodes: int) -> None:
        self._model.allocate(num_pages, num_nodes, self._num_states)

    def capture(self, rows: int) -> None:
        if self._spec.width * (self._spec.depth - 1) <= self._kernels.graph_nodes:
            super().capture(rows)

    def follow(self, plan: StepPlan) -> None:
        super().follow(plan)
        for page in plan.blank_pages:
            self._snapshots.forget(page)
        for new in plan.admissions:
            self._reached[new.slot] = self._answer_pages[new.slot] = -1

    def _resume(self, slots: NDArray, starts: NDArray, ends: NDArray) -> NDArray:
        reached, moves = self._reached[slots], []
        is_lost = (reached < 0) | (reached > starts)
        for row in ((is_lost | (starts - reached >= PAGE_SIZE)) & (ends > 0)).nonzero()[0]:
            position, state = self._snapshots.latest(self.requests.pages[slots[row]], starts[row])
            if is_lost[row] or position > reached[row]:
                self._reached[slots[row]] = position
                moves.append((state, 1 + slots[row]))
        if moves:
            sources, destinations = upload(np.array(moves).T.copy(), np.int64, self._kernels.device)
            for cache in self._caches:
                cache.restore(sources, destinations)
        return self._reached[slots].clip(min=0)

    def _lay_out(self, spans: Spans) -> tuple[Arrays, TextFacts]:
        arrays, facts = super()._lay_out(spans)
        counts, marks = spans.ends - spans.starts, np.full(len(arrays["tokens"]), -1)
        crossing = (spans.ends // PAGE_SIZE > spans.starts // PAGE_SIZE).nonzero()[0]
        for row in crossing[: self._snapshots.size // 3]:  # So that no state is handed out twice in a pass.
            slot, start, end = (int(each[row]) for each in spans)
            for position, state in self._take_snapshots(slot, start, end):
                marks[arrays["row_starts"][row] + position - start - 1] = state
        self._reached[spans.slots], self._on_host = spans.ends, (counts.tolist(), marks.tolist())
        return {**arrays, "counts": counts, "state_rows": arrays["rows"], "snapshots": marks}, facts

    def _take_snapshots(self, slot: int, start: int, end: int) -> list[tuple[int, int]]:
        """Positions in a span that later requests are likely to resume from, each with the state for it."""
        request, taken = self.requests.admissions[slot], []
        wanted = {at - at % PAGE_SIZE for at in (request.cached, request.num_prompt_tokens, end)}
        for position in sorted(at for at in wanted if start < at <= end):
            page = int(self.requests.pages[slot, position // PAGE_SIZE - 1])
            taken.append((position, state := self._snapshots.add(page, position)))
            if position > max(request.num_prompt_tokens, request.cached) and state >= 0:
                self._snapshots.forget(int(self._answer_pages[slot]))
                self._answer_pages[slot] = page
        return taken

    def _blanks(self, rows: int) -> Arrays:
        none = np.full(self._graph_tokens(rows), -1)
        return {**super()._blanks(rows), "counts": np.full(rows, 0), "state_rows": none, "snapshots": none}

    def _text_batch(self, inputs: Tensors, facts: TextFacts) -> Batch:
        given = inputs["row_slots"] + 1, inputs["counts"], inputs["state_rows"], inputs["snapshots"]
        on_host = self._on_host if facts.extents else ((), ())
        return replace(super()._text_batch(inputs, facts), recurrence=Recurrence(0, *given, on_host))

    def _expander(self, search: Search, inputs: Tensors, first: Batch) -> Expand:
        lengths, states = inputs["lengths"], inputs["row_slots"] + 1
        rows = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)[:, None]
        # All are [rows, nodes so far], and the paths have a depth too. The kernels want a tree's slots consecutive.
        tokens = positions = rows[:, :0]
        paths, newest = rows.new_empty(len(rows), 0, 0), rows[:, :0]

        def expand(level: int, news: Tensor, parents: Tensor) -> Tensor:
            nonlocal tokens, positions, paths, newest
            count, known = len(news) // len(rows), tokens.shape[1]
            places = torch.arange(size := known + count, dtype=torch.int32, device=rows.device)
            slots = self._first_scratch_slot + self._row_scratch * rows + places
            newest = torch.cat([newest[parents], slots[:, known:].reshape(-1, 1)], dim=1)
            tokens = torch.cat([tokens, news.view(-1, count)], dim=1)
            positions = torch.cat([positions, (lengths[:, None] + (level - 1)).expand(-1, count)], dim=1)
            paths = torch.cat([F.pad(paths, (0, 1), value=-1), newest.view(-1, count, level)], dim=1)
            flat = tokens.flatten(), positions.flatten(), slots.flatten(), paths.flatten(0, 1)
            on_host = ([0] * len(rows), [-1] * tokens.numel()) if search.bounds else ((), ())
            given = torch.zeros_like(states), rows.repeat_interleave(size), torch.full_like(flat[0], -1)
            outputs = (size * rows + places[known:]).flatten()
            batch = flat_batch(search, first.page_table, lengths, *flat)
            return self._logits(replace(batch, outputs=outputs, recurrence=Recurrence(size, states, *given, on_host)))

        return expand
