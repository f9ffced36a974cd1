"""Who goes first: short prompts beside long ones, and priorities."""

import random

import pytest

from tests.support.scheduling import SLOTS, Pipeline, Worker, add, make_scheduler, next_token


def running(pages, **settings):
    scheduler = make_scheduler(pages, **settings)
    return scheduler, Pipeline(scheduler, Worker(random.Random(0)).run)


def steps_until(pipeline, condition):
    for steps in range(500):
        if condition():
            return steps
        pipeline.plan()
        pipeline.commit()
    pytest.fail("it never came true")


@pytest.mark.parametrize("long_prompts", [1, 20])
@pytest.mark.parametrize("cached", [0, 640])
def test_a_short_prompt_is_answered_within_two_steps_beside_long_ones(long_prompts, cached):
    scheduler, pipeline = running(400)
    add(scheduler, [99] * (cached + 1), 1)
    pipeline.drain()
    longs = [add(scheduler, [number] * 600, 1) for number in range(long_prompts)]
    steps_until(pipeline, lambda: longs[0].computed > 50)
    short = add(scheduler, [99] * cached + [7, 8], 1)
    assert steps_until(pipeline, lambda: short.sequence.has_ended) <= 2
    assert short.cached_tokens == cached and not any(entry.sequence.has_ended for entry in longs)


def test_a_long_prompt_keeps_half_of_each_step_among_endless_short_ones():
    scheduler, pipeline = running(400)
    long, shorts = add(scheduler, [1] * 600, 1), []

    def has_ended():
        shorts.extend(add(scheduler, [len(shorts) + 2] * 6, 1) for _ in range(3))
        return long.sequence.has_ended

    assert steps_until(pipeline, has_ended) <= 600 // 12
    assert sum(entry.sequence.has_ended for entry in shorts) > 80


def test_long_prompts_of_one_length_do_not_slow_each_other():
    scheduler, pipeline = running(400)
    first, _ = (add(scheduler, [number] * 600, 1) for number in range(2))
    assert steps_until(pipeline, lambda: first.sequence.has_ended) == 600 // 24


def test_a_shorter_prompt_waits_for_the_prefix_that_it_shares_with_a_long_one():
    scheduler, pipeline = running(400)
    _, shorter = add(scheduler, [1] * 600, 1), add(scheduler, [1] * 160 + [2], 1)
    pipeline.drain()
    assert shorter.cached_tokens == 160


def test_the_queue_is_served_by_priority_and_then_by_arrival():
    scheduler, pipeline = running(400, prefill_size=8)
    entries = [add(scheduler, [number] * 8, 1, priority=priority) for number, priority in enumerate([1, 0, -3, 0, 1])]
    order = []
    while pipeline.is_busy:
        pipeline.plan()
        order += [entries.index(entry) for entry, _ in pipeline.commit()]
    assert order == [2, 1, 3, 0, 4]


@pytest.mark.parametrize(("pages", "others", "states"), [(400, SLOTS, 0), (24, 3, 0), (400, 3, 4)])
def test_a_better_priority_preempts_the_worst_for_a_slot_for_pages_or_for_a_state(pages, others, states):
    scheduler, pipeline = running(pages, states=states)
    usual = [add(scheduler, [number] * 70, 200, ends=(), priority=5 * (number == 1)) for number in range(others)]
    scheduler.speculation.enabled = False
    steps_until(pipeline, lambda: all(entry.sequence.generated for entry in usual))
    equal = add(scheduler, [50] * 100, 2, priority=5)
    urgent = add(scheduler, [51] * 100, 2, priority=-1)
    assert steps_until(pipeline, lambda: urgent.id in scheduler.running) <= 2
    assert [entry.preemptions for entry in usual] == [number == 1 for number in range(others)]
    assert equal in scheduler.waiting
    pipeline.drain()
    tokens = usual[1].sequence.tokens
    assert tokens[70:] == [next_token(tokens[:length]) for length in range(70, 270)]


def test_nobody_is_preempted_for_a_request_that_would_not_fit_even_so():
    scheduler, pipeline = running(20)
    scheduler.speculation.enabled = False
    big, small = add(scheduler, [1] * 200, 20, ends=(), priority=-1), add(scheduler, [2] * 5, 20, ends=(), priority=1)
    steps_until(pipeline, lambda: small.sequence.generated)
    add(scheduler, [3] * 200, 1)
    steps_until(pipeline, lambda: big.sequence.has_ended or small.sequence.has_ended)
    assert scheduler.preemptions == 0


def test_a_short_prompt_preempts_a_worse_priority_while_a_long_one_of_its_own_is_read():
    scheduler, pipeline = running(400)
    worse = [add(scheduler, [number], 900, ends=(), priority=5) for number in range(SLOTS - 1)]
    steps_until(pipeline, lambda: all(entry.sequence.generated for entry in worse))
    long = add(scheduler, [50] * 1200, 1)
    steps_until(pipeline, lambda: long.computed > 50)
    short = add(scheduler, [7, 8], 1)
    assert steps_until(pipeline, lambda: short.sequence.has_ended) <= 3


def test_ever_shorter_long_prompts_leave_a_slot_for_a_short_one():
    scheduler, pipeline = running(400)
    for length in range(1200, 500, -100):
        add(scheduler, [length // 100] * length, 1)
        pipeline.plan()
        pipeline.commit()
    short = add(scheduler, [70, 80], 1)
    assert steps_until(pipeline, lambda: short.sequence.has_ended) <= 2
