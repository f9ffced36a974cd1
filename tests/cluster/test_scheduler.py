"""The scheduler and its pages, against a worker that remembers what each slot holds."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from draftwood import EngineConfig
from draftwood.cluster.answer import Answer
from draftwood.cluster.budget import BudgetPolicy
from draftwood.cluster.pages import PagePool
from draftwood.cluster.scheduler import Scheduler
from draftwood.cluster.states import BLANK, StatePool
from draftwood.kernels.layout import slot_of
from draftwood.messages import Run, Sampling, StepOutcome
from draftwood.requests import SamplingParams
from draftwood.text.reasoning import Thinking
from draftwood.text.tokenizer import Tokenizer
from draftwood.workers.mirror import Mirror
from tests.support.drafters import Scripted

END = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 200


def make_scheduler(pages, share=True, max_running=6, prefill_size=24, states=0):
    blueprint = SimpleNamespace(config=EngineConfig(speculative_fixed_budget=True), drafter=Scripted(tree_size=7))
    pool = StatePool(states, share) if states else None
    return Scheduler(PagePool(pages, share), BudgetPolicy(blueprint), max_running, prefill_size, pool)


def add(scheduler, prompt, max_tokens, ends=(END,)):
    return scheduler.add(
        Answer(0, prompt, max_tokens, Sampling(end_tokens=ends), SamplingParams(), Tokenizer(), Thinking())
    )


class Worker:
    """A slot or a state holds the whole text behind it, so a stale or shared one cannot go unnoticed."""

    def __init__(self, rng):
        self.rng, self.mirror, self.slots, self.states = rng, Mirror(), {}, {BLANK: []}

    def run(self, plan):
        runs = []
        self.states |= {new.states[1]: self.states[new.states[0]] for new in plan.admissions if new.states}
        for row, request in zip(plan.rows, self.mirror.apply(plan), strict=True):
            tokens = request.tokens[: row.end]
            for position in range(row.start):
                assert self.slots[slot_of(request.pages, position)] == tokens[: position + 1]
            if row.end == len(request.tokens):
                for _ in range(self.rng.randint(0, row.depth) + 1):
                    tokens.append(next_token(tokens))
            settled = tuple(tokens[row.end :])
            for position in range(row.start, len(tokens) - bool(settled)):
                self.slots[slot_of(request.pages, position)] = tokens[: position + 1]
            if request.state:
                assert self.states[request.state] == tokens[: row.start]
                text = self.states[request.state] = tokens[: len(tokens) - bool(settled)]
                self.states |= {state: text[:at] for at, state in row.snapshots if at <= len(text)}
            runs.append(Run(settled, (0,) * len(settled), row.depth))
        return StepOutcome(plan.epoch, plan.step, tuple(runs), 0.0)


def drain(scheduler, worker):
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        scheduler.commit(plan, worker.run(plan))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("states", [0, 6, 30])
def test_random_arrivals_and_aborts_leak_no_page_and_change_no_answer(seed, states):
    rng = random.Random(seed)
    scheduler, worker = make_scheduler(rng.choice([9, 11, 40]), share=seed % 5 > 0, states=states), Worker(rng)
    preambles = [[rng.randrange(1, 60) for _ in range(50)] for _ in range(3)]
    entries, aborted = [], set()

    def maybe_abort():
        if rng.random() < 0.02 and (live := [*scheduler.running.values(), *scheduler.waiting.values()]):
            aborted.add(entry := rng.choice(live))
            scheduler.abort(entry)

    while len(entries) < 60 or scheduler.running or scheduler.waiting:
        if len(entries) < 60 and rng.random() < 0.4:
            prompt = rng.choice(preambles)[: rng.randint(1, 50)] + [7] * rng.choice([0, 0, 20])
            entries += [add(scheduler, prompt, rng.randint(1, 70)) for _ in range(rng.choice([1, 1, 3]))]
        maybe_abort()
        scheduler.policy.enabled = rng.random() < 0.7
        if scheduler.running or scheduler.waiting:
            plan = scheduler.plan()
            assert 0 < len(plan.rows) <= 6
            assert sum(row.end - row.start for row in plan.rows if not scheduler.running[row.request_id].decodes) <= 24
            outcome = worker.run(plan)
            maybe_abort()
            scheduler.commit(plan, outcome)
        held = Counter(page for entry in scheduler.running.values() for page in entry.pages)
        assert held == scheduler.pool._holders

    assert sorted(scheduler.pool.allocate(scheduler.pool.total)) == list(range(scheduler.pool.total))
    assert not states or sorted(scheduler.states._unused) == list(range(1, states))
    assert aborted and any(entry.cached_tokens for entry in entries) == (seed % 5 > 0)
    assert scheduler.preemptions > 0 or scheduler.pool.total == 40
    for answer in (entry.answer for entry in entries if entry not in aborted):
        made = answer.tokens[answer.num_prompt_tokens :]
        assert made == [next_token(answer.tokens[:n]) for n in range(answer.num_prompt_tokens, len(answer.tokens))]
        assert END not in made[:-1]
        assert (answer.finish_reason, answer.room * (made[-1] != END)) == ("stop" if made[-1] == END else "length", 0)


@pytest.mark.parametrize("keeps_answers", [True, False], ids=["whole history", "thinking dropped"])
def test_each_turn_of_a_recurrent_model_reuses_the_turn_before(keeps_answers):
    rng, history, opening = random.Random(0), [], [201, 202, 203, 204]
    scheduler, worker = make_scheduler(200, states=8), Worker(rng)
    for _ in range(20):
        known = len(history) - 1 - 16 if keeps_answers else len(history) - 5 - 24
        history += [rng.randrange(200) for _ in range(rng.randint(1, 40))]
        entry = add(scheduler, history + opening, rng.randint(1, 60), ends=())
        drain(scheduler, worker)
        assert entry.cached_tokens > known
        history = entry.answer.tokens if keeps_answers else [*history, *entry.answer.tokens[-5:]]


def test_a_recurrent_model_reuses_a_system_prompt_once_it_has_seen_it_twice():
    scheduler, worker, hits = make_scheduler(60, states=20), Worker(random.Random(0)), []
    for question in range(3):
        entry = add(scheduler, [9] * 70 + [question] * 50, 1)
        drain(scheduler, worker)
        hits.append(entry.cached_tokens)
    assert hits == [0, 0, 64]


def test_a_request_may_fill_the_whole_cache():
    scheduler = make_scheduler(4)
    entries = [add(scheduler, [n] * 10, 54, ends=()) for n in range(3)]
    drain(scheduler, Worker(random.Random(0)))
    assert [len(entry.answer.tokens) for entry in entries] == [64] * 3


def test_eviction_takes_the_least_recently_used_prefix_from_its_end():
    scheduler, worker = make_scheduler(8), Worker(random.Random(0))
    old, new = [1] * 49, [2] * 49
    for prompt in old, new, [3] * 33:
        add(scheduler, prompt, 1)
        drain(scheduler, worker)
    assert [len(scheduler.pool.match(prompt)) for prompt in (old, new)] == [2, 3]
