"""The cost model's counts against independent ones, and the targets that the two large models must keep."""

import functools
import random
import statistics

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu_step import cost_model_of
from draftwood.cluster.resolve import resolve
from draftwood.core.config import EngineConfig
from draftwood.kernels.cuda.launching import launch
from draftwood.kernels.interface import Norm
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from draftwood.workers.cost_model.estimate import CostModel
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.holdings import Holdings
from draftwood.workers.cost_model.tally import Tally
from draftwood.workers.cost_model.target import TargetCosts
from draftwood.workers.cost_model.work import Work
from tests.support import launches
from tests.support.models.checkpoints import oracle

pytestmark = pytest.mark.triton

META = torch.device("meta")
# This model's estimates for commit affaf6f, which had no fused layers, no light drafter and only NCCL.
UNFUSED_SECONDS = {"Qwen3.5": 16.06e-3, "Kimi": 25.23e-3, "Qwen3.5 with a tree of 16": 35.86e-3}


@functools.cache
def large(name):
    return cost_model_of(name, Hardware())


def tiny_costs(model):
    return TargetCosts(ModelSpec.read(Checkpoint.locate(model), "bfloat16", "hollow"), 1, Hardware())


def some_kernel():
    """It is only ever named."""


@pytest.mark.parametrize(("name", "layers"), [("Qwen3.5", 12), ("Kimi", 5)])
def test_scaling_a_few_layers_gives_what_tracing_them_all_does(name, layers):
    spec = launches.full_size(name, layers)
    scaled, whole = (TargetCosts(spec, 8, Hardware(), scales=scales) for scales in (True, False))
    assert max(len(model.caches) for model, _, _ in scaled._models) < layers
    for count in (lambda costs: costs.step(1, 16, 300, depth=5, taps=1)), (lambda costs: costs.prefill(4096, 4096)):
        assert vars(count(scaled).total) == pytest.approx(vars(count(whole).total))


def test_it_counts_the_launches_and_collectives_that_another_trace_sees():
    spec, group = launches.full_size("Qwen3.5", 4), launches.Recording(0, 8)
    runner, _ = launches.graph_runner(spec, META, group, rows=1, tree_size=16, pages=8, sizes=[16])
    group.calls.clear()
    with launches.Trace() as trace:
        for graph in launches.graphs_of(runner, 16):
            graph.function()
    cost = TargetCosts(spec, 8, Hardware()).step(1, 16, 112, depth=6).total
    assert (cost.launches, cost.collectives) == (len(trace.launches()), len(group.calls))


def test_a_step_reads_each_weight_and_each_cached_token_once(families):
    costs, model = tiny_costs(families["qwen3"]), oracle(families["qwen3"])
    weights = sum(2 * each.numel() for name, each in model.named_parameters() if "embed" not in name)
    assert costs.step(1, 1, 64).total.weight_bytes == pytest.approx(weights, rel=0.01)
    config, (short, long) = model.config, (costs.step(2, 1, context).total.bytes for context in (10_000, 20_000))
    entry = 2 * config.num_key_value_heads * config.head_dim * 2
    assert long - short == pytest.approx(2 * 10_000 * config.num_hidden_layers * entry, rel=0.01)


