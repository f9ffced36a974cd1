"""Whole engines whose answers are made of tokens that are not among the head's common ones."""

import pytest

from tests.support.compression import with_small_head
from tests.support.engines import accepted, start, tokens_of
from tests.support.models.checkpoints import random_prompts

RARE = dict.fromkeys(range(200, 208), 60)


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1.5}, {"top_k": 3}, {"frequency_penalty": 2}], ids=str
)
def test_a_model_drafting_for_itself_is_always_right_in_rare_tokens(tiny, fields):
    settings = {"speculative_draft_model_path": tiny, "speculative_num_steps": 4, "speculative_eagle_topk": 1}
    prompts = [[*range(3, 3 + size)] for size in (3, 30, 17)]
    with start(tiny, edit=with_small_head(quantizes=False), **settings) as engine:
        results = engine.generate(prompts, max_tokens=41, seed=1, logit_bias=RARE, **fields)
    assert [result.speculation.accept_length for result in results] == [5] * 3


@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize("algorithm", ["MTP", "EAGLE3", "DDTREE", "STANDALONE"])
def test_answers_stay_the_same_and_drafts_are_accepted(algorithm, quantizes, releases, tiny_chat, random_drafters):
    model, settings = releases["qwen3_5_moe"], {"speculative_algorithm": algorithm}
    if algorithm != "MTP":
        model, settings["speculative_draft_model_path"] = tiny_chat, random_drafters.get(algorithm, tiny_chat)
    letters = {"logit_bias": {66: 30, 67: 30}}
    cases = [letters, letters | {"top_p": 0.9, "repetition_penalty": 1.05}, letters | {"regex": "[B-Dc-e]{12}"}]

    def answers(**more):
        with start(model, **more) as engine:
            return [engine.generate(random_prompts([4, 30]), max_tokens=16, seed=2, **fields) for fields in cases]

    for results, expected in zip(
        answers(edit=with_small_head(quantizes=quantizes), **settings), answers(), strict=True
    ):
        assert tokens_of(results) == tokens_of(expected) and accepted(results) > 0
