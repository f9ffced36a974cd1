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


def make_policy(device="cpu", **settings):
    return BudgetPolicy(SimpleNamespace(config=EngineConfig(**settings), drafter=Scripted(tree_size=7), device=device))


def make_scheduler(pages, share=True, max_running=6, prefill_size=24):
    return Scheduler(PagePool(pages, share), make_policy(speculative_fixed_budget=True), max_running, prefill_size)


def add(scheduler, prompt, max_tokens, ends=(END,)):
    return scheduler.add(
        Answer(0, prompt, max_tokens, Sampling(end_tokens=ends), SamplingParams(), Tokenizer(), Thinking())
    )


class Worker:
    """A slot holds the whole text that its entry was computed from, so a stale or shared one cannot go unnoticed."""

    def __init__(self, rng):
        self.rng, self.mirror, self.slots = rng, Mirror(), {}

    def run(self, plan):
        runs = []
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
            runs.append(Run(settled, (0,) * len(settled), row.depth))
        return StepOutcome(plan.epoch, plan.step, tuple(runs), 0.0)


def drain(scheduler, worker):
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        scheduler.commit(plan, worker.run(plan))


@pytest.mark.parametrize("seed", range(30))
def test_random_arrivals_and_aborts_leak_no_page_and_change_no_answer(seed):
    rng = random.Random(seed)
    scheduler, worker = make_scheduler(rng.choice([9, 11, 40]), share=seed % 5 > 0), Worker(rng)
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
    assert aborted and any(entry.cached_tokens for entry in entries) == (seed % 5 > 0)
    assert scheduler.preemptions > 0 or scheduler.pool.total == 40
    for answer in (entry.answer for entry in entries if entry not in aborted):
        made = answer.tokens[answer.num_prompt_tokens :]
        assert made == [next_token(answer.tokens[:n]) for n in range(answer.num_prompt_tokens, len(answer.tokens))]
        assert END not in made[:-1]
        assert (answer.finish_reason, answer.room * (made[-1] != END)) == ("stop" if made[-1] == END else "length", 0)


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


def test_the_budget_shrinks_to_nothing_under_load_and_says_why():
    policy = make_policy()
    assert [policy.decide(rows).nodes for rows in (1, 2, 6)] == [6, 10, 6]
    assert policy.decide(16) == "batch fills the pass"
    policy = make_policy(speculative_disable_batch_threshold=16, speculative_fixed_budget=True)
    assert policy.decide(16).nodes == 16 * 6
    assert policy.decide(17) == "batch above threshold"
