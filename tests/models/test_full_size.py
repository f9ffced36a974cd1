"""Qwen3.5-397B and Kimi K2.6 at TP=8, without their values."""

import json
import re
import sys
from unittest import mock

import pytest
import torch
import transformers

from draftwood import EngineConfig
from draftwood.kernels.group import LoneRank
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.launch.cli.plan.forecast import Machine, forecast
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.stored import StoredWeights
from draftwood.models.registry import ModelSpec
from tests.support.engines import run_command, start
from tests.support.models.full_size import (
    KIMI,
    KIMI_DRAFTER,
    KIMI_EAGLE3,
    KIMI_TEXT,
    QWEN,
    QWEN_TEXT,
    as_int4,
    as_nvfp4,
    listing,
)
from tests.support.servers import ROOT

LISTINGS = {
    "qwen": (
        transformers.Qwen3_5MoeForCausalLM,
        QWEN_TEXT,
        lambda n: re.sub("^model", "model.language_model", n),
        as_nvfp4,
    ),
    "kimi": (transformers.DeepseekV3ForCausalLM, KIMI_TEXT, "language_model.{}".format, as_int4),
}


class Listed(StoredWeights):
    def __init__(self, tensors):
        super().__init__(tensors)
        self._find = tensors.__getitem__


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, config in {"qwen": QWEN, "kimi": KIMI, "drafter": KIMI_DRAFTER, "eagle": KIMI_EAGLE3}.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return {path.stem: str(path) for path in folder.iterdir()}


@pytest.fixture
def plan(capsys):
    def run(*flags, has_triton=False):
        with pytest.MonkeyPatch.context() as patch:
            if not has_triton:  # Then the estimate cannot be imported, which saves these tests its time.
                patch.setitem(sys.modules, "draftwood.launch.cli.plan.speed", None)
            status, (text, errors) = run_command("plan", "--gpu-memory", 95, "--gpus", 8, *flags), capsys.readouterr()
        return status, text + errors, [re.split(r"\s\s+", line) for line in text.splitlines() if line.startswith("GPU")]

    return run


@pytest.mark.parametrize(("name", "gib"), [("qwen", 27.8), ("kimi", 70.9)])
@pytest.mark.slow
def test_every_parameter_has_a_source_of_the_right_shape_and_none_is_left_over(configs, name, gib):
    spec = ModelSpec.read(Checkpoint.locate(configs[name]), "auto", "hollow")
    group, kernels = LoneRank(7, 8), ReferenceKernels(torch.device("meta"), torch.bfloat16)
    _, foreseen = spec.load(kernels, group)
    with mock.patch.object(ModelSpec, "open_weights", lambda *_: Listed(listing(*LISTINGS[name]))):
        _, loaded = spec.load(kernels, group)
    assert loaded == foreseen == pytest.approx(gib * 2**30, rel=0.01)


def test_ray_config_passes_the_plan(plan, configs):
    status, text, rows = plan("--config", ROOT / "ray_config.yaml", "--model", configs["qwen"])
    assert status == 0 and "with MTP drafts" in text and "One full context of 262,144 fits" in text
    assert [row[1] for row in rows] == [*(f"rank {rank}" for rank in range(7)), "rank 7, drafter"]
    assert all(float(row[2]) == pytest.approx(27.8, rel=0.01) for row in rows)
    assert sum(map(float, rows[7][2:])) + 2 == pytest.approx(0.97 * 95 - 6, abs=0.05)
    drafted, alone = (
        int(count.replace(",", "")) for count in re.search(r"(\S+) tokens with.* (\S+) without", text).groups()
    )
    assert 262144 < drafted < alone
    assert "Speed is not estimated, because Triton cannot be imported" in text


@pytest.mark.triton
def test_the_plan_estimates_the_speed_and_says_that_it_is_an_estimate(plan, configs):
    status, text, _ = plan("--config", ROOT / "ray_config.yaml", "--model", configs["qwen"], has_triton=True)
    assert status == 0 and "not a measurement" in text and "Assumed accept lengths: 2.6, 3.1, 3.5" in text
    assert re.search(r"The drafter moves ([\d.]+, ){4}[\d.]+ GB in its passes", text)
    for name, tokens in {"1 plain": 1, "512 plain": 512, "Tree of 16": 3.5, "Prompt of 32,000": 32000}.items():
        *_, collectives, ms, rate = map(float, re.search(f"^{name} (.*)", text, re.M)[1].replace(",", "").split())
        assert collectives >= 2 * 60 and rate == pytest.approx(1e3 * tokens / ms, rel=0.02)


