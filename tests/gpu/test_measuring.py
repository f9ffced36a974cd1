"""The commands that put a GPU's times beside the cost model's. On the simulated one, the times mean nothing."""

import contextlib
import re

import pytest
import torch

from tests.support.engines import run_command
from tests.support.models.checkpoints import write_model
from tests.support.simulated_gpu import seeing_the_gpu


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """For a command that uses the GPU on its own thread."""
    with contextlib.nullcontext() if torch.cuda.is_available() else seeing_the_gpu():
        if not torch.cuda.is_available():
            monkeypatch.setattr(torch.cuda, "synchronize", lambda _=None: None)
        yield


def test_doctor_prints_measured_beside_estimated(on_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("draftwood.launch.cli.doctor.machine.describe_machine", list)
    monkeypatch.setattr("draftwood.launch.cli.doctor.trials._STEPS", 1)
    monkeypatch.setattr("draftwood.launch.cli.doctor.trials._ANSWER", 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    model = write_model(tmp_path, num_hidden_layers=1, num_attention_heads=2)
    status = run_command("doctor", "--model", model, "--executor", "local", "--device", "cuda")
    out = capsys.readouterr().out
    assert status == 0, out
    alone, in_engine = map(float, re.findall(r": [\d.]+ ms measured, ([\d.]+) ms estimated", out))
    assert 0 < alone < in_engine
