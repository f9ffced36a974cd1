import numpy as np
import pytest
import torch

from draftwood.core.messages.step import Sampling
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.standalone import StandaloneSpec
from draftwood.drafters.trees.ranking import _SHARPNESS
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.sampling.noise import gumbel, position_key
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from tests.support.drafting import Request, admit, candidates
from tests.support.engines import start
from tests.support.models.checkpoints import oracle_logits, random_prompts
from tests.support.trees import branches


def load(tiny):
    model, shape = ModelSpec.read(Checkpoint.locate(tiny), "float32", "auto"), {"tree_size": 12, "depth": 4, "width": 3}
    spec = StandaloneSpec(name="", **shape, max_catch_up=99, model=model, target_vocab_size=258)
    (drafter := spec.load(ReferenceKernels(torch.device("cpu"), torch.float32))).allocate(RequestTable(2, 144), 10)
    return drafter


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_each_score_is_its_paths_probability_under_the_shared_noise(tiny, temperature):
    requests = [
        Request(row, prompt, [3 + row, row], Sampling(noise_seed=row, temperature=temperature))
        for row, prompt in enumerate(random_prompts([20, 5]))
    ]
    admit(drafter := load(tiny), requests)
    found = candidates(drafter, requests, [4, 2], steered=True)
    assert max(map(len, branches(found[0].tree))) >= 3
    assert max(map(len, branches(found[1].tree))) == 2
    for request, own in zip(requests, found, strict=True):
        for path, accept_prob in list(zip(branches(own.tree), own.accept_probs, strict=True))[1:]:
            scores = oracle_logits(tiny, request.tokens, path)
            if temperature:
                keys = [position_key(request.id, len(request.tokens) + n) for n in range(len(path))]
                scores = scores / temperature + gumbel(torch.tensor(keys), torch.arange(258))
            expected = (scores * _SHARPNESS).softmax(dim=1)[range(len(path)), path].prod()
            assert accept_prob == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 1.5}, {"top_k": 3}, {"frequency_penalty": 2}],
    ids=str,
)
def test_a_model_drafting_for_itself_is_always_right(tiny, fields):
    settings = {"speculative_num_steps": 4, "speculative_eagle_topk": 1, "chunked_prefill_size": 20}
    with start(tiny, speculative_draft_model_path=tiny, disable_light_drafter=True, **settings) as engine:
        results = engine.generate(random_prompts([3, 50, 50, 33]), max_tokens=41, seed=1, **fields)
    assert [result.speculation.accept_length for result in results] == [5] * 4


def test_it_catches_up_on_what_it_missed_while_off(tiny):
    (prompt,) = random_prompts([100])
    settings = {"speculative_num_steps": 4, "speculative_eagle_topk": 1, "chunked_prefill_size": 32}
    with start(tiny, speculative_draft_model_path=tiny, disable_light_drafter=True, **settings) as engine:
        engine.set_speculation(enabled=False)
        engine.generate(prompt, max_tokens=1)
        engine.set_speculation(enabled=True)
        result = engine.generate(prompt, max_tokens=60, temperature=0)
    assert result.cached_tokens == 96
    assert result.speculation.accepted == result.speculation.drafted > 40


@pytest.mark.parametrize(
    ("length", "pages", "blank", "first_missing"),
    [(40, [5, 6, 8], [], 32), (32, [5, 6], [], 31), (40, [5, 6, 8], [5], 0), (40, [5, 9, 7], [], 16)],
    ids=["shared", "the newest token has to be run", "handed out again", "swapped for a blank twin"],
)
def test_it_computes_only_what_its_pages_lack(tiny, length, pages, blank, first_missing):
    admit(drafter := load(tiny), [Request(0, list(range(41)), [5, 6, 7])])
    drafter.read_prompts(Spans.of([(0, 0, 40)]))
    admit(drafter, [Request(1, list(range(length)), pages)], blank)
    assert drafter._catch_up(np.array([1]), np.array([length]))[1].starts.tolist() == [first_missing]


def test_a_request_that_is_far_behind_gets_no_drafts_and_holds_up_no_other(tiny):
    requests = [
        Request(slot, prompt, [*range(slot, 1 + 9 * slot)]) for slot, prompt in enumerate(random_prompts([5, 140]))
    ]
    admit(drafter := load(tiny), requests)
    for has_caught_up in False, True:
        assert [len(each.tree) > 1 for each in candidates(drafter, requests, 4)] == [True, has_caught_up]
