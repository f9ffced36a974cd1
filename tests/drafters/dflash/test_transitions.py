"""DSpark and DFlash2, whose nodes have children of their own."""

import math
from dataclasses import replace

import pytest
import torch

from draftwood import EngineConfig
from draftwood.core.request_table import RequestTable
from draftwood.drafters.light.compression import Compression
from draftwood.drafters.trees.ranking import _SHARPNESS
from draftwood.launch.cli.offline import Offline
from tests.support.drafting import candidates, load_drafter, propose, rounds
from tests.support.models.oracles import DFLASH2, DSPARK, DFlashOracle, as_speculators, reduced_vocabulary, save
from tests.support.trees import branches

SHAPE = {"speculative_eagle_topk": 3}


def changed(config, **settings):
    return config | {"dflash_config": config["dflash_config"] | settings}


@torch.no_grad()
def dspark_logits(expected, tokens, hidden, branch):
    x, above = expected.block(tokens, hidden)[:, len(branch), None], torch.tensor([[[*tokens, *branch][-1]]])
    return expected.model.apply_logits_head(expected.target.lm_head(x), prev_token_ids=above, hidden_states=x)[0, 0]


@torch.no_grad()
def dflash2_logits(expected, tokens, hidden, branch):
    """The package's candidates share their probability as it says, and the other tokens keep theirs."""
    x, above = expected.block(tokens, hidden)[:, 1 + len(branch), None], torch.tensor([[*tokens, *branch][-1]])
    _, chosen, shares = (each[0, 0] for each in expected.model.propose(x, above, expected.target.lm_head, 1.0))
    logits = expected.model.compute_logits(x, expected.target.lm_head)[0, 0]
    return logits.index_put([chosen], shares.log() + logits[chosen].logsumexp(0))


def assert_equals(oracle, expected, spec, drafter, columns=lambda: slice(None)):
    depths = set()
    for requests, hidden, _ in rounds(spec, drafter, 3):
        for request, branch, position, logits in propose(drafter, requests, spec.depth)[1]:
            wanted = oracle(expected, request.tokens, hidden[request.id], branch)[columns()]
            torch.testing.assert_close(logits, wanted, atol=3e-4, rtol=3e-4)
            assert position == len(request.tokens) + len(branch)
            depths.add(len(branch))
    assert depths >= {0, 1, 2}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("kind", ["vanilla", "gated"])
def test_dspark_equals_specforges(tiny, tmp_path, kind, backend):
    expected = DFlashOracle(config := changed(DSPARK, markov_head_type=kind), tiny)
    path = save(tmp_path, config, expected.model.state_dict())
    spec, drafter = load_drafter(tiny, path, kernel_backend=backend, **SHAPE)
    assert (spec.name, spec.depth) == ("DSPARK", 5)
    assert_equals(dspark_logits, expected, spec, drafter)


@pytest.mark.parametrize("rank", [12, 0], ids=["DSpark", "dflash_qwen3"])
def test_deepseeks_layout(tiny, tmp_path, rank):
    heads = {"markov_rank": rank, "enable_confidence_head": rank > 0, "confidence_head_with_markov": rank > 0}
    expected = DFlashOracle(config := changed(DSPARK, **heads), tiny)
    config = config | config["dflash_config"] | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
    del config["dflash_config"]
    copies = {"embed_tokens.weight": expected.target.get_input_embeddings(), "lm_head.weight": expected.target.lm_head}
    tensors = expected.model.state_dict() | {name: each.weight.data.clone() for name, each in copies.items()}
    spec, drafter = load_drafter(tiny, save(tmp_path, config, tensors), **SHAPE)
    if rank:
        assert_equals(dspark_logits, expected, spec, drafter)
        return
    (_, request, _), (_, hidden, _), _ = next(rounds(spec, drafter))
    logits = torch.stack([row for *_, row in propose(drafter, [request], 5)[1]])
    wanted = expected.target.lm_head(expected.block(request.tokens, hidden))[0]
    torch.testing.assert_close(logits, wanted, atol=3e-4, rtol=3e-4)


