"""Which waiting request joins the batch next, and which running one gives way to it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from draftwood.cluster.scheduling.entry import Entry
from draftwood.cluster.scheduling.pages import PagePool
from draftwood.cluster.scheduling.prompt_budget import prompts_of, share_budget, size_of
from draftwood.cluster.scheduling.recurrent_states import StatePool
from draftwood.cluster.scheduling.step import Step
from draftwood.cluster.scheduling.waiting import WaitingQueue
from draftwood.core.config import PAGE_SIZE, pages_for

_SPARED_STATES = 2  # By a request that overtakes: one for the request that it passes, and one for that one's snapshot.


class Candidate(NamedTuple):
    entry: Entry
    matched: list[int]  # The pages of its prefix that the cache has.
    hit: list[int]  # Those of them that it can skip.

    @property
    def pending(self) -> int:
        return len(self.entry.sequence.tokens) - len(self.hit) * PAGE_SIZE


@dataclass(frozen=True)
class AdmissionPolicy:
    """It reads the scheduler's state, and changes none of it."""

    pool: PagePool
    states: StatePool | None
    running: Mapping[int, Entry]
    in_flight: Iterable[Step]
    prefill_size: int

    def next_of(self, waiting: WaitingQueue) -> Candidate | None:
        """A short prompt overtakes one that waits for its turn to compute, and never one that waits for memory."""
        prompts = prompts_of(self.running.values())
        if first := self._whose_turn_it_is(waiting.first(), prompts):
            return first if self._missing_pages(first) <= 0 and self._has_state() else None
        short = self._look_up(waiting.shortest(lambda entry: size_of(entry, self._look_up(entry).pending)))
        if not (
            short.entry.sequence.may_overtake and self._missing_pages(short) <= 0 and self._has_state(_SPARED_STATES)
        ):
            return None
        unfinished = ((entry, entry.computed, len(entry.sequence.tokens)) for entry in self.running.values())
        if self._is_being_computed(short, unfinished):
            return None
        return short if share_budget(prompts | {short.entry: short.pending}, self.prefill_size)[short.entry] else None

    def victim_for(self, entry: Entry, free_slots: int) -> Entry | None:
        """`None` also if it would not fit without all those of a worse priority."""
        if not (worse := [each for each in self.running.values() if each.priority > entry.priority]):
            return None
        if not (first := self._whose_turn_it_is(entry, prompts_of(self.running.values()))):
            return None
        if (missing := self._missing_pages(first)) <= 0 and free_slots and self._has_state():
            return None
        kept = set(first.hit)
        freed = self.pool.freed_by(page for each in worse for page in each.pages if page not in kept)
        return max(worse, key=lambda each: each.order) if missing <= freed + len(worse) else None

    def _whose_turn_it_is(self, entry: Entry, prompts: Mapping[Entry, int]) -> Candidate | None:
        if sum(pending for each, pending in prompts.items() if each.order < entry.order) >= self.prefill_size:
            return None
        first = self._look_up(entry)
        return None if self._is_being_computed(first, self._chunks_in_flight()) else first

    def _look_up(self, entry: Entry) -> Candidate:
        matched = self.pool.match(entry.reusable, entry.sequence.cache_scope)
        return Candidate(entry, matched, matched[: self.states.resumable(matched)] if self.states else matched)

    def _missing_pages(self, candidate: Candidate) -> int:
        """With a spare page for each running request, or this one would soon be preempted with its prompt half done."""
        entry, _, hit = candidate
        needed = pages_for(len(entry.sequence.tokens)) - len(hit) + self.pool.idle(hit) + len(self.running)
        return needed - self.pool.free

    def _has_state(self, spared: int = 0) -> bool:
        return self.states is None or self.states.free > spared

    def _chunks_in_flight(self) -> Iterator[tuple[Entry, int, int]]:
        for step in self.in_flight:
            rows = zip(step.shares, step.plan.rows, strict=True)
            yield from ((share.entry, *row.chunk) for share, row in rows if row.chunk)

    def _is_being_computed(self, candidate: Candidate, spans: Iterable[tuple[Entry, int, int]]) -> bool:
        """Whether one of these spans of others holds its next page, so that waiting saves computing it twice."""
        tokens, end = candidate.entry.reusable, (len(candidate.matched) + 1) * PAGE_SIZE
        return (
            self.pool.shares_prefixes
            and end < len(tokens)
            and any(
                start < end <= stop
                and other.sequence.cache_scope == candidate.entry.sequence.cache_scope
                and other.sequence.tokens[:end] == tokens[:end]
                for other, start, stop in spans
            )
        )
