import itertools
import math

import pytest
import torch

from draftwood.drafters.trees.ranking import _SHARPNESS
from tests.support.drafting import candidates, load_drafter, propose, rounds
from tests.support.models.oracles import DFLASH, DFlashOracle, as_speculators, reduced_vocabulary, save
from tests.support.trees import branches

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 21}
SCALED = {"output_multiplier": 0.4, "final_logit_softcapping": 2.0, "input_embedding_scale": 3.0}


def assert_equals_oracle(tiny, path, expected, *, first_row=1, columns=slice(None), skip=(), **settings):
    spec, drafter = load_drafter(tiny, path, **settings)
    compared = 0
    for requests, hidden, unseen in rounds(spec, drafter, 5 + 2 * len(skip), skip):
        for request, _, position, logits in propose(drafter, requests, spec.depth)[1]:
            block = expected.logits(request.tokens, hidden[request.id], unseen[request.id])
            wanted = block[position - len(request.tokens) + first_row, columns]
            torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=2e-4)
            compared += 1
    assert compared == 3 * (5 + len(skip)) * (5 - first_row)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        SLIDING,
        SLIDING | {"sliding_window": 3, "is_causal": False},
        {"is_causal": True, "attention_bias": True},
        {"dflash_config": DFLASH["dflash_config"] | SCALED},
    ],
    ids=["plain", "sliding", "a window narrower than the block", "causal", "scaled"],
)
def test_logits_equal_the_dflash_packages(tiny, tmp_path, flags, backend):
    expected = DFlashOracle(DFLASH | flags, tiny)
    assert_equals_oracle(
        tiny, save(tmp_path, DFLASH | flags, expected.model.state_dict()), expected, kernel_backend=backend
    )


def test_it_attends_around_the_steps_that_it_never_saw(tiny, tmp_path):
    expected = DFlashOracle(DFLASH, tiny)
    assert_equals_oracle(tiny, save(tmp_path, DFLASH, expected.model.state_dict()), expected, skip=(1, 3, 4))


def test_the_speculators_layout_with_a_reduced_vocabulary_and_its_own_mask(tiny, tmp_path):
    expected, (ids, maps) = DFlashOracle(DFLASH, tiny), reduced_vocabulary(100)
    expected.mask_embedding = torch.linspace(-1, 1, 56)
    torch.save({"mask_token_id": 7, "embedding": expected.mask_embedding}, tmp_path / "mask_embedding.pt")
    settings = {"block_size": 5, "mask_token_id": 7, "aux_hidden_state_layer_ids": [1, 3], "draft_vocab_size": 100}
    config = as_speculators("dflash", DFLASH, **settings, sample_from_anchor=True)
    tensors = expected.model.state_dict() | maps | {"lm_head.weight": expected.target.lm_head.weight.data[ids]}
    assert_equals_oracle(tiny, save(tmp_path, config, tensors), expected, first_row=0, columns=ids)


def test_dflash_drafts_its_chain_and_ddtree_the_likeliest_paths(tiny, tmp_path):
    expected = DFlashOracle(DFLASH, tiny)
    path = save(tmp_path, DFLASH, expected.model.state_dict())
    found = {}
    for algorithm in "DFLASH", "DDTREE":
        spec, drafter = load_drafter(tiny, path, speculative_algorithm=algorithm)
        (_, request, _), (_, hidden, _), _ = next(rounds(spec, drafter))
        for steered in False, True:
            (found[algorithm, steered],) = candidates(drafter, [request], 3, 9, steered)

    logs = (expected.logits(request.tokens, hidden)[1:4] * _SHARPNESS).log_softmax(1)
    assert list(found["DFLASH", False].tree.tokens[1:]) == logs.argmax(1).tolist()
    assert found["DFLASH", True] == found["DFLASH", False]
    best, logs = logs.topk(36).indices.tolist(), logs.tolist()
    paths = [path for depth in range(4) for path in itertools.product(*best[:depth])]
    chances = {path: math.exp(sum(logs[level][token] for level, token in enumerate(path))) for path in paths}
    for steered, size in (False, 10), (True, 37):  # A grammar gets spare ones.
        tree, likeliest = found["DDTREE", steered], sorted(chances, key=chances.get, reverse=True)[:size]
        assert branches(tree.tree) == likeliest
        assert tree.accept_probs == pytest.approx([chances[path] for path in likeliest], rel=1e-3)
