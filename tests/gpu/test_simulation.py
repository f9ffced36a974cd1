"""The simulated GPU refuses what it should, and what it shows of the engine's graphs."""

import gc
import subprocess
import sys

import pytest
import torch

from draftwood.kernels.cuda import norms
from draftwood.kernels.graphs import Graph
from draftwood.kernels.interface import Norm
from tests.support.models.checkpoints import write_model
from tests.support.simulated_gpu import GPU, DeviceError, seeing_the_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@pytest.fixture
def x(gpu):
    with seeing_the_gpu(), torch.inference_mode():
        yield torch.ones(2, 4, device=GPU)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[0] + torch.ones(4),
        lambda x: torch.ones(4)[x[0].long()],
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: (x * 2).numpy(),
        lambda x: norms.normalize(x, Norm(torch.ones(4), 1e-6)),
    ],
)
def test_it_refuses_to_mix_the_host_and_the_device(x, mistake):
    with pytest.raises(DeviceError):
        mistake(x)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[[1, 0]],
        lambda x: x.copy_(torch.ones(2, 4)),
        lambda x: torch.tensor([1], device=x.device),
    ],
)
def test_it_refuses_to_wait_for_the_device_in_a_graph(x, read):
    read(x)
    with pytest.raises(DeviceError, match="inside a graph's region"):
        Graph(lambda: [read(x)], GPU)


@pytest.mark.quick
def test_a_graph_keeps_its_addresses_and_its_numbers(x):
    factors = [2]
    graph = Graph(lambda: [x * factors[0] + torch.arange(4, device=GPU)], GPU)
    factors[0] = 100
    x.fill_(3)
    assert graph.replay()[0].tolist() == [[6, 7, 8, 9]] * 2


def test_a_graph_in_a_callers_cycle_is_not_collected_during_a_capture(x):
    gc.collect()  # So that the cycle is still young when the collector next looks.
    cycles = [[Graph(lambda: [x + 1], GPU)]]
    cycles[0].append(cycles[0])
    calls = []

    def litter():
        if calls:  # The capture.
            cycles.clear()
            calls.extend([] for _ in range(300_000))
        calls.append(None)
        return [x + 2]

    assert Graph(litter, GPU).replay()[0][0, 0].item() == 3


def test_an_engines_graphs_go_with_it_without_the_collector(serve, tmp_path):
    model = write_model(tmp_path, num_hidden_layers=1, num_attention_heads=2)
    gc.collect()
    gc.disable()
    try:
        with serve(model, speculative_draft_model_path=model, speculative_num_draft_tokens=2):
            assert any(type(each) is Graph for each in gc.get_objects())
        assert not any(type(each) is Graph for each in gc.get_objects())
    finally:
        gc.enable()


def test_the_runner_fails_without_a_gpu(tmp_path):
    done = subprocess.run([sys.executable, "-m", "tests.gpu", "--report", tmp_path / "report"], capture_output=True)
    assert done.returncode == 1 and b"There is no GPU to test." in done.stderr
