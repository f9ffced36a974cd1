import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftwood import EngineConfig
from draftwood.drafters.training import distillation
from draftwood.drafters.training.data import Batches, split
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recordings
from draftwood.drafters.training.student import Labels
from draftwood.launch.cli.offline import Offline
from draftwood.models.loading.checkpoint import Checkpoint
from tests.support.drafting import load_drafter, propose, rounds
from tests.support.engines import start, step_clock
from tests.support.models.checkpoints import oracle, write_model
from tests.support.models.oracles import DFlashOracle, Eagle3Oracle

QUICK = ["--max-tokens", 20, "--record-minutes", 5, "--minutes", 5.001]


def read(folder, name):
    return json.loads((Path(folder) / name).read_text())


def recorded(folder, model):
    return Recordings.open(Path(folder) / "recordings", Checkpoint.locate(model).identity(), ())


def checked_recordings(folder, model):
    """Their hidden states are those of transformers."""
    recordings = recorded(folder, model)
    found = [recordings.load(path, recordings.taps[:-1]) for path in recordings.paths()]
    for each in found:
        states = oracle(model)(each.tokens[None, :-1], output_hidden_states=True).hidden_states
        expected = torch.stack([states[tap][0] for tap in recordings.taps[:-1]], dim=1)
        torch.testing.assert_close(each.hidden.float(), expected, atol=1e-2, rtol=1e-2)
    return found


def published(folder, model):
    """The oracle, with the checkpoint loaded strictly."""
    config, tensors = read(folder, "config.json"), load_file(Path(folder) / "model.safetensors")
    if "dflash_config" in config:
        expected = DFlashOracle(config, model)
    else:
        expected = Eagle3Oracle(config)
        tensors["embed_tokens.weight"] = oracle(model).get_input_embeddings().weight
    expected.model.load_state_dict(tensors)
    return expected


def test_recordings_hold_transformers_hidden_states_even_after_a_prefix_hit(draftwood, tiny_chat, tmp_path):
    system = {"role": "system", "content": "Be brief. " * 5}
    lines = [{"custom_id": text, "body": {"messages": [system, {"role": "user", "content": text}]}} for text in "abc"]
    lines += [
        {"prompt": "Once upon", "regex": "[a-z]{9}"},
        {"prompt": "x" * 300},
        {"nothing": 1},
        {"prompt": ["d" * 30, "e" * 30]},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--prompts", tmp_path / "in", "--output", tmp_path / "out", "--dtype", "float32", *QUICK]
    status, _, err = draftwood(
        "distill", "--algorithm", "dflash", *flags, "--max-running-requests", 1, "--grammar-backend", "llguidance"
    )
    assert status == 0 and "line 5: This model's maximum context" in err and "Skipping line 6" in err

    found = checked_recordings(tmp_path / "out", tiny_chat)
    assert len(found) == 6 and min(len(each.tokens) for each in found) == 18


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_latent_cache_stays_whole_while_it_is_recorded(draftwood, prompt_file, tmp_path):
    model = write_model(tmp_path / "model", "deepseek_v3", tokenizer=True)
    flags = ["--model", model, "--executor", "ray", "--tp-size", 2, "--dcp-size", 2, "--dtype", "float32", *QUICK]
    (tmp_path / "in").write_text("\n".join(prompt_file.read_text().splitlines()[:6]))
    flags += ["--prompts", tmp_path / "in", "--output", tmp_path / "out"]
    status, _, err = draftwood("distill", "--algorithm", "dflash", *flags)
    assert status == 0 and "--dcp-size 2 has no effect, since recording" in err and "--dcp-size asks" not in err, err
    assert len(checked_recordings(tmp_path / "out", model)) == 6


def test_specforge_loads_what_is_written(tiny_chat, distilled):
    expected, (spec, drafter) = published(distilled["EAGLE3"], tiny_chat), load_drafter(tiny_chat, distilled["EAGLE3"])
    requests, hidden, _ = next(rounds(spec, drafter))
    for request, branch, _, logits in propose(drafter, requests, 3)[1]:
        wanted = expected.logits(request.tokens, hidden[request.id], branch)
        torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=1e-3)
    assert expected.model.t2d.nonzero()[:, 0].equal(expected.model.d2t + torch.arange(200))


