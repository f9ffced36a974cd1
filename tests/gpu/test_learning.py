"""Learning while serving, in the configuration of a GPU."""

import contextlib

import pytest
import torch

from draftwood.drafters.learning import learner
from tests.gpu.test_serving import LOADED_DICE, SMOOTH, TREE
from tests.support.engines import accepted, wait_until
from tests.support.models.checkpoints import random_prompts, write_model
from tests.support.models.oracles import write_random_drafter
from tests.support.simulated_gpu import seeing_the_gpu


@pytest.mark.parametrize("origin", [None, "DSPARK"] if torch.cuda.is_available() else [None])
def test_graphs_go_on_drafting_after_an_update(serve, tmp_path, monkeypatch, origin):
    """Any weights are adopted, since a few interpreted tokens teach nothing."""
    place = contextlib.nullcontext if torch.cuda.is_available() else seeing_the_gpu
    run = learner.Learner.run

    def placed(self):
        with place():
            run(self)

    monkeypatch.setattr(learner.Learner, "run", placed)
    monkeypatch.setattr("draftwood.drafters.learning.drafter.BUFFER_BYTES", {"cuda": 1 << 22})
    monkeypatch.setattr("draftwood.drafters.learning.choice._MOST_BATCH_TOKENS", 4)
    monkeypatch.setattr("draftwood.drafters.learning.buffer._HELD_OUT_SHARE", 2)
    monkeypatch.setattr("draftwood.drafters.training.warm_start._SAMPLE_TOKENS", 300)
    for name, value in {"LEAST_STEPS": 2, "MOST_STEPS": 20, "LEAST_HELD_OUT": 1, "_LEAST_GAIN": 0}.items():
        monkeypatch.setattr(learner, name, value)
    path = origin and write_random_drafter(tmp_path / "origin", origin)
    settings = {"speculative_draft_model_path": path, "speculative_num_draft_tokens": TREE["tree_size"]}
    model = write_model(tmp_path / "target", **SMOOTH)
    with serve(model, speculative_algorithm="auto", speculative_learn=tmp_path / "learned", **settings) as engine:
        engine.generate(random_prompts([3, 4, 5, 6, 7]), max_tokens=5, **LOADED_DICE)
        wait_until(lambda: (stats := engine.stats()["learning"])["adopted"] or stats["problem"], 300)
        assert accepted(engine.generate(random_prompts([8, 9]), max_tokens=5, **LOADED_DICE)) > 0
        assert engine.stats()["learning"]["problem"] is None
