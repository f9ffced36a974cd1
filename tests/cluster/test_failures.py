"""A lost process ends in a clear error or in plain decoding, never in a hang."""

import json
import os
import shutil
import signal

import psutil
import pytest

from draftwood import ConfigError, EngineError
from tests.support.checkpoints import oracle_greedy
from tests.support.drafters import Scripted
from tests.support.engines import start, wait_until

pytestmark = pytest.mark.usefixtures("ray_cluster")

PROMPT = [1, 2, 3, 1, 2, 3]


def pids(engine):
    return {(process["role"], process["rank"]): process["pid"] for process in engine.stats()["processes"]}


def assert_gone(processes):
    wait_until(lambda: not any(psutil.pid_exists(pid) for pid in processes.values()))


def test_a_killed_controller_fails_its_callers_and_takes_its_workers_along(tiny):
    with start(tiny, executor="ray") as engine:
        processes = pids(engine)
        os.kill(processes["controller", None], signal.SIGKILL)
        with pytest.raises(EngineError, match="controller is gone"):
            engine.generate(PROMPT)
        assert_gone(processes)


def test_a_mistake_that_a_worker_finds_arrives_without_a_traceback(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 4}))
    with pytest.raises(ConfigError, match=r"^The checkpoint lacks the tensor model\.layers\.3[^\n]*$"):
        start(path.parent, tp_size=2)


def test_a_drafter_that_raises_is_left_off(tiny, caplog):
    with start(tiny, drafter=Scripted(crashes=True)) as engine:
        assert engine.generate(PROMPT, max_tokens=30, temperature=0).token_ids == oracle_greedy(tiny, PROMPT, 30)
        wait_until(lambda: "ZeroDivisionError: scripted crash" in caplog.text)


def test_late_trees_are_dropped_and_drafting_comes_back(tiny, monkeypatch):
    monkeypatch.setattr("draftwood.workers.feed.DRAFT_DEADLINE_SECONDS", 0.2)
    expected = oracle_greedy(tiny, PROMPT, 30)
    with start(tiny, drafter=Scripted(texts=[PROMPT + expected], stall_seconds=3)) as engine:

        def answer():
            result = engine.generate(PROMPT, max_tokens=30, temperature=0)
            assert result.token_ids == expected
            return result.speculation

        assert answer().drafted == 0
        wait_until(lambda: answer().accepted > 0)