@pytest.mark.parametrize("algorithm", ["EAGLE3", "DFLASH", "DSPARK"])
def test_what_trains_is_what_the_oracle_runs(tiny_chat, distilled, algorithm, monkeypatch):
    """Every row of logits in a loss equals one of the oracle's, which reads the published weights."""
    folder, recordings = Path(distilled[algorithm]), recorded(Path(distilled[algorithm]).parent, tiny_chat)
    recipe = Recipe(**(stored := read(folder, "report.json")["recipe"]) | {"taps": tuple(stored["taps"])})
    target, paths = Offline(EngineConfig(model=tiny_chat)).target, recordings.paths()
    student = distillation.Distillation(
        recipe, target, recordings, paths, torch.device("cpu"), folder / "training.pt"
    ).student
    seen, score = [], Labels.score
    monkeypatch.setattr(Labels, "score", lambda *given: seen.append(given[1].log_softmax(1)) or score(*given))
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)  # Every chain goes on.
    batches = Batches(recordings.texts(paths, (*recipe.taps, 3)), 48, None, 0)
    pack = next(batches.on(torch.device("cpu")))
    student.loss(pack, labels := student.label(pack))

    expected, wanted = published(folder, tiny_chat), []
    for anchor in (labels.rows >= 0).nonzero()[:, 0].tolist():
        first = anchor - pack.positions[anchor]
        tokens, hidden = pack.tokens[first : anchor + 1].tolist(), pack.taps[first:anchor].float().unflatten(1, (3, -1))
        if algorithm == "DFLASH":
            wanted += expected.logits(tokens, hidden)[1:]
        elif algorithm == "DSPARK":
            above = pack.tokens[None, anchor : anchor + recipe.depth]
            x = expected.block(tokens, hidden)[:, : above.shape[1]]
            wanted += expected.model.apply_logits_head(
                expected.target.lm_head(x), prev_token_ids=above, hidden_states=x
            )[0]
        else:
            drafts = pack.tokens[anchor + 1 :].tolist()
            wanted += [expected.logits(tokens, hidden, drafts[:depth]) for depth in range(recipe.depth)]
    rows = torch.cat(seen).detach()
    assert len(pack.lengths) > 1 and len(rows) > 100
    assert torch.cdist(rows, torch.stack(wanted).log_softmax(1), p=torch.inf).min(1).values.max() < 0.2  # bfloat16


@pytest.mark.parametrize(
    ("algorithm", "serves"), [("EAGLE3", "EAGLE3"), ("DFLASH", "DDTREE"), ("DFLASH", "DFLASH"), ("DSPARK", "DSPARK")]
)
def test_the_report_is_what_an_engine_achieves(tiny_chat, distilled, algorithm, serves):
    recordings = recorded(Path(distilled[algorithm]).parent, tiny_chat)
    held_out = [recordings.load(path, ()) for path in split(recordings)[1]]
    settings = {"speculative_algorithm": serves, "speculative_num_draft_tokens": 16}
    steps = tokens = 0
    with start(tiny_chat, speculative_draft_model_path=distilled[algorithm], **settings) as engine:
        for each in held_out:
            prompt, answer = each.tokens[: each.num_prompt_tokens].tolist(), each.tokens[each.num_prompt_tokens :]
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(
                    "draftwood.cluster.requests.input_processor.choice_seed",
                    lambda *_, seed=each.sampling.noise_seed: seed,
                )
                result = engine.generate(prompt, temperature=0.5, max_tokens=len(answer))
            assert result.token_ids == answer.tolist()
            steps, tokens = steps + result.speculation.steps, tokens + result.speculation.emitted
    reported = read(distilled[algorithm], "report.json")["held_out"][serves]
    assert reported["answers"] == len(held_out) > 1
    assert reported["accept_length"] == pytest.approx(tokens / steps, rel=0.05) and tokens / steps > 1.1


