"""Drafting that stops and starts again."""

import time
from unittest import mock

import pytest

from draftwood.models.base import Model
from draftwood.workers.distributed.link import Link
from draftwood.workers.draft.loop import DrafterLoop
from tests.support.drafters import Scripted
from tests.support.engines import accepted, start, tokens_of
from tests.support.models.checkpoints import oracle_greedy, random_prompts

(PROMPT,) = random_prompts([40])


def test_while_it_is_off_the_drafter_hears_nothing(tiny):
    expected = oracle_greedy(tiny, PROMPT, 30)
    with (
        mock.patch.object(DrafterLoop, "_step", autospec=True, side_effect=DrafterLoop._step) as steps,
        mock.patch.object(Link, "send", autospec=True, side_effect=Link.send) as parcels,
        start(tiny, drafter=Scripted(texts=[PROMPT + expected], taps=(1,))) as engine,
    ):
        for enabled in False, True:
            engine.set_speculation(enabled=enabled)
            result = engine.generate(PROMPT, max_tokens=30, temperature=0)
            assert result.token_ids == expected
            assert [steps.called, parcels.called, result.speculation.accepted > 0] == [enabled] * 3


@pytest.mark.parametrize("manner", ["right", "wrong"])
def test_the_measured_budget_follows_what_the_drafts_are_worth(tiny, manner):
    """The pass is made slow and the wrong drafter slower, so that the verdict is the same on any machine."""
    expected, forward = oracle_greedy(tiny, PROMPT, 200), Model.forward
    drafter = Scripted(texts=[PROMPT + expected], manner=manner, pass_seconds=0.02 * (manner == "wrong"))
    with (
        mock.patch.object(Model, "forward", lambda *arguments: time.sleep(0.02) or forward(*arguments)),
        start(tiny, drafter=drafter, speculative_fixed_budget=False) as engine,
    ):
        results = engine.generate([PROMPT] * 2, max_tokens=200, temperature=0)
        stats = engine.stats()
    assert tokens_of(results) == [expected] * 2
    if manner == "right":
        assert stats["drafting"] == "on" and accepted(results) > 200
    else:
        assert (stats["drafting"], stats["node_budget"]) == ("does not pay", 0)
