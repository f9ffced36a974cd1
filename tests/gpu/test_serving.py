"""Whole engines in the configuration of a GPU: on a real one if there is one, and otherwise on a simulated one."""

import copy
import random
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from draftwood.kernels.graphs import Graph
from tests.support.drafters import Scripted
from tests.support.engines import accepted, assert_drains, run_command, split_among_one, start, tokens_of
from tests.support.models.checkpoints import FAMILIES, oracle, oracle_greedy, random_prompts, write_model
from tests.support.models.oracles import write_random_drafter
from tests.support.models.quantized import CASES, by_definition, write_quantized
from tests.support.models.releases import write_release

GPUS = torch.cuda.device_count()
PROMPTS, LENGTH = (random_prompts([1, 17, 70]), 24) if GPUS else (random_prompts([2, 14]), 5)
TREE = {"tree_size": 8, "depth": 3} if GPUS else {"tree_size": 4, "depth": 2}
# The interpreter's time goes by heads.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
FEW_HEADS |= {"linear_value_head_dim": 16}
SIZES = {} if GPUS else FEW_HEADS
# In bfloat16 a near tie between experts goes either way, in transformers too, and moves a log probability by 1 or more.
# So there every token takes every expert. The tests in float32, and each warm-up, check routing that leaves some out.
SMOOTH = (
    SIZES
    | dict.fromkeys(["num_experts", "n_routed_experts", "num_experts_per_tok"], 4)
    | {"n_group": 2, "topk_group": 2}
)
LOADED_DICE = {"seed": 3, "temperature": 1, "logit_bias": {64: 20, 65: 20}}  # A random drafter can guess them.

needs_several_gpus = pytest.mark.skipif(GPUS < 2, reason="NCCL needs several GPUs")


@torch.no_grad()
def assert_as_close_as_transformers(model, results, prompts=PROMPTS):
    """Roundings change tokens in bfloat16. So given the same ones, the error is held against transformers' own."""

    def logprobs(reference):
        rows = []
        for prompt, answer in zip(prompts, tokens_of(results), strict=True):
            logits = reference(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].float()
            rows.append(logits.log_softmax(dim=1)[range(len(answer)), answer])
        return torch.cat(rows)

    exact, theirs = logprobs(oracle(model)), logprobs(copy.deepcopy(oracle(model)).bfloat16())
    ours = torch.tensor([entry.logprob for result in results for entry in result.logprobs])
    assert (ours - exact).abs().max() <= 3 * (theirs - exact).abs().max()


def assert_serves(serve, model, meant, prompts=PROMPTS, **settings):
    texts = [prompt + oracle_greedy(meant, prompt, LENGTH) for prompt in prompts]
    with serve(model, drafter=Scripted(texts=texts, decoys=[[70]], **TREE), **settings) as engine:
        results = engine.generate(prompts, max_tokens=LENGTH, temperature=0, logprobs=True)
    assert_as_close_as_transformers(meant, results, prompts)
    assert accepted(results) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_bfloat16(serve, family, tmp_path):
    assert_serves(serve, model := write_model(tmp_path, family, **SMOOTH), model)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi"])
@torch.no_grad()
def test_a_prompts_logprobs(serve, family, tmp_path):
    model, prompt = write_model(tmp_path, family, **SMOOTH), PROMPTS[-1]
    with serve(model) as engine:
        found = engine.generate(prompt, max_tokens=2, prompt_logprobs=2).prompt_logprobs[1:]
    named = torch.tensor([[each.token_id for each in (entry, *entry.top)] for entry in found])
    exact, theirs = (
        reference(torch.tensor([prompt[:-1]])).logits[0].float().log_softmax(dim=1)
        for reference in (oracle(model), copy.deepcopy(oracle(model)).bfloat16())
    )
    ours = torch.tensor([[each.logprob for each in (entry, *entry.top)] for entry in found])
    assert named[:, 0].tolist() == prompt[1:]
    assert (ours - exact.gather(1, named)).abs().max() <= 3 * (theirs - exact).gather(1, named).abs().max()