def test_an_interrupted_run_goes_on_where_it_stopped(draftwood, prompt_file, tmp_path, monkeypatch):
    (tmp_path / "in").write_text("\n".join(prompt_file.read_text().splitlines()[:8]))
    flags = ["--algorithm", "EAGLE3", "--prompts", tmp_path / "in", "--output", tmp_path / "out", *QUICK]
    monkeypatch.setattr(distillation, "SAVING_SECONDS", 2)
    flags += ["--minutes", 5.1, "--batch-tokens", 10, "--compact"]
    run = distillation.Distillation.run

    def interrupted(self, seconds):
        yield from (progress for progress, _ in zip(run(self, seconds), range(2), strict=False))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, step_clock():
        patch.setattr(distillation.Distillation, "run", interrupted)
        assert draftwood("distill", *flags)[0] == 130
    state = torch.load(tmp_path / "out/training.pt")
    assert state["progress"]["steps"] == 2 and not (tmp_path / "out/config.json").exists()

    status, _, err = draftwood("distill", *flags, "--mlp-width", 32)
    assert status == 2 and "trained with mlp_width 84, not 32" in err
    with step_clock() as clock:
        status, out, err = draftwood("distill", *flags)
    assert clock.monotonic() == 5, "four more steps"
    assert status == 0 and "accept length" in out and "Recording" not in err
    assert torch.load(tmp_path / "out/training.pt")["optimizer"]["state"][0]["step"] == 6
    assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")


def test_changed_weights_are_not_mistaken_for_the_recorded_ones(draftwood, tiny_chat, prompt_file, tmp_path):
    model = shutil.copytree(tiny_chat, tmp_path / "model")
    flags = ["--algorithm", "EAGLE3", "--model", model, "--prompts", prompt_file, "--max-prompt-chars", 9, *QUICK]
    assert draftwood("distill", *flags, "--output", tmp_path / "a")[0] == 0
    os.utime(next(model.glob("*.safetensors")), (4e9, 4e9))
    for more in ["--output", tmp_path / "a"], ["--output", tmp_path / "b", "--recordings", tmp_path / "a/recordings"]:
        status, _, err = draftwood("distill", *flags, *more)
        assert status == 2 and f"{model}@" in err


def test_recording_ends_with_its_time(draftwood, tiny_chat, tmp_path):
    (tmp_path / "in").write_text("\n".join(json.dumps({"prompt": str(number)}) for number in range(20_000)))
    flags = ["--prompts", tmp_path / "in", "--output", tmp_path / "out", "--max-running-requests", 4]
    assert draftwood("distill", "--algorithm", "EAGLE3", *flags, "--record-minutes", 0.03, "--minutes", 0.031)[0] == 0
    assert 2 <= len(recorded(tmp_path / "out", tiny_chat).paths()) < 20_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 0], "No time is left"),
        (["--minutes", "nan"], "not a number of 0 or more"),
        (["--prompts", "absent"], "Cannot read the file absent"),
        (["--max-prompt-chars", 1], "no usable prompt"),
        (["--layers", 2], "one layer"),
        (["--speculative-target-layer-ids", "0,1,9"], "output of layer 9"),
        (["--output", "MODEL"], "already holds a model"),
        (["--recordings", "MODEL"], "something other than recordings"),
    ],
)
def test_a_mistake_is_found_before_any_weights_load(draftwood, tiny_chat, prompt_file, tmp_path, flags, message):
    flags = [tiny_chat if flag == "MODEL" else flag for flag in flags]
    status, _, err = draftwood(
        "distill", "--algorithm", "EAGLE3", "--prompts", prompt_file, "--output", tmp_path, *flags
    )
    assert status == 2 and message in err and "Loading" not in err