def test_the_speculators_layout_with_a_reduced_vocabulary(tiny, tmp_path):
    expected, (ids, maps) = DFlashOracle(DSPARK, tiny), reduced_vocabulary(100)
    settings = {"block_size": 5, "mask_token_id": 7, "aux_hidden_state_layer_ids": [1, 3], "draft_vocab_size": 100}
    config = as_speculators("dspark", DSPARK, **settings, markov_rank=12, sample_from_anchor=True)
    tensors = expected.model.state_dict() | maps | {"lm_head.weight": expected.target.lm_head.weight.data}
    tensors |= {name: tensors[name][ids] for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
    assert_equals(dspark_logits, expected, *load_drafter(tiny, save(tmp_path, config, tensors), **SHAPE), lambda: ids)


def test_the_markov_head_is_cut_down_with_the_head_and_follows_the_text(tiny, tmp_path):
    expected, offline = DFlashOracle(DSPARK, tiny), Offline(EngineConfig(model=tiny, device="cpu", dtype="float32"))
    spec = offline.drafter(speculative_draft_model_path=save(tmp_path, DSPARK, expected.model.state_dict()))
    spec = replace(spec, compression=Compression(quantizes=False, common_tokens=64, text_tokens=64))
    (drafter := spec.load(offline.kernels())).allocate(RequestTable(3, 128), 24)
    head = drafter._model.vocabulary.head
    assert_equals(dspark_logits, expected, spec, drafter, lambda: head.token_ids)
    assert len(head.token_ids) == 128 < head.token_ids.max()


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "settings", [{}, {"conv_kernel_size": 3, "output_multiplier": 0.4, "final_logit_softcapping": 2.0}], ids=str
)
def test_dflash2_equals_the_dflash_packages(tiny, tmp_path, settings, backend):
    expected = DFlashOracle(config := changed(DFLASH2, **settings), tiny)
    tensors = expected.model.state_dict()
    if not settings:  # As published.
        tensors = {name.replace("codebook.weight", "codebook"): tensor for name, tensor in tensors.items()}
    spec, drafter = load_drafter(tiny, save(tmp_path, config, tensors), kernel_backend=backend, **SHAPE)
    assert_equals(dflash2_logits, expected, spec, drafter)


def test_the_chains_are_the_publishers(tiny, tmp_path):
    for config in DSPARK, DFLASH2:
        expected = DFlashOracle(config, tiny)
        path = save(tmp_path, config, expected.model.state_dict())
        spec, drafter = load_drafter(tiny, path, speculative_algorithm="DFLASH")
        (_, request, _), (_, hidden, _), _ = next(rounds(spec, drafter))
        x, anchor, head = (
            expected.block(request.tokens, hidden),
            torch.tensor(request.tokens[-1:]),
            expected.target.lm_head,
        )
        if config is DSPARK:
            chain = expected.model.markov_head.sample_block_tokens(
                head(x), first_prev_token_ids=anchor, hidden_states=x
            )
        else:
            chain = expected.model.propose(x[:, 1:], anchor, head, 0.0)
        assert [*candidates(drafter, [request], spec.depth)[0].tree.tokens[1:]] == chain[0][0].tolist()


@pytest.mark.parametrize(
    ("config", "oracle"), [(DSPARK, dspark_logits), (DFLASH2, dflash2_logits)], ids=["DSpark", "DFlash2"]
)
def test_the_tree_has_the_likeliest_paths(tiny, tmp_path, config, oracle):
    expected = DFlashOracle(config, tiny)
    spec, drafter = load_drafter(tiny, save(tmp_path, config, expected.model.state_dict()), speculative_eagle_topk=6)
    (_, request, _), (_, hidden, _), _ = next(rounds(spec, drafter))
    scored = {(): 0.0}
    for depth in range(2):
        for branch in [each for each in scored if len(each) == depth]:
            logs, tokens = (oracle(expected, request.tokens, hidden, branch) * _SHARPNESS).log_softmax(0).topk(6)
            scored |= {
                (*branch, int(token)): scored[branch] + float(log) for log, token in zip(logs, tokens, strict=True)
            }
    (found,) = candidates(drafter, [request], 2, 9)
    assert branches(found.tree) == sorted(scored, key=scored.get, reverse=True)[:10]
    assert found.accept_probs == pytest.approx([math.exp(scored[branch]) for branch in branches(found.tree)], rel=1e-3)