@pytest.mark.parametrize("form", CASES)
def test_each_quantized_format(serve, form, tmp_path):
    prompts = PROMPTS + random_prompts([3, 4, 5, 6])  # Ten tokens are too few to tell transformers' largest error.
    assert_serves(serve, *write_quantized(tmp_path, form, by_definition, **SMOOTH), prompts)


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
def test_weights_that_are_rounded_as_they_load(serve, quantization, tmp_path):
    """The reference rounds them alike, so the two differ as little as they do in 16 bits."""
    model = write_model(tmp_path, "qwen3_moe", **SMOOTH)

    def logprobs(engine):
        return torch.tensor(
            [e.logprob for e in engine.generate(PROMPTS[-1], prompt_logprobs=0, max_tokens=2).prompt_logprobs[1:]]
        )

    with (
        serve(model, quantization=quantization) as engine,
        start(model, quantization=quantization, dtype="bfloat16", kernel_backend="reference") as plain,
    ):
        found, expected = logprobs(engine), logprobs(plain)
    with torch.no_grad():
        tokens = torch.tensor([PROMPTS[-1]])
        exact, theirs = (
            each(tokens).logits.float().log_softmax(dim=2)
            for each in (oracle(model), copy.deepcopy(oracle(model)).bfloat16())
        )
    assert (found - expected).abs().max() <= 3 * (theirs - exact).abs().max()


@pytest.mark.ray
@needs_several_gpus
@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi"])
def test_a_rank_on_every_gpu(serve, family, tmp_path):
    assert_serves(serve, model := write_model(tmp_path, family, **SMOOTH), model, executor="ray", tp_size=GPUS)


@needs_several_gpus
@pytest.mark.ray
def test_a_latent_cache_that_is_split_among_every_gpu(serve, tmp_path):
    model = write_model(tmp_path, "kimi", **SMOOTH)
    assert_serves(serve, model, model, executor="ray", tp_size=GPUS, dcp_size=GPUS)


def test_the_kernels_and_graphs_of_a_split_cache_on_one_gpu(serve, tmp_path):
    model = write_model(tmp_path, "kimi", **SMOOTH)
    with split_among_one():
        assert_serves(serve, model, model)


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=[pytest.mark.ray, needs_several_gpus])])
@pytest.mark.parametrize("algorithm", ["DDTREE", "DFLASH", "EAGLE3", "MTP", "STANDALONE", "NGRAM"])
def test_each_drafter(serve, algorithm, executor, tmp_path):
    model = meant = write_model(tmp_path / "target", "qwen3_5_moe" if algorithm == "MTP" else "llama", **SMOOTH)
    settings = {"executor": executor, "tp_size": GPUS if executor == "ray" else 1, "speculative_algorithm": algorithm}
    settings["speculative_num_draft_tokens"] = TREE["tree_size"]
    if algorithm == "MTP":
        model = write_release(tmp_path / "release", meant, "qwen3_5_moe")
    elif algorithm != "NGRAM":
        path = model if algorithm == "STANDALONE" else write_random_drafter(tmp_path / "drafter", algorithm)
        settings["speculative_draft_model_path"] = path
    fields = LOADED_DICE | ({"logit_bias": {64: 20}} if algorithm == "NGRAM" else {})
    with serve(model, **settings) as engine:
        results = engine.generate(PROMPTS, max_tokens=LENGTH, logprobs=True, **fields)
    assert_as_close_as_transformers(meant, results)
    assert accepted(results) > 0


