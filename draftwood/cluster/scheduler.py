"""Continuous batching: which tokens each step runs, and in which pages. It knows no sockets and no clock."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from draftwood.cluster.answer import Answer
from draftwood.cluster.budget import BudgetPolicy
from draftwood.cluster.pages import PagePool
from draftwood.cluster.states import StatePool
from draftwood.config import PAGE_SIZE, pages_for
from draftwood.messages import Admission, Budget, Row, StepOutcome, StepPlan
from draftwood.requests import Delta


@dataclass(eq=False, slots=True)
class Entry:
    """An answer's place in the scheduler."""

    id: int
    answer: Answer
    cached_tokens: int | None = None  # The prefix hit of its first admission.
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # Positions that are in the cache.
    sent_tokens: int = 0  # How much of its tokens and pages the workers' mirrors have.
    sent_pages: int = 0

    @property
    def pending(self) -> int:
        return len(self.answer.tokens) - self.computed

    @property
    def decodes(self) -> bool:
        return self.pending == 1 and self.answer.generated > 0


class Scheduler:
    """First come, first served. When pages run out, the latest request gives up its own and is recomputed later."""

    def __init__(
        self, pool: PagePool, policy: BudgetPolicy, max_running: int, prefill_size: int, states: StatePool | None = None
    ) -> None:
        self.pool, self.policy, self.states = pool, policy, states
        if states:
            pool.on_evict = states.forget
        self.compiling: dict[int, Entry] = {}  # The grammar queue. Its requests hold no place in line.
        self.waiting: OrderedDict[int, Entry] = OrderedDict()
        self.running: dict[int, Entry] = {}
        self.preemptions = 0
        self._max_running, self._prefill_size = max_running, prefill_size
        self._released: list[int] = []
        self._ids, self._steps = itertools.count(), itertools.count()

    def add(self, answer: Answer) -> Entry:
        assert pages_for(len(answer.tokens) + answer.room) <= self.pool.total
        entry = Entry(next(self._ids), answer)
        (self.compiling if answer.awaits_grammar else self.waiting)[entry.id] = entry
        return entry

    def grammar_arrived(self, entry: Entry) -> None:
        self.waiting[entry.id] = self.compiling.pop(entry.id)

    def abort(self, entry: Entry) -> None:
        """Safe in mid-step: its pages are reused only by the next plan, which waits for this one's outcome."""
        self.compiling.pop(entry.id, None)
        self.waiting.pop(entry.id, None)
        if entry.id in self.running:
            self._retire(entry)

    def decide_budget(self) -> Budget | str:
        return self.policy.decide(sum(entry.decodes for entry in self.running.values()))

    def plan(self) -> StepPlan:
        preempted = self._reserve_roots()
        admissions = () if preempted else self._admit()
        decision = self.decide_budget()
        budget = decision if isinstance(decision, Budget) else None

        rows, allowance = [], self._prefill_size
        for entry in self.running.values():
            if entry.decodes:
                rows.append(self._row(entry, 1, self._reserve_depth(entry) if budget else 0))
            elif count := min(entry.pending, allowance):
                rows.append(self._row(entry, count, 0))
                allowance -= count
        released, self._released = tuple(self._released), []
        send_hidden = budget is not None and self.policy.sends_hidden
        return StepPlan(0, next(self._steps), released, admissions, tuple(rows), budget, send_hidden)

    def commit(self, plan: StepPlan, outcome: StepOutcome) -> list[tuple[Entry, Delta]]:
        deltas = []
        for row, run in zip(plan.rows, outcome.runs, strict=True):
            if (entry := self.running.get(row.request_id)) is None:
                continue  # Aborted during the step.
            if run.tokens:
                deltas.append((entry, entry.answer.extend(run)))
            # Drafts that were accepted past the answer's end are not among its tokens, so they are never shared.
            self._advance(entry, len(entry.answer.tokens) - 1 if run.tokens else row.end)
            if entry.answer.finish_reason or entry.answer.problem:
                self._retire(entry)
        return deltas

    def _reserve_roots(self) -> bool:
        """Give every running request a page for its newest token. Returns whether that preempted any."""
        before = self.preemptions
        for entry in list(self.running.values()):
            while entry.id in self.running and not self._grow(entry, len(entry.answer.tokens)):
                victim = next(reversed(self.running.values()))
                self._retire(victim)
                self.waiting[victim.id] = victim
                self.waiting.move_to_end(victim.id, last=False)
                self.preemptions += 1
        return self.preemptions > before

    def _admit(self) -> tuple[Admission, ...]:
        admissions = []
        allowance = self._prefill_size - sum(entry.pending for entry in self.running.values() if not entry.decodes)
        while self.waiting and allowance > 0 and len(self.running) < self._max_running:
            entry = next(iter(self.waiting.values()))
            tokens = entry.answer.tokens
            matched = self.pool.match(tokens[: entry.answer.reusable + 1] if entry.cached_tokens is None else tokens)
            hit = matched[: self.states.resumable(matched)] if self.states else matched
            # A spare page for each running request, or this one would soon be preempted with its prompt half done.
            needed = pages_for(len(tokens)) - len(hit) + self.pool.idle(hit) + len(self.running)
            if needed > self.pool.free or (self.states and not self.states.free):
                break
            states = self.states.admit(entry.id, matched, len(tokens)) if self.states else None
            self.pool.hold(hit)
            entry.pages, entry.computed = hit, len(hit) * PAGE_SIZE
            self._grow(entry, len(tokens))
            if entry.cached_tokens is None:
                entry.cached_tokens = entry.computed
            self.running[entry.id] = self.waiting.pop(entry.id)
            admissions.append(Admission(entry.id, entry.answer.num_prompt_tokens, entry.answer.sampling, states))
            allowance -= entry.pending
        return tuple(admissions)

    def _reserve_depth(self, entry: Entry) -> int:
        """How deep its tree may be: within its length limit, and within pages that are free without preempting."""
        length = len(entry.answer.tokens)
        depth = min(self.policy.depth, entry.answer.room - 1, (len(entry.pages) + self.pool.free) * PAGE_SIZE - length)
        self._grow(entry, length + depth)
        return depth

    def _grow(self, entry: Entry, positions: int) -> bool:
        missing = pages_for(positions) - len(entry.pages)
        if 0 < missing <= self.pool.free:
            entry.pages += self.pool.allocate(missing)
        return len(entry.pages) * PAGE_SIZE >= positions

    def _row(self, entry: Entry, count: int, depth: int) -> Row:
        tokens, pages = tuple(entry.answer.tokens[entry.sent_tokens :]), tuple(entry.pages[entry.sent_pages :])
        grammar = entry.answer.grammar if count == entry.pending else None
        masked, steered = grammar is not None, bool(depth and grammar and not grammar.is_thinking)
        start, end = entry.computed, entry.computed + count
        snapshots = self.states.offer(entry.id, start, end, depth) if self.states else ()
        row = Row(entry.id, tokens, entry.sent_pages, pages, start, end, depth, masked, steered, snapshots)
        entry.sent_tokens, entry.sent_pages = len(entry.answer.tokens), len(entry.pages)
        return row

    def _advance(self, entry: Entry, computed: int) -> None:
        for index in range(entry.computed // PAGE_SIZE, computed // PAGE_SIZE):
            page = self.pool.publish(entry.pages, entry.answer.tokens, index)
            if page != entry.pages[index]:
                entry.pages[index], entry.sent_pages = page, min(entry.sent_pages, index)
        entry.computed = computed
        if self.states:
            self.states.settle(entry.id, entry.pages, computed)

    def _retire(self, entry: Entry) -> None:
        del self.running[entry.id]
        self.pool.release(entry.pages)
        if self.states:
            self.states.release(entry.id)
        self._released.append(entry.id)
        entry.pages, entry.computed, entry.sent_tokens, entry.sent_pages = [], 0, 0, 0
