"""Continuous batching: which tokens each step runs, and in which pages. It knows no sockets and no clock.

A step may be planned while the one before is in flight. Whatever a step in flight uses is held until it is committed.
"""

import itertools
from collections import deque
from collections.abc import Callable

from draftwood.cluster.requests.sequence import Sequence
from draftwood.cluster.scheduling.admission import AdmissionPolicy
from draftwood.cluster.scheduling.crashes import CrashHistory
from draftwood.cluster.scheduling.entry import Entry, Share
from draftwood.cluster.scheduling.pages import PagePool
from draftwood.cluster.scheduling.prompt_budget import prompts_of, share_budget
from draftwood.cluster.scheduling.recurrent_states import StatePool
from draftwood.cluster.scheduling.step import Step
from draftwood.cluster.scheduling.waiting import WaitingQueue
from draftwood.cluster.speculation.budget import Load
from draftwood.cluster.speculation.control import SpeculationControl
from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.messages.step import Row, Run, StepOutcome, StepPlan
from draftwood.core.requests.outputs import Delta


class Scheduler:
    """By priority, and then by arrival. When pages run out, the last in that order is preempted and computed again."""

    def __init__(
        self,
        pool: PagePool,
        speculation: SpeculationControl,
        max_running: int,
        prefill_size: int,
        states: StatePool | None = None,
    ) -> None:
        self.pool, self.speculation, self.states = pool, speculation, states
        if states:
            pool.on_evict = states.forget
        self.compiling: dict[int, Entry] = {}  # These wait for a grammar, and have no place in the queue yet.
        self.waiting = WaitingQueue()
        self.running: dict[int, Entry] = {}
        self.retiring: dict[int, Entry] = {}  # These have ended, but still have a row in flight.
        self.in_flight: deque[Step] = deque()
        self.preemptions, self.crashes = 0, CrashHistory()
        self._max_running, self._prefill_size = max_running, prefill_size
        self._slots = list(range(max_running - 1, -1, -1))  # That are free.
        self._released: list[tuple[int, int]] = []
        self._blank_pages: list[int] = []
        self._ids, self._turns, self._steps, self._epoch = itertools.count(), itertools.count(), itertools.count(), 0
        self._admissions = AdmissionPolicy(pool, states, self.running, self.in_flight, prefill_size)
        self._drafter_life, self._drafter_is_current = 0, False

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.compiling)

    @property
    def free_pages(self) -> int:
        """With those that only a step in flight holds."""
        leaving = [*(entry.pages for entry in self.retiring.values()), *(step.swapped_out for step in self.in_flight)]
        return self.pool.free + self.pool.freed_by(itertools.chain(*leaving))

    def entry_for(self, sequence: Sequence) -> Entry:
        assert pages_for(sequence.limit) <= self.pool.total
        return Entry(next(self._ids), sequence)

    def add(self, entry: Entry) -> None:
        if entry.sequence.awaits_grammar:
            self.compiling[entry.id] = entry
        else:
            entry.take_turn(next(self._turns))
            self.waiting.add(entry)

    def grammar_arrived(self, entry: Entry) -> None:
        self.add(self.compiling.pop(entry.id))

    def abort(self, entry: Entry) -> None:
        self.compiling.pop(entry.id, None)
        self.waiting.discard(entry)
        if entry.id in self.running:
            self._retire(entry)

    def status(self) -> tuple[int, str]:
        return self.speculation.status(self._measure(self._share_out()))

    def plan(self) -> Step | None:
        """`None` if there is nothing to run, or if that depends on the outcome of the step in flight."""
        if not self._make_room():
            return None
        preemptions = self.preemptions
        if not self._reserve_roots() or ((suspect := self.crashes.suspect(self.running)) and not suspect.pending):
            return None
        admitted = [] if self.preemptions > preemptions else self._admit()
        if not (shares := self._share_out()):
            return None
        load = self._measure(shares)
        if any(entry.sequence.hints.prediction for entry in admitted):
            self.speculation.policy.expect_prediction(load.rows)
        decision = self.speculation.decide(load)
        places = 0 if decision is None else len(shares) if decision.rows is None else decision.rows
        readers = places if decision and decision.budget.uses_model else 0
        if decision and decision.reads_all:
            readers = len(shares)
        plan = StepPlan(
            self._epoch,
            next(self._steps),
            tuple(self._row(share, number < places, number < readers) for number, share in enumerate(shares)),
            tuple(entry.admission for entry in admitted),
            tuple(self._released),
            tuple(self._blank_pages),
            decision.budget if decision else None,
            is_ahead=bool(self.in_flight),
            resumes=not self._drafter_is_current,
            drafter_life=self._drafter_life,
        )
        self._released, self._blank_pages, self._drafter_is_current = [], [], plan.needs_drafter
        self.in_flight.append(Step(plan, shares, admitted, load, []))
        return self.in_flight[-1]

    def commit(self, outcome: StepOutcome) -> list[tuple[Entry, Callable[[], Delta]]]:
        """For the oldest step in flight. Each delta is yet to be made, which must be done before the next commit."""
        step, deltas = self.in_flight.popleft(), []
        assert (outcome.epoch, outcome.step) == (step.plan.epoch, step.plan.step)
        self.pool.release(step.swapped_out)
        for share, row, run in zip(step.shares, step.plan.rows, outcome.runs, strict=True):
            entry, sequence = share.entry, share.entry.sequence
            entry.land(share, row)
            if entry.id in self.retiring:
                self._drop(entry, row)
                continue
            assert bool(run.tokens) == share.draws, "the workers take a running request to have ended"
            if run.tokens:
                deltas.append((entry, sequence.take(run)))
            self._advance(share, row, run)
            if sequence.has_ended:
                self.speculation.policy.observe_answer(
                    sequence.num_prompt_tokens - (entry.cached_tokens or 0), sequence.generated
                )
                self._retire(entry)
            elif entry.computed == sequence.limit:  # It wants no answer, and its whole prompt has been read.
                deltas.append((entry, sequence.end_unanswered))
                self._retire(entry)
        return deltas

    def restart(self) -> Entry | None:
        """Preempts every request, since the ranks crashed. Returns the request that is to blame, if that is known."""
        culprit = self.crashes.record({share.entry for step in self.in_flight for share in step.shares}, self.running)
        while self.in_flight:
            step = self.in_flight.popleft()
            self.pool.release(step.swapped_out)
            for share, row in zip(step.shares, step.plan.rows, strict=True):
                share.entry.land(share, row)
                self._drop(share.entry, row)
        for entry in reversed(list(self.running.values())):
            self._preempt(entry)
        self.pool.flush()
        self._released, self._blank_pages, self._epoch = [], [], self._epoch + 1
        return culprit

    def recap(self) -> StepPlan:
        """A plan that is not run, but tells a new drafter of all the running requests."""
        self._drafter_life, self._drafter_is_current = self._drafter_life + 1, False
        rows = tuple(entry.row_for_new_drafter() for entry in self.running.values())
        return StepPlan(self._epoch, -1, rows, tuple(entry.admission for entry in self.running.values()))

    def _share_out(self) -> list[Share]:
        entries = [suspect] if (suspect := self.crashes.suspect(self.running)) else self.running.values()
        shares, counts = [], share_budget(prompts_of(entries), self._prefill_size)
        for entry in entries:
            if count := counts.get(entry):
                draws = count == entry.pending and entry.sequence.wants_answer
                shares.append(Share(entry, count, decodes=False, draws=draws))
            elif count is None and entry.pending:
                shares.append(Share(entry, 1, decodes=True, draws=True))
        return shares

    def _measure(self, shares: list[Share]) -> Load:
        if not shares:
            return Load()
        decoding = prompt_tokens = context = draft_backlog = remaining = spare_nodes = 0
        typical = int(self.speculation.policy.answer_length)
        for entry, count, decodes, _ in shares:
            context += entry.planned
            draft_backlog += entry.draft_backlog
            remaining += min(entry.sequence.room, typical)
            if entry.sequence.hints.prediction:
                spare_nodes = self.speculation.spare_nodes
            if decodes:
                decoding += 1
            else:
                prompt_tokens, draft_backlog = prompt_tokens + count, draft_backlog + entry.pending
        rows = min(len(self.running) + len(self.waiting), self._max_running) if prompt_tokens else decoding
        return Load(decoding, rows, prompt_tokens, context / len(shares), draft_backlog, remaining, spare_nodes)

    def _row(self, share: Share, may_draft: bool, may_read: bool) -> Row:
        entry, sequence, states = share.entry, share.entry.sequence, self.states
        depth = self._reserve_depth(entry) if share.decodes and may_draft else 0
        will_draft = share.decodes or sequence.room > 2 or (self.speculation.is_fixed and sequence.wants_answer)
        snapshots = (
            states.offer(entry.id, entry.planned, entry.planned + share.tokens) if states and not share.decodes else ()
        )
        at_page = states.offer_page(entry.least_length, entry.most_length + depth) if states and share.draws else None
        return entry.next_row(share, depth, snapshots, at_page, may_read and will_draft)

    def _reserve_roots(self) -> bool:
        """Give every running request a page for its newest token. Only a step that is not ahead may preempt for one."""
        for entry in [each for each in self.running.values() if each.most_length > len(each.pages) * PAGE_SIZE]:
            while entry.id in self.running and entry.pending and not self._grow(entry, entry.most_length):
                if self.in_flight:
                    return False
                self._preempt(max(self.running.values(), key=lambda each: each.order))
                self.preemptions += 1
        return True

    def _make_room(self) -> bool:
        """Preempts for the next in the queue those of a worse priority, which a step that is ahead may not do."""
        while self.waiting and (victim := self._admissions.victim_for(self.waiting, len(self._slots))):
            if self.in_flight:
                return False
            self._preempt(victim)
            self.preemptions += 1
        return True

    def _admit(self) -> list[Entry]:
        admitted = []
        while self.waiting and self._slots and (found := self._admissions.next_of(self.waiting, len(self._slots))):
            entry, matched, hit = found[:3]
            length = len(entry.sequence.tokens)
            states = self.states.admit(entry.id, matched, length) if self.states else None
            self.pool.hold(hit)
            entry.start(self._slots.pop(), hit, states)
            self._grow(entry, length)
            self.waiting.discard(entry)
            self.running[entry.id] = entry
            admitted.append(entry)
        return admitted

    def _reserve_depth(self, entry: Entry) -> int:
        """How deep its tree may be: within its length limit, and within pages that are free without preempting."""
        limit, length = entry.sequence.limit, entry.most_length
        capacity = (len(entry.pages) + self.pool.free) * PAGE_SIZE
        wanted = self.speculation.depth(has_prediction=bool(entry.sequence.hints.prediction))
        depth = min(wanted, limit - entry.least_length - 1, capacity - length if capacity < limit else limit)
        self._grow(entry, min(length + depth, limit))
        return depth

    def _grow(self, entry: Entry, positions: int) -> bool:
        missing = pages_for(positions) - len(entry.pages)
        if 0 < missing <= self.pool.free:
            entry.add_pages(pages := self.pool.allocate(missing, entry.pages))
            self._blank_pages += pages
        return len(entry.pages) * PAGE_SIZE >= positions

    def _advance(self, share: Share, row: Row, run: Run) -> None:
        entry, sequence, end = share.entry, share.entry.sequence, share.entry.computed + share.tokens
        if not sequence.fault:
            # Drafts that were accepted past the answer's end are not among its tokens, so they are never shared.
            computed = len(sequence.tokens) - 1 if run.tokens else end
            for index in range(entry.computed // PAGE_SIZE, computed // PAGE_SIZE):
                twin = self.pool.publish(entry.pages, sequence.tokens, index, sequence.cache_scope)
                if twin != (own := entry.pages[index]):
                    entry.swap_page(index, twin)
                    if entry.rows_in_flight:
                        self.in_flight[0].swapped_out.append(own)
                    else:
                        self.pool.release([own])
            entry.advance(share, row, computed)
        if self.states:
            at_page = () if row.page_snapshot is None else ((end + -end % PAGE_SIZE, row.page_snapshot),)
            self.states.settle(entry.id, (*row.snapshots, *at_page), entry.pages, entry.computed)

    def _drop(self, entry: Entry, row: Row) -> None:
        """Nothing that the row wrote is kept."""
        if self.states:
            self.states.take_back(row)
        if entry.id in self.retiring and not entry.rows_in_flight:
            self._free(self.retiring.pop(entry.id))

    def _preempt(self, entry: Entry) -> None:
        """Back to its place in the queue, to be computed again."""
        assert not entry.rows_in_flight
        self._retire(entry)
        entry.note_preemption()
        self.waiting.add(entry)

    def _retire(self, entry: Entry) -> None:
        del self.running[entry.id]
        if entry.rows_in_flight:
            self.retiring[entry.id] = entry
        else:
            self._free(entry)

    def _free(self, entry: Entry) -> None:
        self.pool.release(entry.pages)
        if self.states:
            self.states.release(entry.id)
        self._released.append((entry.admission.slot, len(entry.sequence.tokens)))
        self._slots.append(entry.admission.slot)
