"""A drafter that learns while it serves."""

import itertools
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from draftwood import ConfigError, Speculation
from draftwood.cluster.speculation.budget import BudgetPolicy
from draftwood.drafters.learning import learner
from draftwood.drafters.training.trainer import Trainer
from tests.support.engines import accepted, processes_of, start, tokens_of, wait_until
from tests.support.models.oracles import write_random_drafter

FIELDS = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
SYSTEM = "Every request begins with these words. "
NEW = [f"{SYSTEM}new {number}" for number in range(16)]
RECORDS = {"learning.json", "learning.lock"}
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("draftwood.drafters.training.warm_start._SAMPLE_TOKENS", 2000)
    monkeypatch.setattr("draftwood.workers.draft.loop.usable_cores", lambda: 1)
    monkeypatch.setattr("draftwood.cluster.executor.worker_group._HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(learner, "MOST_STEPS", 30)
    monkeypatch.setattr(learner, "LEAST_HELD_OUT", 200)


def learning(model, folder, **settings):
    return start(model, **{"speculative_algorithm": "auto", "speculative_learn": folder} | settings)


def traffic(engine, count=96):
    engine.generate([f"{SYSTEM}{next(NUMBERS)}" for _ in range(count)], **FIELDS)
    engine.generate("An answer is taken in with the next step.", max_tokens=3)


def await_update(engine, key="adopted", count=1):
    def found():
        stats = engine.stats()["learning"]
        assert stats["problem"] is None, stats["problem"]
        return stats[key] >= count

    wait_until(found, 120)
    return engine.stats()["learning"]


def accept_length(results):
    return sum((result.speculation for result in results), Speculation()).accept_length


@pytest.fixture(scope="module")
def plain(tiny_chat):
    with start(tiny_chat) as engine:
        return tokens_of(engine.generate(NEW, **FIELDS))


@pytest.mark.parametrize("origin", [None, "DSPARK", "DFLASH", "latent EAGLE3"])
def test_it_accepts_more_gives_the_same_answers_and_outlives_the_engine(
    tiny_chat, tmp_path, plain, origin, monkeypatch
):
    monkeypatch.setattr(learner, "TUNING_SHARE", 10)  # These origins are random, and far from any use.
    folder = tmp_path / "learned"
    settings = {"speculative_draft_model_path": write_random_drafter(tmp_path / "a", origin)} if origin else {}
    with learning(tiny_chat, folder, **settings) as engine:
        before = engine.generate(NEW, **FIELDS)
        engine.flush_cache()  # So that it cannot train on those.
        traffic(engine)
        stats = await_update(engine)
        after = engine.generate(NEW, **FIELDS)
    assert tokens_of(before) == tokens_of(after) == plain and accept_length(after) > 1.15 * accept_length(before)
    first = stats["latest"][0]
    assert first["adopted"] and first["accept_length"] > first["previous_accept_length"] >= 1
    assert {each.name for each in folder.iterdir()} == {"config.json", "model.safetensors", *RECORDS}
    assert folder.stat().st_mode & 0o077 == 0

    with (
        learning(tiny_chat, folder, **settings) as resumed,
        start(tiny_chat, speculative_draft_model_path=folder) as other,
    ):
        assert resumed.stats()["learning"]["latest"][0] == first and other.stats()["learning"] is None
        results = [engine.generate(NEW, **FIELDS) for engine in (resumed, other)]
    assert accepted(results[0]) == accepted(results[1]) > 0.9 * accepted(after) and tokens_of(results[0]) == plain
    with pytest.raises(ConfigError, match="was learned from"):
        learning(tiny_chat, folder, speculative_draft_model_path=write_random_drafter(tmp_path / "b", "EAGLE3"))


def test_it_learns_while_drafting_does_not_pay(tiny_chat, tmp_path, monkeypatch):
    monkeypatch.setattr(BudgetPolicy, "decide", lambda *_: None)
    with learning(tiny_chat, tmp_path, speculative_fixed_budget=False, disable_ngram_merge=False) as engine:
        traffic(engine)
        first = await_update(engine)["latest"][0]
        assert accepted(engine.generate(NEW, **FIELDS)) == 0
        samples = [sample for family in text_string_to_metric_families(engine.metrics()) for sample in family.samples]
    found = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert found["draftwood_drafter_updates_total", "adopted"] >= 1
    assert found["draftwood_held_out_accept_length", "new"] > first["previous_accept_length"]


def test_a_replica_without_traffic_takes_over_what_another_has_learned(tiny_chat, tmp_path, plain):
    with learning(tiny_chat, tmp_path) as quiet:
        before = quiet.generate(NEW, **FIELDS)
        with learning(tiny_chat, tmp_path) as busy:
            traffic(busy)
            await_update(busy)
        quiet.generate("It looks whenever it falls idle.", max_tokens=1)
        await_update(quiet)
        after = quiet.generate(NEW, **FIELDS)
    assert tokens_of(after) == plain and accept_length(after) > 1.15 * accept_length(before)


def test_a_flush_ends_the_round_that_trains_on_its_answers(tiny_chat, tmp_path, monkeypatch):
    steps, step, may_go_on = [], Trainer.step, threading.Event()
    monkeypatch.setattr(Trainer, "step", lambda *given: steps.append(0) or (may_go_on.wait(), step(*given)))
    rounds, run_round = [], learner.Learner._round
    monkeypatch.setattr(learner.Learner, "_round", lambda *given: rounds.append(run_round(*given)))
    with learning(tiny_chat, tmp_path) as engine:
        traffic(engine)
        wait_until(lambda: steps)
        engine.flush_cache()
        engine.generate("The drafter has the flush before this step.", max_tokens=4)
        may_go_on.set()
        wait_until(lambda: rounds)
        assert len(steps) == 1 and engine.stats()["learning"]["updates"] == 0


@pytest.mark.parametrize("command", [["plan"], ["doctor", "--num-prompts", 2, "--max-tokens", 8, "--prompts"]])
def test_other_commands_take_the_setting_and_write_nothing(draftwood, prompt_file, tmp_path, command):
    status, out, err = draftwood(*command, *[prompt_file] * (len(command) > 1), "--speculative-learn", tmp_path / "new")
    assert status == 0 and "EAGLE3" in out and not (tmp_path / "new").exists(), err


def test_training_stands_still_while_a_request_runs(tiny_chat, tmp_path, plain, monkeypatch):
    steps, step, may_go_on = [], Trainer.step, threading.Event()

    def counted(*given):
        steps.append("began")
        may_go_on.wait()
        steps.append(step(*given))

    monkeypatch.setattr(Trainer, "step", counted)
    with learning(tiny_chat, tmp_path) as engine:
        traffic(engine)
        wait_until(lambda: steps)
        stream = engine.stream("A", **FIELDS | {"max_tokens": 250})
        next(stream)
        may_go_on.set()
        for _ in itertools.islice(stream, 60):
            assert steps == ["began"] or not engine.stats()["running"]
        list(stream)
        pauses = itertools.count(0.2, 0.01)  # They grow, so that a slow machine gets through it too.
        while engine.stats()["learning"]["updates"] == 0:  # Requests now break into every part of a round.
            assert tokens_of(engine.generate(NEW[:2], **FIELDS)) == plain[:2]
            time.sleep(next(pauses))
        assert engine.stats()["learning"]["adopted"] >= 1


def test_worse_weights_never_serve(tiny_chat, distilled, tmp_path, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, pack, rate: step(self, pack, -rate))
    with learning(tiny_chat, tmp_path, speculative_draft_model_path=distilled["EAGLE3"]) as engine:
        before = engine.generate(NEW, **FIELDS)
        traffic(engine)
        stats = await_update(engine, "updates")
        assert accepted(engine.generate(NEW, **FIELDS)) == accepted(before) > 0
    assert stats["adopted"] == 0 and {each.name for each in tmp_path.iterdir()} == RECORDS


def test_training_that_keeps_diverging_ends_and_says_so(tiny_chat, distilled, tmp_path, plain, monkeypatch):
    monkeypatch.setattr(learner, "TUNING_SHARE", float("inf"))
    with learning(tiny_chat, tmp_path, speculative_draft_model_path=distilled["EAGLE3"]) as engine:
        traffic(engine, 200)
        wait_until(lambda: engine.stats()["learning"]["problem"])
        results, stats = engine.generate(NEW, **FIELDS), engine.stats()["learning"]
    assert "diverged in 3 rounds" in stats["problem"] and stats["updates"] == 0
    assert tokens_of(results) == plain and accepted(results) > 0


def test_a_lost_folder_ends_the_learning_and_not_the_drafting(tiny_chat, distilled, tmp_path, plain):
    with learning(tiny_chat, tmp_path / "a", speculative_draft_model_path=distilled["DSPARK"]) as engine:
        shutil.rmtree(tmp_path / "a")
        traffic(engine)
        wait_until(lambda: engine.stats()["learning"]["problem"])
        results = engine.generate(NEW, **FIELDS)
        assert "FileNotFoundError" in engine.stats()["learning"]["problem"]
    assert tokens_of(results) == plain and accepted(results) > 0


def test_a_swap_ends_it_and_one_to_its_folder_goes_on(tiny_chat, distilled, tmp_path, plain):
    with learning(tiny_chat, tmp_path) as engine:
        engine.swap_drafter(str(tmp_path))  # Which holds no drafter yet.
        traffic(engine)
        await_update(engine)
        engine.swap_drafter(distilled["DFLASH"])
        assert engine.stats()["learning"] is None and tokens_of(engine.generate(NEW, **FIELDS)) == plain
        engine.swap_drafter(str(tmp_path))
        updates = engine.stats()["learning"]["updates"]
        traffic(engine)
        await_update(engine, "updates", updates + 1)
        assert tokens_of(results := engine.generate(NEW, **FIELDS)) == plain and accepted(results) > 0
    assert not [thread for thread in threading.enumerate() if thread.name == "draftwood-learner"]


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_on_two_ranks_a_killed_drafter_comes_back_with_what_it_had_learned(tiny_chat, tmp_path, plain):
    with learning(tiny_chat, tmp_path, tp_size=2, cpu_threads=1) as engine:
        before = engine.generate(NEW, **FIELDS)
        engine.flush_cache()
        traffic(engine, 200)
        await_update(engine)
        os.kill(pid := processes_of(engine.stats())["drafter"]["pid"], signal.SIGKILL)
        wait_until(lambda: processes_of(stats := engine.stats())["drafter"]["pid"] != pid and stats["drafting"] == "on")
        after = engine.generate(NEW, **FIELDS)
        assert engine.stats()["learning"]["adopted"] >= 1
    assert tokens_of(after) == plain and accept_length(after) > 1.15 * accept_length(before)
    assert "midlayer.hidden_norm.weight" in load_file(tmp_path / "model.safetensors")


def test_what_cannot_be_learned_or_kept_is_refused(tiny_chat, tiny_draft, releases, tmp_path):
    (tmp_path / "file").write_text("")
    for name, content in ("damaged", "{"), ("later", json.dumps({"format": 2, "origin": None})):
        (tmp_path / name).mkdir()
        (tmp_path / name / "learning.json").write_text(content)
    new = tmp_path / "new"
    for model, folder, settings, message in [
        (tiny_chat, new, {"speculative_algorithm": "NGRAM"}, "cannot train NGRAM"),
        (tiny_chat, new, {"speculative_draft_model_path": tiny_draft}, "a STANDALONE drafter"),
        (tiny_chat, new, {"speculative_draft_model_path": write_random_drafter(tmp_path / "2", "DFlash2")}, "DFlash2"),
        (tiny_chat, new, {"load_format": "dummy"}, "nothing from random weights"),
        (releases["qwen3_5"], new, {}, "MTP head.*EAGLE3"),
        (tiny_chat, tiny_chat, {}, "something other than a learned drafter"),
        (tiny_chat, tmp_path / "file", {}, "Cannot read"),
        (tiny_chat, tmp_path / "damaged", {}, "Cannot read"),
        (tiny_chat, tmp_path / "later", {}, "later Draftwood"),
    ]:
        with pytest.raises(ConfigError, match=message):
            learning(model, folder, **settings)
    assert not new.exists() and not Path(tiny_chat, "learning.json").exists()
