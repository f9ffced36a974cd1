"""A small Qwen3.5 as the drafter."""

from unittest import mock

import pytest

from draftwood.drafters.recurrent import RecurrentDrafter
from draftwood.drafters.trees.ranking import _SHARPNESS
from tests.support.drafting import Request, admit, append, candidates, load_drafter
from tests.support.engines import accepted, random_budgets, start, tokens_of
from tests.support.models.checkpoints import oracle_logits, random_prompts
from tests.support.trees import branches

CHAIN = {"speculative_num_steps": 4, "speculative_eagle_topk": 1, "disable_light_drafter": True}


@pytest.fixture
def qwen(families):
    return families["qwen3_5"]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_each_score_is_its_paths_probability_in_transformers(qwen, backend):
    _, drafter = load_drafter(qwen, qwen, kernel_backend=backend)
    requests = [Request(row, prompt, [3 + row, row, 7 + row]) for row, prompt in enumerate(random_prompts([30, 2]))]
    admit(drafter, requests)
    for accepted_run in [5], [9, 1, 200], []:  # After the last, it is asked about the same text again.
        for request in requests:
            append(drafter, request, accepted_run)
        found = candidates(drafter, requests, [4, 2], steered=True)
        assert max(map(len, branches(found[0].tree))) >= 3
        for request, own in zip(requests, found, strict=True):
            for path, accept_prob in list(zip(branches(own.tree), own.accept_probs, strict=True))[1:]:
                expected = (oracle_logits(qwen, request.tokens, path) * _SHARPNESS).softmax(dim=1)
                assert accept_prob == pytest.approx(expected[range(len(path)), path].prod().item(), rel=2e-3)


@pytest.mark.parametrize("settings", [{}, {"max_total_tokens": 192}], ids=["roomy", "with preemptions"])
def test_drafting_for_itself_it_is_never_wrong(qwen, settings):
    prompts = random_prompts([3, 50, 50, 33])
    prompts[2][:40] = prompts[1][:40]
    with start(qwen, speculative_draft_model_path=qwen, chunked_prefill_size=20, **CHAIN, **settings) as engine:
        results = engine.generate(prompts * 2, max_tokens=41, seed=1, n=2)
        assert bool(engine.stats()["preemptions"]) == bool(settings)
    assert all(r.speculation.accepted == r.speculation.drafted > 40 for r in results)


def test_a_later_turn_resumes_from_a_snapshot_and_a_reused_page_has_none(qwen):
    read, lay_out = [], RecurrentDrafter._lay_out

    def spy(drafter, spans):
        read.append(int(spans.starts[0]))
        return lay_out(drafter, spans)

    def turn(prompt):
        read.clear()
        result = engine.generate(prompt, max_tokens=41, temperature=0)
        assert result.speculation.accept_length == 5
        return result, read[0]

    first, other = random_prompts([70, 120])
    with (
        mock.patch.object(RecurrentDrafter, "_lay_out", spy),
        start(qwen, speculative_draft_model_path=qwen, **CHAIN) as engine,
    ):
        answer, _ = turn(first)
        assert turn([*first, *answer.token_ids, 1, 2, 3])[1] == 96
        assert turn([*first, 4, 5])[1] == 64
        engine.flush_cache()
        assert turn(other)[1] == turn(first)[1] == 0


def test_answers_are_those_of_plain_decoding_while_drafting_comes_and_goes(families, qwen):
    target, prompts, fields = families["qwen3_5_moe"], random_prompts([9, 40, 64]), {"max_tokens": 60, "seed": 3}
    with start(target) as engine:
        expected = tokens_of(engine.generate(prompts, temperature=2, **fields))
    with random_budgets(), start(target, speculative_draft_model_path=qwen, speculative_fixed_budget=False) as engine:
        results = engine.generate(prompts, temperature=2, **fields)
    assert tokens_of(results) == expected and accepted(results) > 0
