"""One seed gives one text, whatever else happens."""

import pytest

from tests.support.drafters import Scripted
from tests.support.engines import accepted, assert_drains, random_budgets, start, tokens_of
from tests.support.models.checkpoints import random_prompts

PROMPTS = [*random_prompts([1, 16, 31, 70]), [5, 6, 7, 8] * 9]
# A few favoured tokens make the text repeat itself, as n-grams need.
FAVOURED = dict.fromkeys([5, 6, 7, 8], 5.0)


@pytest.fixture(scope="module", params=[0, 0.8], ids=["greedy", "sampled"])
def fields(request):
    return {"temperature": request.param, "seed": 11, "max_tokens": 60, "logit_bias": FAVOURED}


@pytest.fixture(scope="module")
def expected(tiny, fields):
    with start(tiny, disable_radix_cache=True) as engine:
        results = [engine.generate(prompt, **fields) for prompt in PROMPTS]
    assert all(result.speculation.accept_length == 1 for result in results)
    return tokens_of(results)


@pytest.fixture(params=["ngram", "standalone", "right", "random"])
def drafting(request, tiny_draft, expected):
    """The settings for each drafter that is sometimes right."""
    if request.param == "ngram":
        return {"speculative_algorithm": "NGRAM"}
    if request.param == "standalone":
        return {"speculative_draft_model_path": tiny_draft, "speculative_num_draft_tokens": 12}
    return {"drafter": scripted(request.param, expected)}


def scripted(manner, expected):
    return Scripted(manner=manner, texts=[prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.slow
def test_alone_in_a_batch_and_on_a_prefix_hit(tiny, fields, expected, drafting, backend):
    with start(tiny, kernel_backend=backend, chunked_prefill_size=19, **drafting) as engine:
        together = engine.generate(PROMPTS, **fields)
        alone = [engine.generate(prompt, **fields) for prompt in PROMPTS]
    assert tokens_of(together) == tokens_of(alone) == expected
    assert [result.cached_tokens for result in together] == [0] * 5
    assert [result.cached_tokens for result in alone] == [0, 0, 16, 64, 32]
    assert accepted(together) > 0 and accepted(alone) > 0


def test_whatever_the_policy_grants(tiny, fields, expected, drafting):
    with random_budgets(), start(tiny, speculative_fixed_budget=False, **drafting) as engine:
        results = engine.generate(PROMPTS, **fields)
    assert tokens_of(results) == expected
    assert accepted(results) > 0


def test_with_a_drafter_that_is_always_wrong(tiny, fields, expected):
    with start(tiny, drafter=scripted("wrong", expected)) as engine:
        results = engine.generate(PROMPTS, **fields)
    assert tokens_of(results) == expected
    assert accepted(results) == 0
    assert all(result.speculation.drafted > 200 for result in results)


@pytest.mark.parametrize("disable_radix_cache", [False, True])
def test_after_preemption(tiny, fields, expected, drafting, disable_radix_cache):
    with start(tiny, max_total_tokens=176, disable_radix_cache=disable_radix_cache, **drafting) as engine:
        results = engine.generate(PROMPTS, **fields)
        assert engine.stats()["preemptions"] > 0
        assert_drains(engine)
    assert tokens_of(results) == expected
    assert accepted(results) > 0


def test_across_switching_drafts_off_and_on(tiny, fields, expected, drafting):
    """A long request drafts, is joined by a second that takes the batch over the threshold, and drafts again."""
    with start(tiny, speculative_disable_batch_threshold=1, max_running_requests=2, **drafting) as engine:
        scheduler = engine._head._controller._loop.scheduler
        commit, drafted = scheduler.commit, []

        def watch(outcome):
            drafted.append(scheduler.in_flight[0].plan.wants_trees)
            return commit(outcome)

        scheduler.commit = watch
        # The second prompt takes several steps to prefill, and has room for only 16 tokens.
        scheduler._prefill_size = 64
        result, _ = engine.generate([PROMPTS[4], [9] * 240], **fields)
    assert result.token_ids == expected[4]
    assert result.speculation.accepted > 0
    phases = [on for on, before in zip(drafted, [None, *drafted], strict=False) if on != before]
    assert phases[:4] == [False, True, False, True]


def test_switching_by_hand_acts_on_the_next_step(tiny, fields, expected, drafting):
    with start(tiny, **drafting) as engine:
        for change, reason in [
            ({"enabled": False}, "switched off"),
            ({"enabled": True}, "on"),
            ({"disable_batch_threshold": 0}, "batch above threshold"),
            ({"disable_batch_threshold": None}, "on"),
        ]:
            engine.set_speculation(**change)
            stats, result = engine.stats(), engine.generate(PROMPTS[4], **fields)
            assert (stats["drafting"], result.token_ids) == (reason, expected[4])
            assert (stats["node_budget"] > 0) == (result.speculation.accepted > 0) == (reason == "on")
