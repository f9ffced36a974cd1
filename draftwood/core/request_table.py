"""Each worker's host copy of the running requests, as arrays by request slot."""

import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.messages.step import NO_TOKEN, Admission, StepPlan

NO_LIMIT = 2**31 - 1
_SAMPLING = np.dtype(
    [
        ("noise_seed", np.uint64),
        ("temperature", np.float64),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("may_end_from", np.int32),  # The first position that an end token may take.
        ("top_logprobs", np.int32),  # -1: no logprobs.
        ("filters", bool),
        ("penalizes", bool),
    ],
    align=True,
)


class Spans(NamedTuple):
    """Runs of positions in requests. All are [spans]."""

    slots: NDArray
    starts: NDArray
    ends: NDArray

    @staticmethod
    def of(spans: Any) -> "Spans":
        """From triples."""
        return Spans(*np.array(spans, np.int32).reshape(-1, 3).T)

    @staticmethod
    def joining(slots: NDArray, positions: NDArray) -> "Spans":
        """The inverse of `positions`."""
        breaks = (np.diff(slots, prepend=-1, append=-1) != 0) | (np.diff(positions, prepend=-1, append=-1) != 1)
        bounds = breaks.nonzero()[0]
        return Spans(slots[bounds[:-1]], positions[bounds[:-1]], positions[bounds[1:] - 1] + 1)

    def positions(self) -> tuple[NDArray, NDArray]:
        """Each position's slot, and itself."""
        _, spans, offsets = ragged(self.ends - self.starts)
        return self.slots[spans], self.starts[spans] + offsets


class RequestTable:
    """Admissions and pages come from the plans. Later tokens come from a rank's own steps, or from rank 0."""

    def __init__(self, slots: int, length: int) -> None:
        """No request grows past `length`."""
        self.admissions: dict[int, Admission] = {}
        self.tokens, self.pages = lazy_zeros(slots, length), lazy_zeros(slots, pages_for(length))
        self.lengths, self.limits, self.states = np.zeros((3, slots), np.int32)
        self.computed = np.zeros(slots, np.int32)  # On a rank: positions that are cached once its launched steps end.
        self.has_ended = np.zeros(slots, bool)  # By an end token.
        self.sampling = np.zeros(slots, _SAMPLING)
        self._end_tokens = {NO_TOKEN}  # Of any request so far.

    def apply(self, plan: StepPlan) -> None:
        for slot, _ in plan.released:
            self.admissions.pop(slot, None)  # A new drafter may never have heard of it.
        for new in plan.admissions:
            self._admit(new)
        for row in plan.rows:
            if row.pages:
                self.pages[row.slot, row.first_page : row.first_page + len(row.pages)] = row.pages

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        """Appends tokens, which come in order."""
        self.tokens[slots, positions], self.lengths[slots] = tokens, positions + 1
        if not self._end_tokens.isdisjoint(values := tokens.tolist()):
            for slot, token in zip(slots.tolist(), values, strict=True):
                if token in self._end_tokens and (request := self.admissions.get(slot)):
                    self.has_ended[slot] |= token == NO_TOKEN or token in request.sampling.end_tokens

    def text(self, slot: int) -> NDArray[np.int32]:
        return self.tokens[slot, : self.lengths[slot]]

    def room(self, slots: NDArray) -> NDArray:
        """How many more tokens each may get."""
        return (self.limits[slots] - self.lengths[slots]) * ~self.has_ended[slots]

    def cache_slots(self, slots: Any, positions: NDArray) -> NDArray:
        return self.pages[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def _admit(self, new: Admission) -> None:
        slot, s = new.slot, new.sampling
        self.admissions[slot], self.has_ended[slot] = new, False
        self.tokens[slot, : len(new.tokens)] = new.tokens
        self.lengths[slot], self.limits[slot], self.computed[slot] = len(new.tokens), new.limit, new.cached
        self.states[slot] = new.states[1] if new.states else -1
        self._end_tokens.update(s.end_tokens)
        filters = (min(s.top_k or NO_LIMIT, NO_LIMIT), s.top_p, s.min_p) if s.filters else (NO_LIMIT, 1, 0)
        may_end_from, scored = min(new.num_prompt_tokens + s.min_tokens, NO_LIMIT), s.top_logprobs
        flags = -1 if scored is None else scored, s.filters, s.penalizes
        self.sampling[slot] = s.noise_seed, s.temperature, *filters, may_end_from, *flags


def ragged(counts: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """For runs of these lengths, end to end: their starts [runs + 1], and each item's run and its place in that."""
    starts = np.zeros(len(counts) + 1, np.intp)
    counts.cumsum(out=starts[1:])
    runs = np.arange(len(counts)).repeat(counts)
    return starts, runs, np.arange(len(runs)) - starts[runs]


def lazy_zeros(*shape: int) -> NDArray[np.int32]:
    """It takes memory only where it is written. NumPy's own would take it in huge pages."""
    return np.frombuffer(mmap.mmap(-1, 4 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE), np.int32).reshape(shape)
