"""Drafts from earlier answers."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from draftwood.core.messages.answers import LEAD, Answer
from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.lookup.answer_index import AnswerIndex
from draftwood.drafters.lookup.answers import _UNSEEN_VOTES, AnswerDrafter
from tests.support.drafting import Request, admit, candidates
from tests.support.engines import accepted, start, tokens_of
from tests.support.models.checkpoints import random_prompts
from tests.support.trees import scores_by_text

FIELDS = {"max_tokens": 60, "temperature": 3, "seed": 1}  # An answer that does not repeat itself.


def drafts(answers, texts, scopes, depth=4, capacity=1 << 12):
    (drafter := AnswerDrafter(depth)).allocate(RequestTable(len(texts), 400), 0)
    drafter._index = AnswerIndex(capacity)
    for scope, lead, tokens in answers:
        drafter.remember(Answer(scope, tuple(lead), tuple(tokens)))
    admit(drafter, requests := [Request(slot, text) for slot, text in enumerate(texts)])
    admitted = zip(drafter.requests.admissions.values(), scopes, strict=True)
    drafter.follow(StepPlan(0, 0, (), tuple(replace(new, answer_scope=scope) for new, scope in admitted)))
    return [
        {text: p for text, p in scores_by_text(each).items() if text} for each in candidates(drafter, requests, depth)
    ]


def by_definition(answers, text, scope, depth=4):
    found = []
    for whole, first in [([*lead, *tokens], len(lead)) for own, lead, tokens in answers if own == scope]:
        for end in range(first, len(whole)):
            matched = 0
            while matched < min(end, len(text), LEAD) and whole[end - 1 - matched] == text[-1 - matched]:
                matched += 1
            found += [(matched, (*whole[end:], *[None] * depth)[:depth])] * (matched >= 2)
    found = [(matched, rest) for matched, rest in found if 2 * matched >= max(found, key=lambda each: each[0])[0]]
    scores = {(): 1.0}
    for step in range(depth):
        own, above = Counter(), Counter()
        for matched, rest in found:
            own[rest[: step + 1]] += (matched + step) ** 2
            above[rest[:step]] += (matched + step) ** 2
        scores |= {
            path: scores[path[:-1]] * votes / (above[path[:-1]] + _UNSEEN_VOTES)
            for path, votes in own.items()
            if None not in path
        }
    return {path: score for path, score in scores.items() if path}


@pytest.mark.parametrize("seed", range(20))
def test_scores_follow_the_counts_within_each_scope(seed):
    rng = random.Random(seed)

    def text(least, most):
        return rng.choices(range(5), k=rng.randint(least, most))

    answers = [(rng.choice([5, 1 << 50]), text(6, LEAD), text(1, 20)) for _ in range(12)]
    texts = [text(1, 9), *([*text(0, 4), *lead[-6:], *tokens[:3]] for _, lead, tokens in answers[:5])]
    scopes = [5, *(scope for scope, *_ in answers[:3]), 7, 0]
    found = drafts(answers, texts, scopes)
    assert found == [pytest.approx(by_definition(answers, *each), rel=1e-5) for each in zip(texts, scopes, strict=True)]
    assert any(found) and not any(found[-2:])


def test_the_commoner_continuation_is_the_likelier():
    (found,) = drafts([(1, [9], [1, 2, 3, last]) for last in (7, 8, 7, 7)], [[0, 1, 2, 3]], [1])
    assert found[7,] == pytest.approx(3 * found[8,])


def test_a_prompt_is_never_drafted():
    assert drafts([(1, [1, 2, 3, 4, 5], [6])], [[1, 2, 3], [3, 4, 5]], [1, 1]) == [{}, {(6,): pytest.approx(9 / 33)}]


def test_the_oldest_answers_make_room():
    answers = [(1, [n], range(n + 1, n + 30)) for n in range(0, 3000, 30)]
    found = drafts(answers, [[n + 5, n + 6, n + 7] for n in range(0, 3000, 30)], [1] * 100, capacity=1 << 10)
    held = [number for number, each in enumerate(found) if each]
    assert held == [*range(held[0], 100)] and 17 <= len(held) <= 19
    assert all(found[number].keys() >= {(30 * number + 8,)} for number in held)


@pytest.mark.parametrize("drafter", ["NGRAM", "DDTREE"])
def test_an_engine_drafts_from_its_answers_until_it_is_flushed(tiny, random_drafters, drafter):
    (prompt,) = random_prompts([30])
    settings = {"speculative_draft_model_path": random_drafters.get(drafter), "disable_ngram_merge": False}
    with start(tiny, speculative_algorithm=drafter, **settings) as engine:

        def ask(**fields):
            results.append(result := engine.generate(prompt, **FIELDS, **fields))
            return result.speculation.accept_length > 6

        results = []
        assert [ask(reuse_answers=False), ask(), ask(), ask(reuse_answers=False)] == [False, False, True, False]
        assert [ask(cache_salt="a"), ask(cache_salt="b"), ask(cache_salt="a")] == [False, False, True]
        engine.flush_cache()
        engine.set_speculation(enabled=False)
        assert not ask()
        engine.set_speculation(enabled=True)
        assert [ask(), ask(cache_salt="a")] == [True, False]
    with start(tiny) as plain:
        assert tokens_of(results) == [plain.generate(prompt, **FIELDS).token_ids] * len(results)


def test_the_scope_none_keeps_no_answers(tiny):
    with start(tiny, speculative_algorithm="NGRAM", speculative_answer_scope="none") as engine:
        first, second = (engine.generate([1, 2, 3], cache_salt="a", **FIELDS) for _ in range(2))
    assert accepted([first]) == accepted([second]) < 10
