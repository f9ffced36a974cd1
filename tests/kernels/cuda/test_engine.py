"""The whole engine on the Triton kernels and through the graph runner."""

from unittest import mock

import pytest

from draftwood.kernels.graphs import Graph
from tests.support.drafters import Scripted
from tests.support.engines import start
from tests.support.launches import DEVICE
from tests.support.models.checkpoints import FAMILIES

PROMPT, FIELDS = [5, 9, 200], {"max_tokens": 7, "seed": 3, "temperature": 0.9, "regex": "[a-z]{9}"}
SETTINGS = {"device": DEVICE.type, "max_running_requests": 1, "max_total_tokens": 64, "grammar_backend": "llguidance"}


@pytest.fixture
def replays(monkeypatch):
    # Interpreting a pass for each bucket would take most of the time, and so would warming up.
    if DEVICE.type == "cpu":
        monkeypatch.setattr("draftwood.workers.warm_up._needs_warm_up", lambda _: False)
        monkeypatch.setattr("draftwood.kernels.graphs._SIZES", (4,))
    with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay:
        yield replay


@pytest.mark.parametrize("family", FAMILIES if DEVICE.type == "cuda" else ["qwen2", "qwen3_5_moe", "deepseek_v3"])
def test_it_gives_the_references_tokens_with_a_tree_and_a_grammar(families, byte_tokenizer_path, family, replays):
    model, settings = families[family], SETTINGS | {"tokenizer_path": byte_tokenizer_path}
    with start(model, kernel_backend="reference", **settings) as engine:
        expected = engine.generate(PROMPT, **FIELDS).token_ids
    drafter = Scripted(texts=[PROMPT + expected], decoys=[[70]], tree_size=4, depth=2)
    with start(model, kernel_backend="triton", drafter=drafter, **settings) as engine:
        result = engine.generate(PROMPT, **FIELDS)
        assert engine.stats()["processes"][1]["kernels"] == "triton"
    assert result.token_ids == expected and result.speculation.accepted > 0
    assert replays.call_count >= 2 * result.speculation.steps


@pytest.mark.parametrize("algorithm", ["MTP", "DDTREE", "STANDALONE"])
def test_each_kind_of_drafter_runs_its_passes_as_graphs(
    releases, tiny, random_drafters, algorithm, replays, monkeypatch
):
    monkeypatch.setattr("draftwood.kernels.graphs._SIZES", (8,))
    model = releases["deepseek_v3"] if algorithm == "MTP" else tiny
    settings = SETTINGS | {"speculative_algorithm": algorithm, "speculative_num_draft_tokens": 3}
    settings |= {"speculative_draft_model_path": (random_drafters | {"STANDALONE": tiny}).get(algorithm)}
    results, fields = [], {"max_tokens": 6, "seed": 3, "temperature": 1, "logit_bias": {64: 20, 65: 20}}
    with mock.patch("draftwood.workers.resolved_config.DRAFT_DEADLINE_SECONDS", 300):
        for backend in "reference", "triton":
            with start(model, kernel_backend=backend, **settings) as engine:
                results.append(engine.generate(PROMPT, **fields))
    assert results[0].token_ids == results[1].token_ids
    assert results[0].speculation == results[1].speculation and results[0].speculation.accepted > 0
    assert len({call.args[0] for call in replays.call_args_list}) > 4, "the verifier alone has four"