@pytest.mark.parametrize("kind", ["DSPARK", "DFlash2", "latent EAGLE3", "Qwen3.5"])
def test_the_other_kinds_of_draft_model(serve, kind, tmp_path):
    model = write_model(tmp_path / "target", "qwen3_5" if kind == "Qwen3.5" else "llama", **SMOOTH)
    path = model if kind == "Qwen3.5" else write_random_drafter(tmp_path / "drafter", kind)
    with serve(model, speculative_draft_model_path=path, speculative_num_draft_tokens=TREE["tree_size"]) as engine:
        results = engine.generate(PROMPTS, max_tokens=LENGTH, logprobs=True, **LOADED_DICE)
    assert_as_close_as_transformers(model, results)
    assert accepted(results) > 0


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_a_grammar_holds_under_trees(serve, backend, tmp_path):
    model = write_model(tmp_path, **SMOOTH)
    settings = {"speculative_draft_model_path": model, "speculative_num_draft_tokens": TREE["tree_size"]}
    with serve(model, grammar_backend=backend, **settings) as engine:
        results = engine.generate(PROMPTS, max_tokens=12, seed=1, temperature=0.9, regex="[a-z]{3}[0-9]{3}")
    assert all(re.fullmatch("[a-z]{3}[0-9]{3}", result.text) for result in results)
    assert accepted(results) > 0


@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi"])
def test_graphs_give_the_tokens_of_eager_launches(serve, family, tmp_path):
    """In float32, where the other tiles of a padded batch change no token."""
    model, fields, texts = (
        write_model(tmp_path, family, **SIZES),
        {"max_tokens": LENGTH, "seed": 5, "temperature": 0.8},
        [],
    )
    for is_eager in True, False:
        drafter = Scripted(texts=[*texts], decoys=[[70]], **TREE)
        with (
            serve(model, dtype="float32", drafter=drafter, disable_cuda_graph=is_eager) as engine,
            mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay,
        ):
            results = engine.generate(PROMPTS, **fields)
        assert replay.called != is_eager
        texts += [prompt + answer for prompt, answer in zip(PROMPTS, tokens_of(results), strict=True)]
    assert texts[: len(PROMPTS)] == texts[len(PROMPTS) :] and accepted(results) > 0


def test_the_command_answers_with_a_tree_drafter(gpu, tmp_path, capsys):
    model = write_model(tmp_path / "target", tokenizer=True, **SMOOTH)
    line = f"""generate Hi --model {model} --device cuda --executor local --regex [ab]{{6}} --max-total-tokens 256
        --speculative-draft-model-path {write_random_drafter(tmp_path / "drafter", "DDTREE")} --seed 0
        --speculative-num-draft-tokens 4 --speculative-fixed-budget --max-running-requests 1 --chunked-prefill-size 8"""
    assert run_command(*line.split(), "--watchdog-timeout", 600) == 0
    answer, figures = capsys.readouterr()
    assert re.fullmatch("[ab]{6}\n", answer) and float(re.search(r"accept length ([\d.]+\d)", figures)[1]) > 1


def test_a_soak_at_16_requests_compiles_nothing_and_keeps_to_its_memory(serve, tmp_path):
    import triton

    meant, rng = write_model(tmp_path / "target", "qwen3_5_moe", **SMOOTH), random.Random(0)
    model = write_release(tmp_path / "release", meant, "qwen3_5_moe")
    prompts = random_prompts([rng.randint(1, 150 if GPUS else 3) for _ in range(192 if GPUS else 16)])
    extras = [{}, {"top_p": 0.8}, {"top_k": 5, "min_p": 0.1}, {"repetition_penalty": 1.2}, {"regex": "[@A]+"}]
    fields = [
        LOADED_DICE | rng.choice(extras) | {"max_tokens": rng.randint(1, 2 * LENGTH if GPUS else 4)} for _ in prompts
    ]
    settings = {"speculative_algorithm": "MTP", "speculative_num_draft_tokens": TREE["tree_size"] if GPUS else 2}
    compiled = []
    with (
        serve(model, max_running_requests=16, **settings) as engine,
        mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])),
        ThreadPoolExecutor(16) as clients,
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        results = list(clients.map(lambda prompt, own: engine.generate(prompt, logprobs=True, **own), prompts, fields))
        assert_drains(engine)
        budget = sum(process["working_bytes"] for process in engine.stats()["processes"][1:])
        assert torch.cuda.max_memory_reserved() - before <= budget
    assert_as_close_as_transformers(meant, results, prompts)
    assert accepted(results) > 0 and compiled == []
