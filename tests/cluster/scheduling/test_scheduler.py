"""The scheduler and its pages with two plans in flight, against a worker that remembers what each slot holds."""

import random
from collections import Counter
from itertools import product

import pytest

from draftwood.cluster.executor.drafter_plans import DrafterPlanBuilder
from draftwood.core.request_table import RequestTable
from tests.support.engines import random_budgets
from tests.support.scheduling import END, LONGEST, SLOTS, Pipeline, Worker, add, make_scheduler, matched, next_token


def drain(scheduler, worker):
    Pipeline(scheduler, worker.run).drain()


@pytest.mark.parametrize(
    ("seed", "states", "priorities"),
    [*product(range(30), [0, 6, 30], [1]), *product(range(30, 45), [0, 10], [3]), *product(range(45, 60), [0], [1])],
)
def test_random_arrivals_stops_and_aborts_share_no_page_and_change_no_answer(seed, states, priorities):
    rng, ends = random.Random(seed), (END, 1)
    pages = rng.choice([9, 10, 40] if seed < 45 else [(4, 4, 1), (5, 5), (17, 0, 17, 6)])  # Or each rank's.
    scheduler, worker = make_scheduler(pages, share=seed % 5 > 0, states=states), Worker(rng)
    preambles = [[rng.randrange(4, 60) for _ in range(50)] for _ in range(3)]
    entries, aborted, seen = [], set(), Counter()

    def run(plan):
        assert 0 < len(plan.rows) <= SLOTS and sum(row.chunk[1] - row.chunk[0] for row in plan.rows if row.chunk) <= 24
        outcome = worker.run(plan)
        seen.update(ahead=plan.is_ahead, steps=1, inside=any({*run.tokens[:-1]} & {*ends} for run in outcome.runs))
        return outcome

    def maybe_abort():
        if rng.random() < 0.02 and (live := [*scheduler.running.values(), *scheduler.waiting]):
            aborted.add(entry := rng.choice(live))
            scheduler.abort(entry)

    pipeline = Pipeline(scheduler, run)
    while len(entries) < 90 or pipeline.is_busy:
        if len(entries) < 90 and rng.random() < 0.4:
            prompt = rng.choice(preambles)[: rng.randint(1, 50)] + [7] * rng.choice([0, 0, 20])
            if ended := [
                e.sequence.tokens for e in entries if e.sequence.finish_reason and len(e.sequence.tokens) < 50
            ]:
                prompt = rng.choice([prompt, list(rng.choice(ended))])
                while len(prompt) < 70 and prompt[-1] not in (7, *preambles[0]):  # As the workers went on with it.
                    prompt.append(next_token(prompt))
            fields = {"priority": rng.randrange(priorities) if priorities > 1 else 0}
            entries += [
                add(scheduler, prompt, rng.randint(1, 70), ends, **fields) for _ in range(rng.choice([1, 1, 3]))
            ]
        maybe_abort()
        scheduler.speculation.enabled = rng.random() < 0.7
        pipeline.plan()
        maybe_abort()
        pipeline.commit()

    shares = [pages] if isinstance(pages, int) else pages
    everything = [page * len(shares) + rank for rank, share in enumerate(shares) for page in range(share)]
    assert sorted(scheduler.pool.allocate(scheduler.pool.total)) == sorted(everything)
    assert not states or sorted(scheduler.states._unused) == list(range(1, states))
    assert aborted and any(entry.cached_tokens for entry in entries) == (seed % 5 > 0)
    assert scheduler.preemptions > 0 or scheduler.pool.total == 40
    assert seen["inside"] and seen["ahead"] > 0.8 * seen["steps"]
    for sequence in (entry.sequence for entry in entries if entry not in aborted):
        made = sequence.tokens[sequence.num_prompt_tokens :]
        assert made == [
            next_token(sequence.tokens[:n]) for n in range(sequence.num_prompt_tokens, len(sequence.tokens))
        ]
        assert not {*ends} & {*made[:-1]}
        assert sequence.finish_reason == ("stop" if made[-1] in ends else "length")
        assert made[-1] in ends or not sequence.room


