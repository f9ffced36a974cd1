"""A prompt's logprobs against transformers', however the prompt is cut, cached, sharded and interrupted."""

import math
from unittest import mock

import pytest
import torch

from draftwood import GenerationError, RequestError
from draftwood.kernels.reference import kernels
from draftwood.models.base import Model
from draftwood.workers.target import runner
from tests.support import engines
from tests.support.engines import accepted, assert_drains, start, start_on_threads, tokens_of
from tests.support.models.checkpoints import FAMILIES, oracle_greedy, oracle_logits, random_prompts
from tests.support.servers import samples_in, total
from tests.support.targets import faulty

PROMPTS = random_prompts([1, 2, 17, 48, 75])


def assert_scored(model, prompt, result, alternatives, first=0):
    found = result.prompt_logprobs
    assert [entry.token_id for entry in found] == prompt[first:]
    assert math.isnan(found[0].logprob) and (found[0].rank, found[0].top) == (0, ())
    if len(found) == 1:
        return
    expected = oracle_logits(model, prompt[: first + 1], prompt[first + 1 :]).log_softmax(dim=1)
    for entry, row in zip(found[1:], expected, strict=True):
        own = row[entry.token_id].item()
        assert entry.logprob == pytest.approx(own, abs=2e-3)
        assert (row > own + 4e-3).sum() < entry.rank <= (row > own - 4e-3).sum()
        values = [other.logprob for other in entry.top]
        assert values == pytest.approx(row.topk(alternatives).values.tolist(), abs=2e-3)
        assert values == pytest.approx([row[other.token_id].item() for other in entry.top], abs=2e-3)
        assert entry.rank > alternatives or entry.top[entry.rank - 1].logprob == entry.logprob


@pytest.fixture(scope="module")
def engine(tiny):
    with start(tiny, chunked_prefill_size=20, context_length=96) as engine:
        yield engine


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_scores_chunked_prompts_on_two_ranks(families, family):
    model = families[family]
    with start_on_threads(model, 2, chunked_prefill_size=20) as engine:
        for max_tokens in 0, 3:  # The second time, the prompts are cached.
            results = engine.generate(PROMPTS, max_tokens=max_tokens, temperature=0, prompt_logprobs=5)
            for prompt, result in zip(PROMPTS, results, strict=True):
                assert_scored(model, prompt, result, 5)
        assert tokens_of(results) == [oracle_greedy(model, prompt, 3) for prompt in PROMPTS]


@pytest.mark.parametrize(("first", "cached"), [(0, 0), (15, 0), (16, 16), (47, 32), (73, 64), (74, 64)])
def test_the_cache_serves_up_to_the_first_position_that_is_needed(tiny, engine, first, cached):
    engine.generate(prompt := PROMPTS[-1], max_tokens=0)
    result = engine.generate(prompt, max_tokens=1, prompt_logprobs=2, logprob_start_len=first)
    assert_scored(tiny, prompt, result, 2, first)
    assert result.cached_tokens == cached


def test_a_recurrent_model_scores_from_a_snapshot(families):
    model, (context, ending) = families["qwen3_5"], random_prompts([40, 30])
    with start(model) as engine:
        engine.generate(context, max_tokens=0)
        for first, cached in (39, 32), (31, 0):
            result = engine.generate(context + ending, max_tokens=0, prompt_logprobs=1, logprob_start_len=first)
            assert_scored(model, context + ending, result, 1, first)
            assert result.cached_tokens == cached


def test_no_answer_is_needed_even_if_the_prompt_fills_the_context(tiny, engine):
    [prompt], ended = random_prompts([96], seed=1), "requests_total"
    engine.generate([1], max_tokens=1)
    before = total(samples_in(engine.metrics()), ended, outcome="length")
    result = engine.generate(prompt, max_tokens=0, prompt_logprobs=0, n=2)
    assert_scored(tiny, prompt, result, 0)
    assert [(choice.token_ids, choice.finish_reason) for choice in result.choices] == [([], "length")] * 2
    assert total(samples_in(engine.metrics()), ended, outcome="length") == before + 2
    assert_drains(engine)
    with pytest.raises(RequestError, match="has 97 tokens"):
        engine.generate([*prompt, 1], max_tokens=0)


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 21}, {"logprob_start_len": 4}, {"logprob_start_len": -1}])
def test_a_bad_field_is_named(engine, fields):
    with pytest.raises(RequestError) as caught:
        engine.generate([1, 2, 3], **{"prompt_logprobs": 0} | fields)
    assert [caught.value.field] == [*fields]


