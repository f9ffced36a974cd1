import math

import pytest
import torch

from draftwood import ConfigError
from draftwood.core.messages.step import Sampling
from draftwood.drafters.trees.ranking import _SHARPNESS
from draftwood.kernels.sampling.noise import gumbel, position_key
from tests.support.drafting import load_drafter, propose, rounds
from tests.support.models.checkpoints import oracle
from tests.support.models.oracles import (
    EAGLE3,
    LATENT_EAGLE3,
    Eagle3Oracle,
    LatentEagle3Oracle,
    as_speculators,
    reduced_vocabulary,
    save,
)
from tests.support.trees import branches

SHAPE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3}
TAPS = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}


def assert_equals_oracle(tiny, path, expected, skip=(), **settings):
    spec, drafter = load_drafter(tiny, path, **SHAPE, **settings)
    depths = set()
    for requests, hidden, unseen in rounds(spec, drafter, 5 + 2 * len(skip), skip):
        for request, branch, position, logits in propose(drafter, requests, 3)[1]:
            gaps = {*unseen[request.id], *(at + 1 for at in unseen[request.id])}  # An entry needs the feature before.
            gaps.update(range(len(request.tokens) - expected.config.get("sliding_window", 999)))
            wanted = expected.logits(request.tokens, hidden[request.id], branch, gaps)
            torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=2e-4)
            assert position == len(request.tokens) + len(branch)
            depths.add(len(branch))
    assert depths == {0, 1, 2}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"fc_norm": True, "norm_output": True},
        {"draft_vocab_size": 258},
        {"use_sliding_window": True, "sliding_window": 21},
        {"hidden_size": 40, "target_hidden_size": 56},
    ],
    ids=str,
)
def test_logits_equal_specforges(tiny, tmp_path, flags, backend):
    expected = Eagle3Oracle(EAGLE3 | TAPS | flags)
    assert_equals_oracle(tiny, save(tmp_path, expected.config, expected.tensors()), expected, kernel_backend=backend)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("skip", [(), (1, 3, 4)], ids=["whole", "with steps that it never saw"])
def test_the_speculators_layout(tiny, tmp_path, layers, skip):
    flags = {"norm_before_residual": True, "norm_before_fc": True, "draft_vocab_size": 100}
    expected = Eagle3Oracle(EAGLE3 | flags | {"num_hidden_layers": layers})
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in expected.tensors().items()}
    config = as_speculators("eagle3", expected.config, **flags, **TAPS)
    assert_equals_oracle(tiny, save(tmp_path, config, tensors), expected, skip)


@pytest.mark.parametrize(("backend", "skip"), [("auto", ()), ("reference", (1, 3, 4))])
def test_latent_attention_equals_transformers(tiny, tmp_path, backend, skip):
    expected = LatentEagle3Oracle(LATENT_EAGLE3)
    config = expected.config | {"fc_norm": None, "use_aux_norm": True} if skip else expected.config
    assert_equals_oracle(tiny, save(tmp_path, config, expected.tensors()), expected, skip, kernel_backend=backend)


def test_the_original_release_is_pickled_and_borrows_the_embedding(tiny, tmp_path):
    expected = Eagle3Oracle(EAGLE3 | TAPS | {"architectures": ["LlamaForCausalLM"]})
    expected.model.embed_tokens = oracle(tiny).get_input_embeddings()
    save(tmp_path, expected.config, {})
    (tmp_path / "model.safetensors").unlink()
    torch.save({k: v for k, v in expected.tensors().items() if "embed" not in k}, tmp_path / "pytorch_model.bin")
    assert_equals_oracle(tiny, tmp_path, expected)

    torch.save({"fc.weight": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="as plain tensors"):
        load_drafter(tiny, tmp_path)


@pytest.mark.parametrize(("temperature", "shared"), [(0, True), (0.8, True), (0.8, False)])
def test_the_tree_is_the_best_of_all_that_the_published_search_scores(tiny, tmp_path, temperature, shared):
    expected, ids = Eagle3Oracle(EAGLE3 | TAPS), reduced_vocabulary(100)[0]
    path = save(tmp_path, expected.config, expected.tensors())
    spec, drafter = load_drafter(tiny, path, **SHAPE, disable_shared_noise=not shared)
    sampling = Sampling(noise_seed=5, temperature=temperature, logit_bias=((int(ids[9]), 2.0),) * shared)
    (_, request, _), (_, hidden, _), _ = next(rounds(spec, drafter, sampling=sampling))

    scored, frontier = {(): 0.0}, [()]
    for depth in range(3):
        for branch in frontier:
            scores = (expected.logits(request.tokens, hidden, branch) + 2 * shared * (ids == ids[9])) / (
                temperature or 1
            )
            if temperature and shared:
                scores += gumbel(torch.tensor([position_key(5, len(request.tokens) + depth)]), ids)[0]
            logs, columns = (scores * _SHARPNESS).log_softmax(0).topk(3)
            scored |= {
                (*branch, int(ids[c])): scored[branch] + float(log) for log, c in zip(logs, columns, strict=True)
            }
        frontier = sorted((branch for branch in scored if len(branch) == depth + 1), key=scored.get)[-3:]

    (found,), _ = propose(drafter, [request], 3, nodes=9)
    assert set(branches(found.tree)) == set(sorted(scored, key=scored.get)[-10:])
    assert found.accept_probs == pytest.approx([math.exp(scored[branch]) for branch in branches(found.tree)], rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"midlayer.hidden_norm.weight": None}, "lacks the tensor"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head"),
        ({"d2t": None}, "lacks the tensor d2t"),
        ({"markov_w1.weight": torch.ones(2)}, "does not use, such as markov_w1"),
        ({"fc.weight": torch.ones(56, 112)}, "fc.weight has shape"),
        ({"d2t": reduced_vocabulary(100)[0]}, "offsets, not ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_never_half_loaded(tiny, tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (Eagle3Oracle(EAGLE3).tensors() | change).items() if tensor is not None}
    with pytest.raises(ConfigError, match=f"The drafter .* cannot be used.*{message}"):
        load_drafter(tiny, save(tmp_path, EAGLE3 | TAPS, tensors))
