"""A cut-down head in the configuration of a GPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from benchmarks.gpu_step import cost_model_of
from draftwood.drafters.light.text_rows import TextRows
from draftwood.workers.cost_model.hardware import Hardware
from tests.gpu.test_serving import LOADED_DICE, PROMPTS, SMOOTH, TREE
from tests.gpu.test_warm_up import EXTRAS, allowed_waits, binaries  # noqa: F401
from tests.support.compression import with_small_head
from tests.support.engines import accepted, start
from tests.support.models.checkpoints import random_prompts, write_model
from tests.support.models.releases import write_release
from tests.support.simulated_gpu import WAITS


def test_graphs_draft_with_rows_that_came_after_their_capture(serve, tmp_path):
    model = write_model(tmp_path, num_hidden_layers=1, intermediate_size=32, **SMOOTH)
    settings = {"speculative_draft_model_path": model, "speculative_num_draft_tokens": TREE["tree_size"]}
    fields = LOADED_DICE | {"logit_bias": {200: 20, 201: 20}, "max_tokens": 5}
    with serve(model, edit=with_small_head(quantizes=True), **settings) as engine:
        assert accepted(engine.generate(PROMPTS, **fields)) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the waits of a simulated GPU")
def test_a_refill_neither_waits_for_the_device_nor_compiles(tmp_path, binaries, allowed_waits):  # noqa: F811
    model = write_release(tmp_path / "release", write_model(tmp_path / "target", "qwen3_5_moe"), "qwen3_5_moe")
    rng, prompts = random.Random(0), random_prompts([3, 40, 9, 70, 1, 20, 5, 33])
    fields = [{"temperature": 1, "seed": 1, "max_tokens": rng.randint(5, 20)} | each for each in [*EXTRAS, {}]]
    settings = {"device": "cuda", "dtype": "bfloat16", "speculative_algorithm": "MTP", "max_running_requests": 4}
    with (
        start(model, edit=with_small_head(quantizes=True), chunked_prefill_size=128, **settings) as engine,
        mock.patch.object(TextRows, "_write", autospec=True, side_effect=TextRows._write) as refill,
        ThreadPoolExecutor(4) as clients,
    ):
        compiled = set(binaries)
        WAITS.clear(), allowed_waits.clear()
        results = list(clients.map(lambda prompt, own: engine.generate(prompt, **own), prompts, fields))
    assert accepted(results) > 0 and refill.call_count > 1
    assert binaries == compiled and WAITS and not WAITS - allowed_waits


def test_qwens_mtp_head_moves_at_most_600_mb_a_depth_and_holds_at_most_6_gib():
    drafter = cost_model_of("Qwen3.5", Hardware()).drafter
    assert max(each.bytes for each in drafter.passes) <= 0.6e9 and drafter.weight_bytes <= 6 * 2**30
