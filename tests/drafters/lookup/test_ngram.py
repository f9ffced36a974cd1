import random

import pytest

from draftwood.core.messages.step import Row, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.lookup.ngram import NgramDrafter
from tests.support.drafting import Request, admit, append, candidates
from tests.support.trees import scores_by_text


def open_drafter():
    (drafter := NgramDrafter(width=3, depth=5)).allocate(RequestTable(3, 400), 0)
    return drafter


def scores(drafter, requests, depth=3):
    return [
        {text: p for text, p in scores_by_text(each).items() if text} for each in candidates(drafter, requests, depth)
    ]


def propose(tokens, depth=3):
    admit(drafter := open_drafter(), requests := [Request(0, tokens)])
    return scores(drafter, requests, depth)[0]


def test_new_text_gets_no_drafts():
    assert propose([1, 2, 3, 4]) == {}


def test_matches_branch_and_the_longer_is_worth_more():
    accept_probs = propose([1, 2, 3, 7, 8, 9, 0, 3, 7, 5, 6, 1, 2, 3])
    assert set(accept_probs) == {(7,), (7, 8), (7, 8, 9), (7, 5), (7, 5, 6)}
    assert accept_probs[7,] > accept_probs[7, 8] > accept_probs[7, 5]


def test_a_repeating_pattern_is_continued_past_the_present():
    assert (5, 6, 5, 6, 5) in propose([4, 5, 6, 5, 6], depth=5)


def test_an_old_long_match_is_found_behind_many_short_ones():
    noise = [token for filler in range(100, 200) for token in (4, filler)]
    accept_probs = propose([1, 2, 3, 4, 50, *noise, 1, 2, 3, 4], depth=1)
    assert max(accept_probs, key=accept_probs.get) == (50,)


@pytest.mark.parametrize("seed", range(8))
def test_the_index_follows_growing_answers_and_keeps_requests_apart(seed):
    rng, drafter = random.Random(seed), open_drafter()
    for _ in range(2):  # The slots are used again.
        admit(drafter, requests := [Request(slot, rng.choices(range(9), k=rng.randint(1, 30))) for slot in range(3)])
        for _ in range(6):
            drafter.follow(StepPlan(0, 0, tuple(map(Row, range(3)))))
            for request in requests:
                append(drafter, request, rng.choices(range(9), k=rng.choice([1, 4, 20])))
            for request, found in zip(requests, scores(drafter, requests), strict=True):
                assert found == pytest.approx(by_definition(request.tokens))


def by_definition(tokens, depth=3, width=3):
    """Each earlier place that ends as the text does, the longest match and then the latest first."""

    def length(end):
        return next((n for n in range(min(end, 24)) if tokens[end - 1 - n] != tokens[-1 - n]), min(end, 24))

    chains, found = {}, {}
    for matched, end in sorted(((length(end), end) for end in range(1, len(tokens)) if length(end)), reverse=True):
        chains.setdefault(tuple(tokens[end:] * depth)[:depth], matched)
    for place, (chain, matched) in enumerate([*chains.items()][:width]):
        score = 0.5**place
        for step in range(depth):
            score *= (matched + step) / (matched + step + 4)
            found[chain[: step + 1]] = max(score, found.get(chain[: step + 1], 0))
    return found
