"""Drafts from the text that a caller expects."""

import random
import re
import string
from unittest import mock

import numpy as np
import pytest

from draftwood import RequestError
from draftwood.cluster.speculation.budget import BudgetPolicy, DraftDecision
from draftwood.core.messages.step import Budget
from draftwood.drafters.lookup.prediction import Prediction
from draftwood.text.tokenizer import PretrainedTokenizer
from tests.support.engines import assert_drains, start, tokens_of
from tests.support.models.checkpoints import write_model

DEPTH = 10
# Printable bytes alone, so that an answer's text spells its tokens again.
FIELDS = {"max_tokens": 150, "temperature": 3, "seed": 1, "logit_bias": dict.fromkeys(range(90), 100)}


def steps_to_write(answer, predicted):
    """With a chain from each place that it offers."""
    prediction, length, steps = Prediction(predicted), 1, 0
    while length < len(answer):
        runs = []
        for place, _ in prediction.places(np.array(answer[:length])):
            pairs = [*zip(predicted[place : place + DEPTH], answer[length:], strict=False), (0, 1)]
            runs.append(next(at for at, (guess, token) in enumerate(pairs) if guess != token))
        length, steps = length + max(runs) + 1, steps + 1
    return steps


def lines_of_code(rng, count):
    """Every line begins and ends alike, and some are there many times."""
    common = [[1, 2, *rng.choices(range(3, 40), k=5), 0] for _ in range(3)]
    return [
        rng.choice(common) if rng.random() < 0.3 else [1, 2, *rng.choices(range(3, 400), k=7), 0] for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("edit", ["insert", "delete", "replace", "move", "lead"])
def test_it_finds_its_place_soon_after_an_edit(edit, seed):
    rng = random.Random(seed)
    old, new, at = lines_of_code(rng, 300), [rng.choices(range(400, 500), k=9)], rng.randrange(20, 100)
    edited = {
        "insert": old[:at] + new + old[at:],
        "delete": old[:at] + old[at + 150 :],
        "replace": old[:at] + new + old[at + 3 :],
        "move": old[at:] + old[:at],
        "lead": new + old,
    }[edit]
    predicted, answer = ([token for line in lines for token in line] for lines in (old, edited))
    assert steps_to_write(answer, predicted) <= len(answer) / (DEPTH + 1) + 9 * (new[0] in edited) + 10


@pytest.mark.parametrize("predicted", [[5], [5, 6], [7] * 50])
def test_an_answer_may_outlast_it(predicted):
    assert steps_to_write([*predicted, *predicted, 1, 2, 3], predicted) <= len(predicted) + 5


@pytest.fixture(scope="module")
def plain(tiny_chat):
    with start(tiny_chat) as engine:
        return engine.generate("Go", **FIELDS)


@pytest.mark.parametrize("drafter", ["NGRAM", "DDTREE"])
def test_right_or_wrong_it_changes_no_token(tiny_chat, random_drafters, plain, drafter):
    text = plain.text
    edited, wrong = (
        text[:40] + "an edit" + text[50:100] + text[103:],
        "".join(random.Random(0).choices(string.printable, k=99)),
    )
    settings = {"speculative_draft_model_path": random_drafters.get(drafter), "disable_ngram_merge": False}
    with start(tiny_chat, speculative_algorithm=drafter, speculative_answer_scope="none", **settings) as engine:
        results = [
            engine.generate("Go", prediction=each, **FIELDS) for each in (text, edited, wrong, "", "\ud800" * 10**6)
        ]
        origins = {origin for delta in engine.stream("Go", prediction=text, **FIELDS) for _, origin in delta.pieces}
    assert tokens_of(results) == [plain.token_ids] * 5 and "prediction" in origins
    counts = [result.speculation.predicted for result in results]
    assert counts[0] > 130 and counts[1] > 105 and counts[2] < 10 and counts[3] == 0


def test_the_prompts_of_a_call_share_one_tokenizing_of_a_bounded_part(tiny_chat):
    spy = mock.patch.object(PretrainedTokenizer, "encode_fragment", autospec=True, return_value=[1, 2, 3])
    with start(tiny_chat, speculative_algorithm="NGRAM") as engine, spy as encode:
        engine.generate(["a", "b", "c"], prediction="x" * 10**6, max_tokens=2)
    assert [len(call.args[1]) for call in encode.call_args_list] == [8 * 256]


def test_it_composes_with_a_grammar_choices_and_preemption(tiny_chat):
    fields = FIELDS | {"regex": "[a-m]{60}-[n-z]{60}", "n": 2}
    with start(tiny_chat) as engine:
        expected = engine.generate("Go", **fields)
    with start(tiny_chat, speculative_algorithm="NGRAM", max_total_tokens=160) as engine:
        found = engine.generate("Go", prediction=expected.choices[1].text, **fields)
        assert engine.stats()["preemptions"]
        assert_drains(engine)
    assert [each.text for each in found.choices] == [each.text for each in expected.choices]
    assert re.fullmatch(fields["regex"], found.text) and found.choices[1].speculation.predicted > 90


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "kimi"])
def test_a_run_goes_deeper_than_a_tree_if_the_budget_allows(tmp_path, family):
    def spend_all(policy, load):
        return DraftDecision(Budget(load.decoding * 11 + load.spare_nodes, 11, uses_model=False))

    with start(model := write_model(tmp_path, family, tokenizer=True)) as engine:
        expected = engine.generate("Go", **FIELDS)
    settings = {"speculative_algorithm": "NGRAM", "speculative_fixed_budget": False, "max_running_requests": 1}
    with mock.patch.object(BudgetPolicy, "decide", spend_all), start(model, **settings) as engine:
        deltas = [delta.token_ids for delta in engine.stream("Go", prediction=expected.text, **FIELDS)]
    assert sum(deltas, []) == expected.token_ids and max(map(len, deltas)) == 48  # noqa: RUF017


@pytest.mark.parametrize(
    "given", [7, {"type": "audio", "content": "a"}, {"type": "content"}, {"content": [{"text": 1}]}]
)
def test_what_is_no_text_is_refused(tiny_chat, given):
    with start(tiny_chat) as engine, pytest.raises(RequestError, match="prediction must be text"):
        engine.generate("Go", prediction=given)
