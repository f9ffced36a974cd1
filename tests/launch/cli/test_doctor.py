import json
import re
import shutil

import pytest
import torch

from draftwood.kernels import driver
from draftwood.launch.cli.doctor.machine import describe_machine
from tests.support.models.checkpoints import DEFAULT


def firsts(out):
    return [float(first) for first in re.findall(r"Agreement by depth: ([\d.]+) [\d.]+", out)]


@pytest.mark.download
def test_it_tells_a_wrong_numbering_from_a_fitting_drafter(draftwood, tmp_path):
    questions = ["How is tea made?", "Add 12 and 30, step by step.", "Name three rivers.", "What is a compiler?"]
    (tmp_path / "in").write_text(json.dumps([{"turns": [text]} for text in questions]))
    flags = ["--model", DEFAULT, "--prompts", tmp_path / "in", "--max-tokens", 32, "--speculative-algorithm", "EAGLE3"]
    status, out, _ = draftwood("doctor", *flags)
    assert status == 0 and "The drafter fits" in out
    right = firsts(out)[0]

    ids = re.search(r"outputs of layers (\S+)", out)[1]
    shifted = ",".join(str(int(layer) + 1) for layer in ids.split(","))
    status, out, _ = draftwood("doctor", *flags, "--speculative-target-layer-ids", shifted)
    assert status == 0 and f"other numbering is better: use --speculative-target-layer-ids={ids}" in out
    assert 2 * firsts(out)[0] < firsts(out)[1] == right


def test_it_says_when_a_drafter_is_poor(draftwood, distilled, prompt_file):
    flags = ["--speculative-draft-model-path", distilled["DFLASH"], "--prompts", prompt_file, "--temperature", 0]
    status, out, _ = draftwood("doctor", *flags, "--max-tokens", 20, "--load-format", "dummy")
    assert status == 0 and "On 16 answers" in out and "seldom agrees" in out


def test_it_needs_no_prompts_and_no_draft_model(draftwood, prompt_file):
    status, out, err = draftwood("doctor")
    assert status == 0 and "Drafter: NGRAM" in out and "Loading" not in err and "All is well" in out
    assert re.search(r"\n  attention +\d+  ", out) and re.search(r"\n  DeltaNet +unused", out) and "64 tokens in" in out
    status, out, _ = draftwood("doctor", "--prompts", prompt_file, "--num-prompts", 2)
    assert status == 0 and out.count("Agreement by depth") == 1


def test_a_model_agrees_with_itself(draftwood, tiny_chat, tmp_path):
    (tmp_path / "in").write_text(json.dumps([{"turns": ["The same beginning, " * 2 + end]} for end in "abc"]))
    flags = ["--speculative-draft-model-path", tiny_chat, "--prompts", tmp_path / "in", "--temperature", 0.8]
    status, out, _ = draftwood("doctor", *flags, "--max-tokens", 40, "--dtype", "float32", "--disable-light-drafter")
    assert status == 0 and "by depth:" + " 1.00" * 7 + "\n" in out


def test_it_reports_a_wrong_kernel_and_an_engine_that_does_not_start(draftwood, monkeypatch):
    monkeypatch.setattr("draftwood.launch.cli.doctor.trials.errors", lambda _: {"linear": 0.5})
    status, out, _ = draftwood("doctor", "--mem-fraction-static", 1e-9)
    assert status == 1 and re.search(r"linear +\d+  5.0e-01", out) and "Failed: The weights leave no room" in out


def test_hidden_states_that_never_reach_the_drafter_are_a_fault(draftwood, monkeypatch):
    monkeypatch.setattr("draftwood.drafters.dflash.drafter.DFlashDrafter.ingest", lambda *_: 1 / 0)
    status, out, _ = draftwood("doctor")
    assert status == 1 and "accept length 1.0" in out


def test_it_names_a_driver_that_is_too_old_for_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 8))
    assert "supports CUDA 12.8, and this torch is built for 13.0" in [*describe_machine()][-1]


def test_it_fetches_no_weights_to_look_at_an_mtp_head(draftwood, releases, tmp_path):
    model = shutil.copytree(releases["qwen3_5"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    status, out, _ = draftwood("doctor", "--model", model)
    assert status == 0 and "Drafter: MTP, which is checked only with --prompts" in out