def test_a_prompts_arithmetic_is_that_of_transformers_without_its_masked_half(families):
    path, counter = families["qwen3"], FlopCounterMode(display=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    with counter:
        model(torch.zeros(1, 200, dtype=torch.long), logits_to_keep=1)
    flops = counter.get_flop_counts()["Global"]
    expected = flops[torch.ops.aten.mm] + flops[torch.ops.aten.bmm] / 2
    for chunk_size in 200, 24:
        assert tiny_costs(path).prefill(200, chunk_size).total.flops == pytest.approx(expected, rel=0.02)


def test_a_step_reads_the_experts_that_independent_tokens_choose():
    rng, one, many = random.Random(0), *(large("Qwen3.5").plain(count).target.total for count in (1, 64))
    chosen = statistics.mean(len({n for _ in range(64) for n in rng.sample(range(512), 10)}) for _ in range(200))
    expert = 3 * 4096 * 1024 // 8 * (1 / 2 + 1 / 16)  # A rank's part: a nibble for each weight, and a byte for 16.
    assert many.weight_bytes - one.weight_bytes == pytest.approx(60 * (chosen - 10) * expert, rel=0.01)


def test_a_narrow_launch_is_slower_and_launches_hide_an_all_reduce_that_was_started():
    tally, weight = Tally(Hardware(), torch.bfloat16, 8), torch.empty(1500, 1000, dtype=torch.uint8, device=META)
    message, nothing = (torch.empty(size, dtype=torch.uint8, device=META) for size in (100_000, 0))

    def microseconds(function):
        return 1e6 * Work.of(tally.count(function, Holdings(weight), 1)).total.seconds

    def read(programs):
        launch(some_kernel, (programs,), nothing, weight)

    def overlapped(programs):
        wait = tally.group.start_all_reduce(message)
        read(programs)
        wait()

    assert [microseconds(lambda n=n: read(n)) for n in (1000, 47, 1)] == pytest.approx([3.5, 6.5, 190.5])
    assert microseconds(lambda: tally.group.all_reduce(message)) == pytest.approx(24 + 1.75 * 4)
    assert microseconds(lambda: tally.group.all_reduce(message[:10_000])) == pytest.approx(9 + 7 * 0.4)
    assert [microseconds(lambda n=n: overlapped(n)) for n in (47, 1)] == pytest.approx([31, 190.5])


def test_a_split_product_pays_for_its_partial_sums_and_for_repeating_the_norm():
    tally, (rows, columns) = Tally(Hardware(), torch.bfloat16), (512, 4096)
    x, scales, weight = (torch.empty(n, columns, dtype=torch.bfloat16, device=META) for n in (1, 1, rows))
    matrix, norm = tally.kernels.pack(weight), Norm(scales[0].clone(), 1e-6)
    ((_, cost),) = tally.count(lambda: tally.kernels.linear(x, matrix, norm), Holdings([matrix, norm]), 1)
    splits = cost.programs / (rows / 32)
    held, activations = 2 * (rows + 1) * columns, 2 * (columns + rows) + 2 * 4 * splits * rows
    assert splits > 1 and cost.programs >= 188 and cost.bytes == pytest.approx(held + activations, abs=100)
    moving = held / 1.5e12 + (activations + cost.programs * 2 * columns) / 6e12
    assert cost.seconds == pytest.approx(2.5e-6 + 4 * 0.5e-6 + moving, rel=1e-3)


def test_a_prompts_recurrence_is_charged_once_and_in_full():
    work = large("Qwen3.5").prefill(4096).target
    cost = Work({name: cost for name, cost in work.items() if name.startswith("delta_net")}).total
    flops = 45 * 4096 * 8 * (3 * 2 * 128 * 128) * 6  # Layers, tokens, heads, products, and the price of float32.
    assert cost.flops == pytest.approx(flops, rel=0.01)
    assert flops / 300e12 < cost.seconds < 45 * 4096 * 0.5e-6 / 4  # Far less than a trip to memory for each token.


def test_a_prompts_latent_attention_costs_its_expansion_and_its_scores():
    work, heads, ends = large("Kimi").prefill(5 * 4096).target, 8, range(4096, 6 * 4096, 4096)
    expanding = sum(ends) * heads * 2 * 512 * (128 + 128)
    scoring = sum(4096 * (end - 2048) for end in ends) * heads * 2 * (192 + 128)
    flops = sum(cost.flops for name, cost in work.items() if name.startswith("attend_latents"))
    assert flops == pytest.approx(61 * (expanding + scoring), rel=0.01)


@pytest.mark.parametrize("name", ["Qwen3.5", "Kimi"])
def test_the_large_models_keep_their_targets(name):
    plain, tree = large(name).plain(1).target.total, large(name).tree(16).target.total
    assert plain.launches < tree.launches <= 800
    assert min(plain.wide_share, tree.wide_share) >= 0.9
    assert plain.seconds <= 0.6 * UNFUSED_SECONDS[name]


def test_the_mtp_drafter_stays_light():
    drafter = large("Qwen3.5").drafter
    assert max(each.bytes for each in drafter.passes) <= 0.6e9 and drafter.weight_bytes <= 6 << 30
    assert large("Qwen3.5").tree(16).seconds <= 0.5 * UNFUSED_SECONDS["Qwen3.5 with a tree of 16"]


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE3", "DDTREE", "MTP"])
def test_each_drafter_is_counted(algorithm, tiny, releases, random_drafters):
    path = {**random_drafters, "STANDALONE": tiny}.get(algorithm)
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": path, "speculative_num_steps": 2}
    config = EngineConfig(model=releases["deepseek_v3"] if algorithm == "MTP" else tiny, **settings)
    model = CostModel(resolve(config, 1, hollow=True), Hardware(), 100)
    if algorithm == "NGRAM":
        assert model.drafter is None and model.tree_sizes == []
        return
    assert len(model.drafter.passes) == (1 if algorithm == "DDTREE" else 2)
    assert all(0 < each.weight_bytes <= model.drafter.weight_bytes for each in model.drafter.passes)
    assert model.tree(4).drafting.total.launches > 0 == model.tree(4).target.total.collectives
