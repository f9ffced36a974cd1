"""Each newer family with each kind of drafter."""

import re
from unittest import mock

import numpy as np
import pytest

from draftwood.workers.target.runner import StepRunner
from tests.support.engines import accepted, assert_drains, start, start_on_threads, tokens_of
from tests.support.models.checkpoints import NEWER, random_prompts
from tests.support.models.releases import WITH_MTP

PROMPTS = random_prompts([1, 16, 37])
PATTERN = "([a-d]{3}, and ){4}"
# The drafters are random, so they are right only where few tokens are likely.
FIELDS = {"max_tokens": 40, "seed": 1, "logit_bias": dict.fromkeys(range(64, 68), 20)}
CASES = [{"temperature": 0, "frequency_penalty": 0.5}, {"temperature": 1.5}, {"regex": PATTERN}]


@pytest.mark.parametrize(
    ("family", "algorithm"), [*((f, "MTP") for f in WITH_MTP), *((f, a) for f in NEWER for a in ("EAGLE3", "DDTREE"))]
)
@pytest.mark.slow
def test_the_seeded_text_is_the_same_with_and_without_drafts(releases, random_drafters, family, algorithm):
    detours, advance = [], StepRunner.advance

    def watching(runner, verdict):
        """Notes accepted drafts that are not their parents' first children."""
        layout = verdict.layout
        families = [*zip(layout.drafts.rows.tolist(), layout.drafts.parents.tolist(), strict=True)]
        accepted = np.isin((~layout.is_text).nonzero()[0], layout.outputs[verdict.nodes]).nonzero()[0]
        detours.extend(draft for draft in accepted if families.index(families[draft]) != draft)
        advance(runner, verdict)

    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": random_drafters.get(algorithm)}
    with (
        mock.patch.object(StepRunner, "advance", watching),
        start_on_threads(releases[family], 2, grammar_backend="llguidance", **settings) as engine,
    ):
        for case in CASES:
            engine.set_speculation(enabled=True)
            detours.clear()
            drafted = engine.generate(PROMPTS, **FIELDS, **case)
            assert detours and accepted(drafted) > sum(result.speculation.forced for result in drafted)
            engine.set_speculation(enabled=False)
            assert tokens_of(drafted) == tokens_of(engine.generate(PROMPTS, **FIELDS, **case))
        assert [result.text for result in drafted if not re.fullmatch(PATTERN, result.text)] == []


def test_a_recurrent_model_resumes_each_turn_and_after_preemption(releases):
    model, fields = releases["qwen3_5_moe"], FIELDS | {"max_tokens": 50}
    with (
        start(model, disable_radix_cache=True) as cold,
        start(model, speculative_algorithm="MTP", max_total_tokens=256, max_running_requests=4) as engine,
    ):
        text = []
        for question in random_prompts([30, 9, 21]):
            result = engine.generate(text + question, **fields)
            assert result.token_ids == cold.generate(text + question, **fields).token_ids
            assert result.cached_tokens == max(len(text) - 1, 0) // 16 * 16 and result.speculation.accepted
            text += question + result.token_ids
        prompts = random_prompts([33] * 4, seed=1)
        assert tokens_of(engine.generate(prompts, **fields)) == tokens_of(cold.generate(prompts, **fields))
        assert engine.stats()["preemptions"] > 0
        assert_drains(engine)
