"""Which waiting request joins the batch next, and which running one gives way to it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from draftwood.cluster.scheduling.entry import Entry
from draftwood.cluster.scheduling.pages import PagePool
from draftwood.cluster.scheduling.prompt_budget import prompts_of, share_budget, size_of
from draftwood.cluster.scheduling.recurrent_states import StatePool
from draftwood.cluster.scheduling.step import Step
from draftwood.cluster.scheduling.waiting import WaitingQueue
from draftwood.core.config import PAGE_SIZE, pages_for


class Candidate(NamedTuple):
    entry: Entry
    matched: list[int]  # The pages of its prefix that the cache has.
    hit: list[int]  # Those of them that it can skip.
    slots: int = 1  # That must be free.
    states: int = 1

    @property
    def pending(self) -> int:
        return len(self.entry.sequence.tokens) - len(self.hit) * PAGE_SIZE


@dataclass(frozen=True)
class AdmissionPolicy:
    """It reads the scheduler's state, and changes only the waiting requests' matches."""

    pool: PagePool
    states: StatePool | None
    running: Mapping[int, Entry]
    in_flight: Iterable[Step]
    prefill_size: int

    def next_of(self, waiting: WaitingQueue, free_slots: int) -> Candidate | None:
        candidate = self._choose(waiting)
        return candidate if candidate and self._fits(candidate, free_slots, ()) else None

    def victim_for(self, waiting: WaitingQueue, free_slots: int) -> Entry | None:
        """For the next, unless that fits already, or would not fit without all those of a worse priority either."""
        priority = waiting.first().priority
        if not (worse := [each for each in self.running.values() if each.priority > priority]):
            return None
        if not (candidate := self._choose(waiting)) or self._fits(candidate, free_slots, ()):
            return None
        return max(worse, key=lambda each: each.order) if self._fits(candidate, free_slots, worse) else None

    def _choose(self, waiting: WaitingQueue) -> Candidate | None:
        """A short prompt overtakes one that waits for its turn to compute, and never one that waits for memory."""
        prompts, entry = prompts_of(self.running.values()), waiting.first()
        is_its_turn = sum(count for each, count in prompts.items() if each.order < entry.order) < self.prefill_size
        if is_its_turn and not self._is_being_computed(first := self._look_up(entry), self._chunks_in_flight()):
            return first
        short = self._look_up(waiting.shortest(lambda each: size_of(each, self._look_up(each).pending)))
        unfinished = ((each, each.computed, len(each.sequence.tokens)) for each in self.running.values())
        if not short.entry.sequence.may_overtake or self._is_being_computed(short, unfinished):
            return None
        if not (count := share_budget(prompts | {short.entry: short.pending}, self.prefill_size)[short.entry]):
            return None
        # It leaves a state for the one that it passes and for that one's snapshot, and a slot for one shorter still.
        return short._replace(slots=1 + (count < short.pending), states=3)

    def _fits(self, candidate: Candidate, free_slots: int, without: Collection[Entry]) -> bool:
        """With a spare page for each running request, or this one would soon be preempted with its prompt half done."""
        if free_slots + len(without) < candidate.slots:
            return False
        if self.states and self.states.free + len(without) < candidate.states:
            return False
        hit, kept = candidate.hit, set(candidate.hit if without else ())
        freed = self.pool.freed_by(page for each in without for page in each.pages if page not in kept)
        needed = pages_for(len(candidate.entry.sequence.tokens)) - len(hit) + self.pool.idle(hit)
        return needed + len(self.running) - len(without) <= self.pool.free + freed

    def _look_up(self, entry: Entry) -> Candidate:
        self.pool.match(entry.match, entry.sequence.tokens, entry.reusable, entry.sequence.cache_scope)
        matched = entry.match.pages
        return Candidate(entry, matched, matched[: self.states.resumable(matched)] if self.states else matched)

    def _chunks_in_flight(self) -> Iterator[tuple[Entry, int, int]]:
        for step in self.in_flight:
            rows = zip(step.shares, step.plan.rows, strict=True)
            yield from ((share.entry, *row.chunk) for share, row in rows if row.chunk)

    def _is_being_computed(self, candidate: Candidate, spans: Iterable[tuple[Entry, int, int]]) -> bool:
        """Whether one of these spans of others holds its next page, so that waiting saves computing it twice."""
        tokens, end = candidate.entry.sequence.tokens, (len(candidate.matched) + 1) * PAGE_SIZE
        return (
            self.pool.shares_prefixes
            and end <= candidate.entry.reusable
            and any(
                start < end <= stop
                and other.sequence.cache_scope == candidate.entry.sequence.cache_scope
                and other.sequence.tokens[:end] == tokens[:end]
                for other, start, stop in spans
            )
        )
