"""A scheduler, and a worker that remembers what each cache slot and recurrent state holds."""

from collections import Counter, deque
from types import SimpleNamespace

from draftwood import EngineConfig
from draftwood.cluster.requests.sequence import Sequence
from draftwood.cluster.scheduling.pages import Match, PagePool
from draftwood.cluster.scheduling.recurrent_states import BLANK, StatePool
from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.cluster.scheduling.split_pages import SplitPagePool
from draftwood.cluster.speculation.control import SpeculationControl
from draftwood.core.messages.step import Run, Sampling, StepOutcome
from draftwood.core.request_table import RequestTable
from draftwood.core.requests.sampling import SamplingParams
from draftwood.kernels.layout import slot_of
from draftwood.text.reasoning import Thinking
from draftwood.text.tokenizer import Tokenizer
from tests.support.drafters import Scripted

END, SLOTS, LONGEST = 0, 6, 2048
PAST_THE_END = "written past a request's end"


def next_token(tokens):
    return hash(tuple(tokens)) % 200


def make_scheduler(pages, share=True, prefill_size=24, states=0):
    resolved = SimpleNamespace(config=EngineConfig(speculative_fixed_budget=True), drafter=Scripted(tree_size=7))
    pool = StatePool(states, share) if states else None
    kind = PagePool if isinstance(pages, int) else SplitPagePool
    return Scheduler(kind(pages, share), SpeculationControl(resolved), SLOTS, prefill_size, pool)


def matched(pool, tokens):
    pool.match(found := Match(), tokens, len(tokens) - 1, b"")
    return found.pages


def add(scheduler, prompt, max_tokens, ends=(END,), index=0, **fields):
    sampling, params = Sampling(end_tokens=ends), SamplingParams(**fields)
    entry = scheduler.entry_for(Sequence(index, prompt, max_tokens, sampling, params, Tokenizer(), Thinking()))
    scheduler.add(entry)
    return entry


class Worker:
    """A slot or a state holds the whole text behind it, so a stale or shared one cannot go unnoticed.

    It does not see end tokens, as a rank does not see stop strings. What it writes after one is marked.
    """

    def __init__(self, rng):
        self.rng, self.requests, self.slots, self.states = rng, RequestTable(SLOTS, LONGEST), {}, {BLANK: []}
        self.pages, self._in_use = {}, set()

    def run(self, plan):
        self.requests.apply(plan)
        self.states |= {new.states[1]: self.states[new.states[0]] for new in plan.admissions if new.states}
        self.pages |= {new.slot: [] for new in plan.admissions}
        runs = tuple(map(self._run_row, plan.rows))
        offers = [
            ("state", each) for row in plan.rows for each in (row.page_snapshot, *dict(row.snapshots).values()) if each
        ]
        taken = [*(("page", page) for page in plan.blank_pages), *offers]
        taken += [each for new in plan.admissions for each in self._own(new)]
        assert not plan.is_ahead or self._in_use.isdisjoint(taken), "the step in flight still uses it"
        self._in_use = {*offers, *(("page", page) for row in plan.rows for page in self.pages[row.slot])}
        self._in_use |= {each for row in plan.rows for each in self._own(self.requests.admissions[row.slot])}
        return StepOutcome(plan.epoch, plan.step, runs)

    def _own(self, admission):
        return [("slot", admission.slot), *(("state", state) for state in (admission.states or ())[1:])]

    def _run_row(self, row):
        requests, request, pages = self.requests, self.requests.admissions[row.slot], self.pages[row.slot]
        pages[row.first_page : row.first_page + len(row.pages)] = row.pages
        text, start = requests.text(row.slot).tolist(), int(requests.computed[row.slot])
        if request.num_prompt_tokens < len(text) == request.limit:
            return Run()
        known, end = len(text), row.chunk[1] if row.chunk else len(text)
        assert start == (row.chunk[0] if row.chunk else end - 1)
        if draws := end == known < request.limit:
            for _ in range(self.rng.randint(0, min(row.depth, request.limit - known - 1)) + 1):
                text.append(next_token(text))
        computed = len(text) - 1 if draws else end
        last = next(
            (at for at in range(request.num_prompt_tokens, len(text)) if text[at] in request.sampling.end_tokens),
            LONGEST,
        )

        def held(length):
            return text[:length] if length <= last else PAST_THE_END

        assert all(self.slots[slot_of(pages, at)] == held(at + 1) for at in range(start))
        self.slots |= {slot_of(pages, at): held(at + 1) for at in range(start, computed)}
        if request.states:
            assert self.states[request.states[1]] == held(start)
            self.states[request.states[1]] = held(computed)
            at_page = [] if row.page_snapshot is None else [(end + -end % 16, row.page_snapshot)]
            self.states |= {state: held(at) for at, state in (*row.snapshots, *at_page) if at <= computed}
        requests.tokens[row.slot, : len(text)], requests.lengths[row.slot] = text, len(text)
        requests.computed[row.slot] = computed
        return Run(tuple(text[known:]), (0,) * (len(text) - known), row.depth)


class Pipeline:
    """Keeps two plans in flight, as the step loop does."""

    def __init__(self, scheduler, run):
        self.scheduler, self.run, self.outcomes = scheduler, run, deque()

    @property
    def is_busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.scheduler.in_flight)

    def plan(self):
        while len(self.outcomes) < 2 and (step := self.scheduler.plan()):
            self.outcomes.append(self.run(step.plan))
        assert self.outcomes or not self.is_busy
        assert_nothing_is_shared(self.scheduler)

    def commit(self):
        deltas = self.scheduler.commit(self.outcomes.popleft()) if self.outcomes else []
        return [(entry, make()) for entry, make in deltas]

    def drain(self):
        while self.is_busy:
            self.plan()
            self.commit()


def assert_nothing_is_shared(scheduler):
    """Every request with a row in flight still holds all that the row uses, and alone whatever it may write."""
    entries = {*scheduler.running.values(), *scheduler.retiring.values()}
    assert {share.entry for step in scheduler.in_flight for share in step.shares} <= entries
    held = Counter(page for entry in entries for page in entry.pages)
    assert held + Counter(page for step in scheduler.in_flight for page in step.swapped_out) == scheduler.pool._holders
    for page in (page for entry in entries for page in entry.pages[entry.computed // 16 :]):
        assert held[page] == 1 and page not in scheduler.pool._edges
    assert sorted([*scheduler._slots, *(entry.admission.slot for entry in entries)]) == [*range(SLOTS)]
    if states := scheduler.states:
        rows = [row for step in scheduler.in_flight for row in step.plan.rows]
        used = [*(entry.admission.states[1] for entry in entries), *states._unused, *states._snapshots.values()]
        used += [state for row in rows for state in (row.page_snapshot, *dict(row.snapshots).values()) if state]
        assert sorted(used) == [*range(1, len(used) + 1)]
