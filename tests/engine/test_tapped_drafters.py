"""Trained EAGLE-3, DFlash and DSpark drafters in a running engine."""

import json
from unittest import mock

import jsonschema
import pytest

from draftwood import ConfigError
from draftwood.models.loading.checkpoint import Checkpoint
from tests.support.engines import accepted, assert_drains, start, start_on_threads, tokens_of, user
from tests.support.models.checkpoints import DEFAULT, random_prompts
from tests.support.models.oracles import DFLASH, save

ALGORITHMS = ["EAGLE3", "DDTREE", "DFLASH", "DSPARK"]
QUESTIONS = [user("one"), user("a second prompt"), user("3" * 40)]
FREE = {"max_tokens": 48, "ignore_eos": True, "seed": 4}
SCHEMA = {"properties": {"name": {"type": "string", "minLength": 30, "maxLength": 40}}, "required": ["name"]}


def drafting(model, distilled, algorithm, start=start, **settings):
    path = distilled["DFLASH" if algorithm == "DDTREE" else algorithm]
    return start(model, speculative_algorithm=algorithm, speculative_draft_model_path=path, **settings)


@pytest.fixture(scope="module")
def plain(tiny_chat):
    with start(tiny_chat, grammar_backend="llguidance") as engine:
        yield engine


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_ranks_give_the_seeded_output_of_plain_decoding(tiny_chat, distilled, plain, algorithm):
    where = start if algorithm == "DDTREE" else start_on_threads  # Processes are slow to start, and alike for all.
    with drafting(tiny_chat, distilled, algorithm, where, tp_size=2, grammar_backend="llguidance") as engine:
        for temperature in 0, 0.8:
            for fields in FREE, {"json_schema": SCHEMA, "seed": 4}:
                results = engine.chat(QUESTIONS, temperature=temperature, **fields)
                assert tokens_of(results) == tokens_of(plain.chat(QUESTIONS, temperature=temperature, **fields))
                assert accepted(results) > sum(result.speculation.forced for result in results)
                for result in results if "json_schema" in fields else ():
                    jsonschema.validate(json.loads(result.text), SCHEMA)
        assert_drains(engine)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_acceptance_survives_chunks_prefix_hits_and_preemption(tiny_chat, distilled, algorithm, temperature):
    fields, prompts = (
        FREE | {"temperature": temperature, "max_tokens": 70, "top_k": 20},
        random_prompts([49, 49, 64, 49]),
    )
    prompts[1][:32] = prompts[0][:32]  # They part just after a page.
    with drafting(tiny_chat, distilled, algorithm, disable_radix_cache=True) as engine:
        cold = [engine.generate(prompt, **fields) for prompt in prompts]
    assert accepted(cold) > 10

    with drafting(tiny_chat, distilled, algorithm, chunked_prefill_size=7) as engine:
        warm = [engine.generate(prompt, **fields) for prompt in prompts * 2]
    assert [result.cached_tokens for result in warm] == [0, 32, 0, 0, 48, 48, 48, 48]
    assert [(r.token_ids, r.speculation) for r in warm] == [(r.token_ids, r.speculation) for r in cold * 2]

    with drafting(tiny_chat, distilled, algorithm, max_total_tokens=320) as engine:
        crowded = engine.generate(prompts, **fields)
        preemptions = engine.stats()["preemptions"]
    assert preemptions and tokens_of(crowded) == tokens_of(cold)
    # A preemption costs the step that computes the text again, which has no tree, and a full cache shortens a few.
    steps = [sum(result.speculation.steps for result in results) for results in (cold, crowded)]
    assert abs(steps[1] - steps[0]) <= 3 * preemptions


@pytest.mark.parametrize("algorithm", ["EAGLE3", "DDTREE"])
def test_drafting_resumes_as_if_it_had_never_paused(tiny_chat, distilled, algorithm):
    """First on a prompt that was cached meanwhile, and then in mid-answer."""
    prompts, fields = random_prompts([70, 45]), FREE | {"temperature": 0}
    with drafting(tiny_chat, distilled, algorithm, chunked_prefill_size=24) as engine:

        def steps(prompt, pause):
            scheduler = engine._head._controller._loop.scheduler
            with mock.patch.object(scheduler.speculation, "_obstacle", lambda load: pause(load.context)):
                deltas = list(engine.stream(prompt, **fields))
            return [delta.token_ids for delta in deltas], deltas[-1].result.cached_tokens

        (whole, _), (other, _) = (steps(prompt, lambda context: None) for prompt in prompts)
        assert len(whole) < 48 and len(other) < 48

    with drafting(tiny_chat, distilled, algorithm, chunked_prefill_size=24) as engine:
        steps(prompts[0], lambda context: "paused")
        assert steps(prompts[0], lambda context: None) == (whole, 64)
        paused = sum(map(len, other[:6]))
        resumed, _ = steps(prompts[1], lambda context: "paused" if context < 45 + paused - 1 else None)
        assert resumed[paused:] == other[6:]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ngram_matches_join_the_models_trees(tiny_chat, distilled, algorithm):
    found = {}
    for disabled in True, False:
        with drafting(tiny_chat, distilled, algorithm, disable_ngram_merge=disabled) as engine:
            texts = [
                engine.stream(q, temperature=0, **FREE | {"logit_bias": {5: bias}})
                for q in QUESTIONS
                for bias in (0, 99)
            ]
            deltas = [delta for text in texts for delta in text]
        sources = {source for delta in deltas for _, source in delta.pieces}
        found[disabled] = sources, max(len(delta.token_ids) for delta in deltas)
    assert found[True][0] == {"target", "model"} and found[False][0] == {"target", "model", "ngram"}
    assert found[False][1] > (8 if algorithm == "EAGLE3" else 5) >= found[True][1]


def test_a_drafter_without_its_tensors_stops_the_start(tiny, tmp_path):
    with pytest.raises(ConfigError, match=r"cannot be used.*lacks the tensor fc"):
        start(tiny, speculative_draft_model_path=save(tmp_path, DFLASH, {}))


@pytest.mark.parametrize(
    ("algorithm", "least"), [("auto", 2), ("EAGLE3", 2), ("DSPARK", 1.8), ("DDTREE", 1.8), ("DFLASH", 1.4)]
)
@pytest.mark.download
def test_the_default_model_has_bundled_drafters(algorithm, least):
    settings = {"speculative_algorithm": algorithm, "speculative_num_draft_tokens": 16, "dtype": "auto"}
    with start(DEFAULT, **settings) as engine:
        result = engine.chat(user("Explain how to make a cup of tea."), max_tokens=48, temperature=0)
    assert result.speculation.accept_length > least


@pytest.mark.download
def test_a_copy_under_any_name_has_them_too_and_an_install_without_them_says_so(tmp_path):
    for file in "config.json", "model.safetensors":
        (tmp_path / file).symlink_to(Checkpoint.locate(DEFAULT).path(file))
    with start(str(tmp_path), speculative_algorithm="DFLASH", dtype="auto") as engine:
        assert engine.generate([504, 2365], max_tokens=24, temperature=0).speculation.accepted > 0
    with mock.patch("draftwood.drafters.bundled._ROOT", tmp_path), pytest.raises(ConfigError, match="install lacks"):
        start(str(tmp_path), speculative_algorithm="auto")
