"""Replacing the drafter of an engine that is serving."""

import contextlib
import os
import shutil
import signal
import threading
from unittest import mock

import pytest

from draftwood import ConfigError, EngineConfig
from draftwood.cluster.resolve import resolve
from draftwood.cluster.speculation.swap import Swap, choose_replacement
from draftwood.core.messages.lifecycle import Allocate
from draftwood.drafters.dflash.drafter import DFlashDrafter
from tests.support.engines import assert_drains, processes_of, start, start_on_threads, wait_until
from tests.support.models.checkpoints import random_prompts
from tests.support.models.oracles import DFLASH, save

(PROMPT,) = random_prompts([20])
# Loaded dice, which a random drafter can guess.
FIELDS = {"max_tokens": 120, "seed": 3, "temperature": 1, "logit_bias": {64: 20, 65: 20}, "reuse_answers": False}


@pytest.fixture(scope="module")
def expected(tiny):
    with start(tiny) as engine:
        return engine.generate(PROMPT, **FIELDS).token_ids


@contextlib.contextmanager
def traffic(engine, expected):
    """Streams run all the while, and each must be whole."""
    answers, is_over = [], threading.Event()

    def ask():
        while not is_over.is_set():
            answers.append(None)
            answers[-1] = [token for delta in engine.stream(PROMPT, **FIELDS) for token in delta.token_ids]

    (thread := threading.Thread(target=ask)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    assert answers and all(answer == expected for answer in answers)
    assert_drains(engine)


def origins(engine, expected):
    deltas = list(engine.stream(PROMPT, **FIELDS))
    assert deltas[-1].result.token_ids == expected
    return {origin for delta in deltas for _, origin in delta.pieces} - {"target"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_any_kind_may_follow_any_other_while_streams_go_on(tiny, tiny_draft, random_drafters, expected, ranks):
    paths = random_drafters | {"STANDALONE": tiny_draft, "NGRAM": None}
    settings = {"speculative_algorithm": "NGRAM", "tp_size": ranks}
    with (start if ranks == 1 else start_on_threads)(tiny, **settings) as engine, traffic(engine, expected):
        for name in "DDTREE", "EAGLE3", "STANDALONE", "NGRAM", "DDTREE":
            engine.swap_drafter(path := paths[name])
            assert engine.stats()["drafter"] == {"algorithm": name, "draft_model_path": path}
            assert origins(engine, expected) == {"model" if path else "ngram"}
        assert not any(process["restarts"] for process in engine.stats()["processes"])


def test_it_drafts_as_if_the_engine_had_started_with_it(tiny, random_drafters, tmp_path):
    other = save(tmp_path, DFLASH | {"dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 0]}}, {})
    shutil.copy(f"{random_drafters['DDTREE']}/model.safetensors", other)
    fields = FIELDS | {"logit_bias": dict.fromkeys(range(4), 20), "temperature": 0}
    with start(tiny, speculative_draft_model_path=other) as engine:
        wanted = engine.generate(PROMPT, **fields).speculation
    with start(tiny, speculative_draft_model_path=random_drafters["DDTREE"], disable_radix_cache=True) as engine:
        before = engine.generate(PROMPT, **fields).speculation
        engine.swap_drafter(other)
        assert engine.generate(PROMPT, **fields).speculation == wanted != before and wanted.accepted


def test_a_bad_path_leaves_the_old_one_in_place(tiny, tiny_draft, expected, tmp_path):
    misfit, hollow = save(tmp_path / "misfit", DFLASH | {"vocab_size": 300}, {}), save(tmp_path / "hollow", DFLASH, {})
    problems = {
        str(tmp_path / "absent"): "neither a folder",
        misfit: "300 tokens",
        hollow: "lacks the tensor fc",
    }
    with start(tiny, speculative_draft_model_path=tiny_draft) as engine, traffic(engine, expected):
        for path, problem in problems.items():
            with pytest.raises(ConfigError, match=problem):
                engine.swap_drafter(path)
            assert engine.stats()["drafting"] == "on"
            assert engine.stats()["drafter"]["draft_model_path"] == tiny_draft
            assert origins(engine, expected) == {"model"}
        for algorithm, problem in ("NONE", "set enabled to false"), ("best", "must be one of"):
            with pytest.raises(ConfigError, match=problem):
                engine.swap_drafter(algorithm=algorithm)


@pytest.mark.parametrize("takes_the_ranks", [False, True])
def test_one_that_fails_as_it_starts_is_tried_once(tiny, tiny_draft, random_drafters, expected, takes_the_ranks):
    def fail(*_):
        if takes_the_ranks:
            head = engine._head
            head._loop.call_soon_threadsafe(head._controller._worker_group.ranks[0].end, "ran out of memory.")
        raise MemoryError

    with start(tiny, speculative_draft_model_path=tiny_draft) as engine, traffic(engine, expected):
        problem = "ranks were lost" if takes_the_ranks else "MemoryError"
        with mock.patch.object(DFlashDrafter, "allocate", fail), pytest.raises(ConfigError, match=problem):
            engine.swap_drafter(random_drafters["DDTREE"])
        wait_until(lambda: engine.stats()["drafting"] == "on")
        assert engine.stats()["drafter"]["algorithm"] == "STANDALONE" and origins(engine, expected) == {"model"}
        assert processes_of(engine.stats())[0]["restarts"] == takes_the_ranks


def test_an_engine_without_a_drafter_says_how_to_start(tiny, tiny_draft):
    with start(tiny) as engine, pytest.raises(ConfigError, match="start it with NGRAM"):
        engine.swap_drafter(tiny_draft)


@pytest.mark.ray
def test_on_ray_the_new_one_outlives_a_restart_of_the_ranks_and_of_itself(tiny, random_drafters, expected):
    with start(tiny, executor="ray", speculative_algorithm="NGRAM") as engine, traffic(engine, expected):
        before = processes_of(engine.stats())
        engine.swap_drafter(random_drafters["DDTREE"])
        after = processes_of(engine.stats())
        assert after[0]["pid"] == before[0]["pid"] and after["drafter"]["pid"] != before["drafter"]["pid"]
        for restarts, victim in enumerate((0, "drafter"), 1):
            assert origins(engine, expected) == {"model"}
            os.kill(processes_of(engine.stats())[victim]["pid"], signal.SIGKILL)
            wait_until(lambda n=restarts: processes_of(engine.stats())["drafter"]["restarts"] == n)
            wait_until(lambda: engine.stats()["drafting"] == "on")
        assert origins(engine, expected) == {"model"}


def test_on_a_gpu_it_must_fit_what_the_ranks_have_set_aside(tiny, tiny_draft, random_drafters, tmp_path):
    def swap(first, second, shares_gpu=True):
        started = resolve(EngineConfig(model=tiny, device="cuda", speculative_draft_model_path=first), gpus=1)
        return choose_replacement(started, Swap(second), Allocate(1000, 0), shares_gpu=shares_gpu)

    dflash, other_taps = (
        random_drafters["DDTREE"],
        DFLASH | {"dflash_config": {"mask_token_id": 7, "target_layer_ids": [1]}},
    )
    assert [swap(dflash, dflash).name, swap(dflash, None).name] == ["DDTREE", "NGRAM"]
    assert swap(dflash, tiny_draft, shares_gpu=False).name == "STANDALONE"
    for first, second, problem in [
        (None, tiny_draft, "no GPU was set aside"),
        (dflash, save(tmp_path / "taps", other_taps, {}), "layers 1, and the GPUs keep those of layers 0,2"),
        (dflash, save(tmp_path / "large", DFLASH | {"num_hidden_layers": 4}, {}), "more of its GPU's memory"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            swap(first, second)