def test_each_choice_of_a_stream_begins_with_them_and_they_are_computed_once(tiny, engine):
    prompt = PROMPTS[-1]
    with mock.patch.object(runner, "score_prompts", wraps=runner.score_prompts) as score:
        assert engine.generate(prompt, max_tokens=2).prompt_logprobs is None
        deltas = list(engine.stream(prompt, max_tokens=3, n=3, prompt_logprobs=1))
    assert sum(len(call.args[-1].places) for call in score.call_args_list) == len(prompt) - 1
    for index in range(3):
        first, *rest = [delta for delta in deltas if delta.index == index]
        assert_scored(tiny, prompt, first, 1)
        assert [delta.prompt_logprobs for delta in rest] == [None] * 2
    assert_scored(tiny, prompt, deltas[-1].result, 1)


def test_only_a_slice_of_the_logits_exists_at_once_and_no_rank_gets_anothers(tiny, monkeypatch):
    heights, gathered, logits, gather = [], [], Model.logits, engines._ThreadGroup.all_gather
    with start_on_threads(tiny, 2, kernel_backend="reference") as engine:
        monkeypatch.setattr(kernels, "MAX_SORTED", 4 * 128)
        monkeypatch.setattr(Model, "logits", lambda model, x: heights.append(len(x)) or logits(model, x))
        monkeypatch.setattr(engines._ThreadGroup, "all_gather", lambda g, x: gathered.append(x.shape) or gather(g, x))
        result = engine.generate(PROMPTS[-1], max_tokens=0, prompt_logprobs=20)
    assert_scored(tiny, PROMPTS[-1], result, 20)
    assert max(heights) == 4 and max(shape[1] for shape in gathered if shape[1:]) < 128


def test_they_survive_preemption_beside_requests_that_draft(releases):
    model, prompts = releases["deepseek_v3"], random_prompts([30, 31, 32, 33], seed=2)
    settings = {"max_total_tokens": 176, "chunked_prefill_size": 12, "speculative_algorithm": "MTP"}
    fields = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "logit_bias": {64: 20, 65: 20}}
    with start(model) as engine:
        answers = tokens_of(engine.generate(prompts, **fields))
    with start(model, **settings) as engine:
        results = engine.generate(prompts, prompt_logprobs=3, **fields)
        assert engine.stats()["preemptions"] and accepted(results) and tokens_of(results) == answers
        prompts.append(*random_prompts([176], seed=3))
        results.append(engine.generate(prompts[-1], max_tokens=0, prompt_logprobs=3))
        assert engine.generate(prompts[-1][:150], **fields).speculation.accepted
    for prompt, result in zip(prompts, results, strict=True):
        assert_scored(model, prompt, result, 3)


def test_a_restart_in_mid_prompt_loses_and_repeats_none(tiny):
    calls, score = [], runner.score_prompts

    def crash_once(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return score(*arguments)

    with mock.patch.object(runner, "score_prompts", crash_once), start(tiny, chunked_prefill_size=20) as engine:
        result = engine.generate(PROMPTS[-1], max_tokens=0, prompt_logprobs=2)
        assert any(process["restarts"] for process in engine.stats()["processes"])
    assert_scored(tiny, PROMPTS[-1], result, 2)


def test_logits_that_are_not_numbers_fail_their_request(tiny):
    with start(tiny, edit=faulty(nan_token=7)) as engine:
        with pytest.raises(GenerationError, match="NaN"):
            engine.generate([1, 7, 3], max_tokens=0, prompt_logprobs=0)
        assert_scored(tiny, [1, 2, 3], engine.generate([1, 2, 3], max_tokens=0, prompt_logprobs=0), 0)
        assert_drains(engine)