@pytest.mark.parametrize("seed", range(24))
def test_random_faults_lose_no_token_and_fail_only_the_request_that_causes_them(seed):
    rng, poison = random.Random(seed), 250
    scheduler = make_scheduler(rng.choice([9, 12, 40]), states=[0, 8][seed % 2])
    scheduler.speculation.is_fixed = False
    ranks, drafter, drafter_plans = Worker(rng), RequestTable(SLOTS, LONGEST), DrafterPlanBuilder()
    streams, aborted, blamed, epoch, calm, unheard = {}, set(), set(), 0, 0, set()

    def run(plan):
        """`None` if the ranks crash."""
        assert plan.rows and plan.epoch == epoch
        outcome = ranks.run(plan)
        unheard.update(plan.blank_pages)
        if plan.needs_drafter:
            drafter.apply(folded := drafter_plans.build(plan))
            assert (
                unheard <= set(folded.blank_pages) and drafter.admissions.items() <= ranks.requests.admissions.items()
            )
            unheard.clear()
            for slot in (row.slot for row in plan.rows):
                assert drafter.admissions[slot] == ranks.requests.admissions[slot]
                assert drafter.pages[slot, : len(ranks.pages[slot])].tolist() == ranks.pages[slot]
        else:
            drafter_plans.skip(plan)
        is_poisoned = any(
            row.chunk and poison in ranks.requests.tokens[row.slot, slice(*row.chunk)] for row in plan.rows
        )
        return None if is_poisoned else outcome

    pipeline = Pipeline(scheduler, run)
    with random_budgets():
        while len(streams) < 50 or pipeline.is_busy:
            if len(streams) < 50 and rng.random() < 0.3:
                prompt = [3] * rng.choice([1, 35]) + [
                    poison if len(streams) % 16 == 7 else rng.randrange(9)
                ] * rng.randint(1, 30)
                streams[add(scheduler, prompt, rng.randint(1, 60))] = []
            pipeline.plan()
            if rng.random() < 0.01 and (live := [*scheduler.running.values(), *scheduler.waiting]):
                aborted.add(entry := rng.choice(live))
                scheduler.abort(entry)

            # A GPU's rank may crash in launching a step before it has reported the one before.
            crashes, calm = None in [*pipeline.outcomes][: 1 + seed % 3 // 2], calm + 1
            if is_lost := crashes or (calm > 150 and rng.random() < 0.05):
                ranks, calm, epoch = Worker(rng), 0, epoch + 1
                pipeline.outcomes.clear()
                if culprit := scheduler.restart():
                    blamed.add(culprit)
                    scheduler.abort(culprit)
                assert scheduler.pool.free == scheduler.pool.total and not scheduler.pool._children
            else:
                for entry, delta in pipeline.commit():
                    streams[entry] += delta.token_ids
            if is_lost or rng.random() < 0.03:
                drafter, drafter_plans = RequestTable(SLOTS, LONGEST), DrafterPlanBuilder()
                drafter_plans.skip(scheduler.recap())
                unheard.clear()
            assert not {*scheduler.running.values()} & {*scheduler.waiting}

    assert blamed and blamed == {entry for entry in streams.keys() - aborted if poison in entry.sequence.tokens}
    assert scheduler.pool.free == scheduler.pool.total
    for entry in streams.keys() - aborted - blamed:
        tokens, first = entry.sequence.tokens, entry.sequence.num_prompt_tokens
        assert streams[entry] == [next_token(tokens[:n]) for n in range(first, len(tokens))]
        assert entry.sequence.finish_reason


def test_a_prefix_that_is_being_computed_is_not_computed_again():
    scheduler = make_scheduler(40)
    entries = [add(scheduler, [9] * 100 + [question] * 5, 4) for question in range(3)]
    drain(scheduler, Worker(random.Random(0)))
    assert [entry.cached_tokens for entry in entries] == [0, 96, 96]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    pipeline = Pipeline(scheduler := make_scheduler(12), Worker(random.Random(0)).run)
    for step in range(200):
        add(scheduler, [step] * 3, 10, ends=())
        if step == 5:
            long = add(scheduler, [1] * 170, 10, ends=())
        pipeline.plan()
        pipeline.commit()
    assert long.sequence.finish_reason == "length"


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
        history = entry.sequence.tokens if keeps_answers else [*history, *entry.sequence.tokens[-5:]]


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
    assert [len(entry.sequence.tokens) for entry in entries] == [64] * 3


def test_eviction_takes_the_least_recently_used_prefix_from_its_end():
    scheduler, worker = make_scheduler(8), Worker(random.Random(0))
    old, new = [1] * 49, [2] * 49
    for prompt in old, new, [3] * 33:
        add(scheduler, prompt, 1)
        drain(scheduler, worker)
    assert [len(matched(scheduler.pool, prompt)) for prompt in (old, new)] == [2, 3]


def test_the_drafter_does_not_read_a_prompt_whose_answer_has_no_room_for_a_draft():
    scheduler = make_scheduler(20)
    scheduler.speculation.is_fixed = False
    for max_tokens in 1, 2, 3:
        add(scheduler, [max_tokens] * 5, max_tokens)
    assert [row.drafter_reads for row in scheduler.plan().plan.rows] == [False, False, True]


@pytest.mark.parametrize("seed", range(12))
def test_each_position_is_scored_once_and_before_any_choice_is_answered(seed):
    rng = random.Random(seed)
    scheduler, preamble = make_scheduler(10, states=[0, 8][seed % 2]), [rng.randrange(4, 60) for _ in range(100)]
    pipeline, unscored, interrupted = Pipeline(scheduler, Worker(rng).run), {}, 0
    while len(unscored) < 120 or pipeline.is_busy:
        if len(unscored) < 120 and rng.random() < 0.3:
            prompt, max_tokens = preamble[: rng.randint(1, 100)], rng.choice([0, 1, 50])
            fields = {"prompt_logprobs": 0, "logprob_start_len": rng.choice([0, rng.randint(0, len(prompt))])}
            fields["priority"] = rng.randrange(2) * (seed > 5)
            choices = [add(scheduler, prompt, max_tokens, index=index, **fields) for index in range(rng.randint(1, 3))]
            shared = [*range(fields["logprob_start_len"], len(prompt) - 1)]
            unscored |= dict.fromkeys(choices, shared)
        pipeline.plan()
        if rng.random() < 0.05:
            scheduler.restart()
            pipeline = Pipeline(scheduler, Worker(rng).run)
        elif scheduler.in_flight:
            for share, row in zip(scheduler.in_flight[0].shares, scheduler.in_flight[0].plan.rows, strict=True):
                for position in range(*row.scored[:2]) if row.scored else ():
                    assert position == unscored[share.entry].pop(0) and position in range(*row.chunk)
            assert not any(unscored[entry] for entry, _ in pipeline.commit())
        interrupted += any(entry.unscored and entry.unscored != entry.sequence.scored for entry in scheduler.waiting)
    assert interrupted and all(entry.sequence.finish_reason for entry in unscored)
    assert scheduler.free_pages == scheduler.pool.total
