"""A latent cache that is split along the sequence, against transformers and against whole copies."""

import logging
import os
import re
import signal
from collections import Counter
from unittest import mock

import pytest
import torch

from draftwood.cluster.executor import supervisor
from draftwood.core.messages.lifecycle import Allocate
from draftwood.kernels.graphs import Graphs
from draftwood.models.layers.split_cache import SplitLatentCache
from draftwood.workers.target.graph_runner import open_runner
from tests.support.drafters import Scripted
from tests.support.engines import accepted, assert_drains, processes_of, start, start_on_threads, tokens_of
from tests.support.models.checkpoints import oracle_greedy, oracle_logits, random_prompts, write_model
from tests.support.models.releases import read_checkpoint, write_checkpoint

SHORT, EDGE, LONG = random_prompts([1, 15, 117])
GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 4}
# The drafters are random, so they are right only where few tokens are likely.
LOADED_DICE = {"max_tokens": 40, "seed": 1, "temperature": 1.5, "logit_bias": dict.fromkeys(range(64, 68), 20)}


def start_split(model, tp_size, dcp_size=None, **settings):
    return start_on_threads(model, tp_size, dcp_size=dcp_size or tp_size, **settings)


def sized(shares, draft_pages=None):
    return mock.patch.object(supervisor, "size_for", lambda *_: Allocate.dealt(shares, draft_pages))


def best_logprobs(result):
    return torch.tensor([[other.logprob for other in entry.top] for entry in result.logprobs])


@pytest.fixture
def ways(monkeypatch):
    """Counts the runs of prompts that sent their queries, and those that gathered their pages."""
    counts = Counter()
    for name in "_send_queries", "_send_pages":

        def spy(cache, run, *inputs, name=name, own=getattr(SplitLatentCache, name)):  # noqa: B008
            counts[name] += not run.local.paths.shape[1] and run.local.row_bound > 1
            return own(cache, run, *inputs)

        monkeypatch.setattr(SplitLatentCache, name, spy)
    return counts


