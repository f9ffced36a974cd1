"""The budget policy on a simulated clock."""

import random

import numpy as np
import pytest

from draftwood.cluster.speculation.budget import BudgetPolicy, Load
from draftwood.cluster.speculation.costs import CostCurve, Shape
from draftwood.core.acceptance import best_size, histogram
from draftwood.core.messages.step import Proposal
from tests.support.machines import MACHINES, USELESS, simulate


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.slow
def test_it_nears_the_best_fixed_size_never_loses_to_plain_and_does_not_flap(name):
    for phase in simulate(MACHINES[name], seed=0):
        of_best, of_plain = phase.ratios(MACHINES[name])
        assert of_best >= 0.95 and of_plain >= 0.98, phase
        assert phase.switches <= 3, phase
        assert phase.quality != USELESS or phase.drafting_steps < phase.steps / 8, phase


def test_a_machine_that_slows_down_does_not_make_the_size_in_use_look_expensive():
    rng, curve, shape = random.Random(0), CostCurve(), Shape(1, 100)
    for step in range(900):
        tokens, slowness = (rng.choice([1, 6, 7]), 1) if step < 600 else (6, 2)
        hiccup = 20 if step % 100 == 0 else 1
        curve.observe(tokens, shape, {1: 0.02, 6: 0.022, 7: 0.035}[tokens] * slowness * hiccup * rng.gauss(1, 0.1))
    assert curve.seconds([1, 6, 7], shape) == pytest.approx([0.04, 0.044, 0.07], rel=0.12)


def test_long_contexts_make_nodes_relatively_cheap():
    rng, curve = random.Random(0), CostCurve()

    def cost(tokens, shape):
        return 0.01 + 5e-4 * tokens + 2e-7 * shape.rows * shape.context

    for _ in range(2000):
        shape = Shape(rng.choice([4, 16]), rng.choice([100, 20_000]))
        curve.observe(tokens := shape.rows * rng.choice([1, 2, 4]), shape, cost(tokens, shape) * rng.gauss(1, 0.1))
    for shape in Shape(16, 100), Shape(16, 20_000):
        assert curve.seconds([16, 64], shape) == pytest.approx(cost(np.array([16, 64]), shape), rel=0.12)


def settled(model_seconds, token_seconds=0.0):
    """An economy that has seen 20 ms passes of any size, a model that is mostly right, and n-grams that seldom are."""
    policy, load = BudgetPolicy(7, has_model=True, has_lookups=True), Load(context=100)
    for step in range(200):
        policy.observe_pass(load, 1 + step % 8, 1, 0.02, 0.0)
        for uses_model, accept_probs, seconds in (True, [0.5, 0.7, 0.9], model_seconds), (False, [0.3], 1e-4):
            policy.observe_drafts(
                load, uses_model, 1, Proposal(0, 0, 0, seconds, histogram(accept_probs), token_seconds), seconds
            )
    return policy


def test_a_model_that_is_too_dear_leaves_the_drafting_to_ngrams():
    assert [settled(seconds).decide(Load(context=100)).budget.uses_model for seconds in (0.005, 0.05)] == [True, False]


def test_drafting_comes_back_while_requests_come_and_go_in_every_step():
    rng, policy, drafted = random.Random(0), BudgetPolicy(3, has_model=True, has_lookups=False), []
    for step in range(1200):
        load = Load(rng.randint(60, 63), 64, rng.randint(10, 100), 100, 0, 2000)
        decision = policy.decide(load)
        rows = (decision.rows or load.decoding) if decision else 0
        policy.observe_pass(load, load.decoding + load.prompt_tokens + 3 * rows, 64, 0.02, 0.005 * bool(decision))
        if decision:
            accept_probs = sorted(([0.001] * 3 if step < 600 else [0.5, 0.7, 0.9]) * rows)
            policy.observe_drafts(load, True, rows, Proposal(0, step, 0, 0.005, histogram(accept_probs)), 0.005)
        policy.prepare(load)
        drafted.append(rows > 4)
    assert not any(drafted[300:600]) and all(drafted[900:])