def test_the_kimi_example_with_eagle_passes_the_plan(plan, configs):
    models = ["--model", configs["kimi"], "--speculative-draft-model-path", configs["eagle"]]
    status, text, _ = plan("--config", ROOT / "examples/kimi_eagle3.yaml", *models)
    assert status == 0 and "with EAGLE3 drafts" in text and "What would fit" not in text


def test_the_kimi_example_passes_the_plan_and_what_does_not_fit_gets_remedies(plan, configs):
    models = ["--model", configs["kimi"], "--speculative-draft-model-path", configs["drafter"]]
    status, text, _ = plan("--config", ROOT / "examples/kimi_ddtree.yaml", *models)
    assert status == 0 and "with DDTREE drafts" in text and "What would fit" not in text

    models += ["--disable-light-drafter", "--dcp-size", 1, "--mem-fraction-static", 0.85]
    status, text, _ = plan(*models, "--tp", 8, "--context-length", 100000)
    assert status == 2 and "no room for a cache" in text
    remedies = re.findall(r"^  (--.*): [\d,]+ tokens", text, re.MULTILINE)
    assert "--speculative-algorithm NONE" in remedies
    for remedy in remedies:
        flags, _, gpus = remedy.removesuffix(" GPUs").partition("on ")
        assert "fits." in plan(*models, "--tp", 8, "--context-length", 100000, *flags.split(), "--gpus", gpus or 8)[1]

    status, text, _ = plan("--model", configs["kimi"], "--tp", 4)
    assert status == 2 and "--tp-size 8 on 8 GPUs" in text


def tokens_in(text):
    return int(re.search(r"The cache holds (\S+) tokens", text)[1].replace(",", ""))


def test_kimis_cache_is_split_by_default_and_the_drafters_neighbour_holds_less(plan, configs):
    kimi = ["--model", configs["kimi"], "--tp", 8]
    status, text, rows = plan(*kimi, "--speculative-draft-model-path", configs["eagle"])
    assert status == 0 and tokens_in(text) >= 1_500_000 and "too few for 128 running requests of 16,384" in text
    assert sum(map(float, rows[7][2:])) + 1 == pytest.approx(sum(map(float, rows[0][2:])), abs=0.2)
    assert tokens_in(plan(*kimi, "--kv-cache-dtype", "fp8", "--mem-fraction-static", 0.94)[1]) >= 3_900_000

    _, text, _ = plan(*kimi, "--speculative-draft-model-path", configs["drafter"])
    pool = int(re.search(r"its own entries for (\S+) of the tokens", text)[1].replace(",", ""))
    assert 100_000 < pool < tokens_in(text) / 4


@pytest.mark.parametrize(
    ("flags", "sign"),
    [
        ("--max-running-requests 4 --context-length 100000", "a whole copy of the latent cache, since that has room"),
        ("--max-running-requests 4", "too few for one full context of 262,144"),
        ("--max-running-requests 4 --dcp-size AUTO --kv-cache-dtype fp8", "room for one full context of 262,144"),
        ("--max-total-tokens 50000", "since a split one would be no larger"),
        ("-dcp 1", "\n  --dcp-size 8: 1,7"),
        ("--decode-context-parallel-size 4 --context-length 1000", "--dcp-size 4 counts as 8"),
        ("--dcp-size 16", "more than the 8 of --tp-size"),
        ("--dcp-size all", "--dcp-size must be auto or a whole number above 0"),
    ],
)
def test_the_choice_of_cache_and_its_reason(plan, configs, flags, sign):
    assert sign in plan("--model", configs["kimi"], "--tp", 8, *flags.split())[1]


@pytest.mark.triton
def test_the_plan_compares_both_kinds_of_cache(plan, configs):
    text = plan("--model", configs["kimi"], "--tp", 8, has_triton=True)[1]
    whole, split = (
        [int(figure.replace(",", "")) for figure in re.search(f"^{name} (.*)", text, re.M)[1].split()[:3]]
        for name in ("1, whole copies", "8, split")
    )
    assert split[0] == pytest.approx(8 * whole[0], rel=0.01) and split[1] < whole[1] and split[2] > whole[2]
    assert re.search(r"^1 plain( +\S+){3} +246 ", text, re.M), "two more collectives in each of 61 layers"


def test_the_plan_is_what_an_engine_then_reports(releases):
    settings = {"speculative_algorithm": "MTP", "kernel_backend": "reference", "max_total_tokens": 1000}
    found = forecast(EngineConfig(model=releases["qwen3_5_moe"], dtype="float32", **settings), Machine(0, 0))
    with start(releases["qwen3_5_moe"], **settings) as engine:
        stats = engine.stats()
    assert found.cache.num_pages == stats["total_pages"]
    assert [(w.weight_bytes, w.costs.token) for w in found.workers] == [
        (process["weight_bytes"], process["cache_bytes_per_token"]) for process in stats["processes"][1:]
    ]