@pytest.mark.parametrize(
    ("family", "tp_size"),
    [
        pytest.param(family, size, marks=() if (family, size) == ("kimi", 3) else pytest.mark.slow)
        for family in ("kimi", "deepseek_v3")
        for size in (2, 3, 4)
    ],
)
def test_logits_and_tokens_with_chunks_trees_and_a_prefix_hit(families, releases, ways, family, tp_size):
    prompts = [LONG, LONG[:112] + EDGE[:2], LONG[:53] + EDGE, SHORT, EDGE]
    texts = [prompt + oracle_greedy(families[family], prompt, 20) for prompt in prompts]
    found = {}
    for dcp_size in tp_size, 1:
        settings = {"drafter": Scripted(texts=texts, manner="random"), "chunked_prefill_size": 23}
        with start_split(releases[family], tp_size, dcp_size, **settings) as engine:
            first = engine.generate(prompts[0], max_tokens=20, **GREEDY)
            found[dcp_size] = results = [first, *engine.generate(prompts[1:], max_tokens=20, **GREEDY)]
            assert engine.stats()["dcp_size"] == dcp_size
        assert [result.cached_tokens for result in results[:3]] == [0, 112, 48]
        assert all(result.speculation.accepted for result in results)
    assert ways["_send_queries"] and ways["_send_pages"]
    for text, split, whole in zip(texts, *found.values(), strict=True):
        assert split.token_ids == whole.token_ids == text[-20:]
        expected = oracle_logits(families[family], text[:-20], text[-20:]).log_softmax(dim=1).topk(4).values
        torch.testing.assert_close(best_logprobs(split), expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(best_logprobs(split), best_logprobs(whole), atol=2e-4, rtol=0)


@pytest.mark.parametrize("shares", [(7, 5, 1), (1, 0, 12)], ids=str)
def test_uneven_shares_with_preemption_and_eviction(families, shares):
    model, prompts = families["kimi"], random_prompts([33, 70, 2, 40, 17, 64], seed=2)
    answers = [oracle_greedy(model, prompt, 30) for prompt in prompts]
    drafter = Scripted(texts=[prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    with sized(shares), start_split(model, 3, drafter=drafter) as engine:
        results, stats = engine.generate(prompts, max_tokens=30, temperature=0), engine.stats()
        assert_drains(engine)
    assert tokens_of(results) == answers and accepted(results) > 0
    assert stats["preemptions"] > 0 and (stats["total_pages"], stats["context_length"]) == (13, 13 * 16)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["MTP", "EAGLE3", "DDTREE", "STANDALONE"])
@pytest.mark.parametrize("draft_pages", [100, 7])
def test_each_drafter_on_a_pool_of_pages_with_a_grammar(releases, random_drafters, algorithm, draft_pages):
    model, pattern = releases["deepseek_v3"], "([a-d]{3}, and ){4}"
    path = model if algorithm == "STANDALONE" else random_drafters.get(algorithm)
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": path}
    with sized((20, 14), draft_pages), start_split(model, 2, grammar_backend="llguidance", **settings) as engine:
        for seed, fields in enumerate([LOADED_DICE, LOADED_DICE | {"regex": pattern}, LOADED_DICE]):
            prompts = random_prompts([1, 16, 37, 50], seed=seed % 2)
            engine.set_speculation(enabled=True)
            drafted = engine.generate(prompts, **fields)
            assert accepted(drafted) > sum(result.speculation.forced for result in drafted)
            assert "regex" not in fields or all(re.fullmatch(pattern, result.text) for result in drafted)
            engine.set_speculation(enabled=False)
            assert tokens_of(drafted) == tokens_of(engine.generate(prompts, **fields))
        assert not any(process["restarts"] for process in engine.stats()["processes"])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["EAGLE3", "STANDALONE"])
def test_a_small_pool_under_preemption_with_repeated_prompts(releases, random_drafters, algorithm):
    model, prompts = releases["deepseek_v3"], random_prompts([5, 33, 70, 48], seed=1) * 2
    settings = {"speculative_draft_model_path": random_drafters.get(algorithm, model), "chunked_prefill_size": 19}
    with sized((6, 2, 5), 8), start_split(model, 3, **settings) as engine:
        drafted, stats = engine.generate(prompts, **LOADED_DICE | {"max_tokens": 70}), engine.stats()
        engine.set_speculation(enabled=False)
        assert tokens_of(drafted) == tokens_of(engine.generate(prompts, **LOADED_DICE | {"max_tokens": 70}))
    assert accepted(drafted) > 100 and stats["preemptions"] > 0
    assert not any(process["restarts"] for process in stats["processes"])


def test_an_fp8_cache_is_the_same_whether_it_is_split_or_not(families, ways):
    fields, found = {"max_tokens": 20, **GREEDY}, []
    for dcp_size in 1, 3:
        drafter = Scripted(texts=[LONG + each.token_ids for each in found], manner="random")
        settings = {"kv_cache_dtype": "fp8_e4m3", "chunked_prefill_size": 23, "drafter": drafter}
        with start_split(families["kimi"], 3, dcp_size, **settings) as engine:
            found.append(engine.generate(LONG, **fields))
    assert found[0].token_ids == found[1].token_ids and found[1].speculation.accepted and ways["_send_pages"]
    torch.testing.assert_close(*map(best_logprobs, found), atol=0.02, rtol=0)  # An entry may round the other way.


@pytest.mark.parametrize("module", ["self_attn", "self_attn.kv_a_proj_with_mqa"])
def test_an_fp8_cache_uses_the_checkpoints_scale(tmp_path, module):
    """These entries are too large for FP8 as they are."""
    plain = write_model(tmp_path / "plain", "deepseek_v3")
    (config, tensors), layer = read_checkpoint(plain), "model.layers.1"
    rank, plain_dim = config["kv_lora_rank"], config["qk_nope_head_dim"]
    tensors[f"{layer}.self_attn.kv_a_layernorm.weight"] *= 4096
    tensors[f"{layer}.self_attn.kv_a_proj_with_mqa.weight"][rank:] *= 4096
    tensors[f"{layer}.self_attn.kv_b_proj.weight"] /= 4096
    tensors[f"{layer}.self_attn.q_proj.weight"].unflatten(0, (config["num_attention_heads"], -1))[:, plain_dim:] /= 4096

    def scores(model):
        with start_split(model, 2, kv_cache_dtype="fp8_e4m3") as engine:
            return best_logprobs(engine.generate(LONG, max_tokens=3, **GREEDY))

    scaled = write_checkpoint(
        tmp_path / "scaled", config, tensors | {f"{layer}.{module}.k_scale": torch.tensor(3000.0)}
    )
    expected = scores(plain)
    torch.testing.assert_close(scores(scaled), expected, atol=1e-3, rtol=0)
    assert (scores(write_checkpoint(tmp_path / "unscaled", config, tensors)) - expected).abs().max() > 0.05


def test_a_rank_of_four_holds_a_quarter_of_the_bytes(families):
    sizes = []
    for dcp_size in 1, 4:
        with mock.patch("draftwood.workers.target.verifier.open_runner", wraps=open_runner) as opening:
            with start_split(
                families["kimi"],
                4,
                dcp_size,
                max_total_tokens=4096,
                max_running_requests=8,
                drafter=Scripted(tree_size=16),
            ) as engine:
                assert engine.stats()["total_pages"] == 256
            models = [call.args[1] for call in opening.call_args_list]
        sizes.append(max(sum(cache.entries.nbytes for cache in model.caches) for model in models))
    assert 0.25 < sizes[1] / sizes[0] <= 0.3


def test_the_log_says_why_and_a_setting_that_cannot_be_followed_is_named(families, caplog):
    with caplog.at_level(logging.INFO, "draftwood"):
        start_on_threads(families["kimi"], 2, max_running_requests=4).shutdown()
        assert re.search("a whole copy .* room for 4 running requests of .* It holds [\\d,]+ tokens", caplog.text)
        start_split(families["kimi"], 3, 2).shutdown()
        assert "--dcp-size 2 counts as 3" in caplog.text and "split among the 3 ranks, as --dcp-size" in caplog.text
        assert "The drafter has room" not in caplog.text
        with sized((20, 14), 7):
            start_split(families["kimi"], 2, speculative_draft_model_path=families["kimi"]).shutdown()
        assert "It holds 544 tokens. The drafter has room for 112 of them" in caplog.text
        caplog.clear()
        start_split(families["qwen3"], 2).shutdown()
        assert "--dcp-size 2 has no effect" in caplog.text and "It holds" not in caplog.text


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only without a GPU")
def test_tritons_kernels_in_graphs(tmp_path, monkeypatch):
    from draftwood.kernels.cuda.kernels import TritonKernels

    def in_graphs(device, dtype, *_):
        kernels = TritonKernels(device, dtype)
        kernels.captures, kernels.compiles_by_shape = True, False
        return kernels

    monkeypatch.setattr("draftwood.workers.target.verifier.choose_kernels", in_graphs)
    monkeypatch.setattr("draftwood.kernels.graphs._SIZES", (8,))
    monkeypatch.setattr("draftwood.workers.resolved_config.DRAFT_DEADLINE_SECONDS", 300)
    model, prompts = write_model(tmp_path, "kimi", num_attention_heads=3, num_key_value_heads=3), [LONG[:30], SHORT]
    texts = [prompt + oracle_greedy(model, prompt, 7) for prompt in prompts]
    settings = {"drafter": Scripted(texts=texts, decoys=[[70]], tree_size=4, depth=2), "max_running_requests": 2}
    with (
        mock.patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay) as replay,
        start_split(model, 2, chunked_prefill_size=25, **settings) as engine,
    ):
        results = engine.generate(prompts, max_tokens=7, **GREEDY)
    assert {call.args[1][0] for call in replay.call_args_list} == {"forward", "sample", "commit"}
    assert accepted(results) > 0
    for text, result in zip(texts, results, strict=True):
        expected = oracle_logits(model, text[:-7], text[-7:]).log_softmax(dim=1).topk(4).values
        torch.testing.assert_close(best_logprobs(result), expected, atol=2e-4, rtol=0)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("backend", ["auto", "reference"], ids=["shared memory", "Gloo"])
def test_ranks_in_processes_of_their_own_go_on_after_one_is_killed(families, backend):
    model = families["kimi"]
    answer = oracle_greedy(model, LONG, 60)
    drafter = Scripted(texts=[LONG + answer], depth=2, pass_seconds=0.05)
    with start(model, tp_size=2, dcp_size=2, drafter=drafter, kernel_backend=backend) as engine:
        deltas = [next(stream := engine.stream(LONG, max_tokens=60, temperature=0)), next(stream)]
        os.kill(processes_of(engine.stats())[1]["pid"], signal.SIGKILL)
        deltas += stream
        stats = engine.stats()
    assert [token for delta in deltas for token in delta.token_ids] == answer
    assert len(deltas) < len(answer), "drafts were accepted"
    assert (processes_of(stats)[1]["restarts"], stats["dcp_size"]) == (1, 2)
