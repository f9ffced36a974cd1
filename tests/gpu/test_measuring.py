"""The commands that put a GPU's times beside the cost model's. On the simulated one, the times mean nothing."""

import re
import subprocess
import sys
import types

import pytest
import torch

from benchmarks import gpu_rank
from draftwood.kernels.cuda import launching
from draftwood.kernels.guard import Guard
from tests.support import simulated_gpu
from tests.support.engines import run_command
from tests.support.models.checkpoints import write_model

IS_SIMULATED = not torch.cuda.is_available()
simulated_only = pytest.mark.skipif(not IS_SIMULATED, reason="the report runs the benchmark on a real GPU")

NARROW = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 4, "moe_intermediate_size": 256}
NARROW |= {"num_experts_per_tok": 2, "num_attention_heads": 8}
NARROWER = {
    "Qwen3.5": NARROW | {"num_experts": 8, "head_dim": 32, "shared_expert_intermediate_size": 256},
    "Kimi": NARROW | {"n_routed_experts": 8, "intermediate_size": 256, "q_lora_rank": 32, "kv_lora_rank": 32},
}


def choose_the_first_experts(kernel, _, arguments, __):
    if kernel.__name__.endswith("route"):
        arguments[kernel.arg_names.index("choices")][:] = torch.arange(NARROW["num_experts_per_tok"])


@pytest.fixture
def on_gpu(request, monkeypatch):
    """For a command that uses the GPU on its own thread. The simulated one skips Triton's launches, to be quick."""
    if not IS_SIMULATED:
        yield
        return
    monkeypatch.setattr(simulated_gpu, "RUNS_KERNELS", False)
    monkeypatch.setattr(launching, "_run", choose_the_first_experts)
    monkeypatch.setattr(Guard, "_check", lambda *_: None)
    monkeypatch.setattr("draftwood.kernels.cuda.autotune.error_of", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _=None: None)
    request.getfixturevalue("gpu")
    with simulated_gpu.seeing_the_gpu():
        yield


def test_doctor_prints_measured_beside_estimated(on_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("draftwood.launch.cli.doctor.machine.describe_machine", list)
    monkeypatch.setattr("draftwood.launch.cli.doctor.trials._STEPS", 1)
    monkeypatch.setattr("draftwood.launch.cli.doctor.trials._ANSWER", 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = write_model(tmp_path, num_hidden_layers=1, num_attention_heads=2)
    status = run_command("doctor", "--model", model, "--executor", "local", "--device", "cuda")
    out = capsys.readouterr().out
    assert IS_SIMULATED or status == 0, out
    alone, in_engine = map(float, re.findall(r": [\d.]+ ms measured, ([\d.]+) ms estimated", out))
    assert 0 < alone < in_engine


@simulated_only
@pytest.mark.parametrize(("name", "rated", "verdict"), [("Qwen3.5", 1e9, "meets"), ("Kimi", 1e10, "misses")])
def test_the_benchmark_gives_each_products_share_of_the_bandwidth(name, rated, verdict, on_gpu, monkeypatch, capsys):
    def seconds_of(calls, device, own=gpu_rank.seconds_of):
        own(calls, device)  # They have to be fit for a graph.
        return 10e-6

    (config, _), settings = gpu_rank.MODELS[name], {"CONTEXT": 32, "PROMPT": 16, "REPEATS": 1, "LARGE_BYTES": 1e4}
    settings |= {"MODELS": {name: (config | {"text_config": config["text_config"] | NARROWER[name]}, None)}}
    settings |= {"STEPS": [(1, 1), (2, 4)], "STEPS_BY_KERNEL": [(1, 1)], "seconds_of": seconds_of}
    for setting, value in (settings | {"DRAFTER": gpu_rank.replace(gpu_rank.DRAFTER, tree_size=4)}).items():
        monkeypatch.setattr(gpu_rank, setting, value)
    facts = vars(torch.cuda.get_device_properties()) | {"multi_processor_count": 100, "memory_bus_width": 4}
    facts = types.SimpleNamespace(**facts, memory_clock_rate=rated / 1e3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _=None: facts)

    assert gpu_rank.main([name]) == 0
    out = capsys.readouterr().out
    assert f"with 4 of {name}'s 4 layers" in out and f"which {verdict} the target of 70%" in out
    assert len(re.findall(r"^\| [12] \| [14] (\| [\d.]+ ){4}\| \d+% \|$", out, re.M)) == 2
    head, width = 512 // 8 * 128, 3 * 256 // 8 * 128  # The weights in a rank's part of the head, and of an expert.
    for operation, size in ("linear . 64 x 128", 2 * head), ("mix_experts", 2 * width * (1 / 2 + 1 / 16) + 2 * width):
        share = re.search(rf"^\| {operation} .* 10.0 \| [\d.]+ \| (\d+)% \|$", out, re.M)[1]
        assert int(share) == pytest.approx(100 * size / 10e-6 / rated, rel=0.01, abs=0.5)


@simulated_only
def test_the_benchmark_leaves_out_the_layers_that_have_no_room():
    kimi = gpu_rank.resolved_config_of("Kimi").target
    counts = [gpu_rank.layers_that_fit(kimi, gib << 30) for gib in (95, 48, 8)]
    assert counts[0] == 61 and 28 <= counts[1] <= 32 and counts[2] < 1  # A rank's part of a layer has 1.2 GB.


@simulated_only
def test_the_benchmark_needs_no_ray_and_says_that_it_needs_a_gpu():
    absent = ["ray", "vllm", "xgrammar", "llguidance", "outlines_core", "uvicorn", "starlette", "pytest"]
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
    script += "import draftwood.launch.cli.generate, draftwood.launch.batch.job; "  # Such a machine runs these too.
    script += "runpy.run_module('benchmarks.gpu_rank', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, "Kimi"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("This needs an NVIDIA GPU"), done.stderr