def test_plain_decoding_is_found_though_every_step_has_drafted():
    policy, load, drafted = BudgetPolicy(1, has_model=True, has_lookups=False), Load(context=100), []
    for step in range(600):
        drafted.append(decision := policy.decide(load))
        policy.observe_pass(load, 1 + bool(decision), 1, 0.02 if decision else 0.012, 0.002 * bool(decision))
        if decision:
            policy.observe_drafts(load, True, 1, Proposal(0, step, 0, 0.002, histogram([0.35])), 0.002)
        policy.prepare(load)
    assert all(drafted[:10]) and sum(map(bool, drafted[300:])) < 30


def test_one_slow_reading_of_a_prompt_does_not_keep_the_model_off_for_good():
    policy, load, modes = settled(0.005, 1.0), Load(0, 1, 100, 0, draft_backlog=100, remaining=100), []
    for context in range(1, 60):
        modes.append(policy.decide(load._replace(prompt_tokens=context)).budget.uses_model)
        policy.observe_pass(Load(), 1, 1, 0.02, 60)
    assert not modes[0] and modes[-1]


def test_a_long_prompt_is_not_read_for_a_short_answer():
    loads = [Load(0, 1, 256, 0, draft_backlog=8000, remaining=remaining) for remaining in (4000, 20)]
    assert [settled(0.005, 0.002).decide(load).budget.uses_model for load in loads] == [True, False]


@pytest.mark.parametrize("seed", range(20))
def test_the_size_that_is_bought_is_the_most_profitable(seed):
    rng = random.Random(seed)
    accept_probs = sorted(rng.random() for _ in range(rng.randrange(12)))
    costs = {size: size * rng.random() for size in rng.sample(range(1, 16), 4)}
    profits = {0: 0} | {size: sum(accept_probs[-size:]) - cost for size, cost in costs.items()}
    assert best_size(np.array(accept_probs), sorted(costs.items())) == max(profits, key=profits.get)


def share_drafted_by_answer(accept_probs_by_answer):
    """One request at a time, where drafting costs half a pass."""
    policy, load, shares = BudgetPolicy(3, has_model=True, has_lookups=False), Load(context=100, remaining=100), []
    for accept_probs in accept_probs_by_answer:
        drafted = 0
        for _ in range(150):
            decision = policy.decide(load)
            policy.observe_pass(load, 4 if decision else 1, 1, 0.01, 0.005 * bool(decision))
            if decision:
                policy.observe_drafts(load, True, 1, Proposal(0, 0, 0, 0.005, histogram(accept_probs)), 0.005)
            policy.prepare(load)
            drafted += bool(decision)
        policy.observe_answer(20, 150)
        shares.append(drafted / 150)
    return shares


def test_a_hard_answer_does_not_end_drafting_for_the_next_but_a_useless_drafter_is_given_up():
    hard, easy = [0.01, 0.02, 0.03], [0.2, 0.4, 0.7]
    shares = share_drafted_by_answer([easy, hard, hard, easy])
    assert shares[2] < 0.5 and shares[3] > 0.9
    assert max(share_drafted_by_answer([hard] * 12)[7:]) < 0.05


def test_a_prediction_is_tried_at_once_where_drafting_was_off():
    policy, load = BudgetPolicy(11, has_model=False, has_lookups=True), Load(context=100)
    for step in range(400):
        policy.decide(load)
        policy.observe_pass(load, 1 + step % 12, 1, 0.02 + 0.001 * (step % 12), 0.0)
        policy.observe_drafts(load, False, 1, Proposal(0, 0, 0, 0.002, histogram([])), 0.002)
        policy.prepare(load)
    assert policy.expected_nodes(load) == 0
    policy.expect_prediction(1)
    assert policy.decide(load._replace(spare_nodes=36)).budget.nodes == 47
