"""Skipped where there is no GPU."""

import pytest
import torch

from tests.support.checkpoints import FAMILIES, oracle_greedy, random_prompts
from tests.support.engines import accepted, start, tokens_of


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("executor", "tp_size"), [("local", 1), ("ray", 1), ("ray", 2)])
def test_greedy_tokens_equal_transformers(families, family, executor, tp_size):
    if torch.cuda.device_count() < tp_size:
        pytest.skip(f"needs {tp_size} GPU{'s' * (tp_size > 1)}")
    model, prompts = families[family], random_prompts([1, 17, 70])
    settings = {"executor": executor, "tp_size": tp_size, "max_total_tokens": 1024}
    with start(model, device="cuda", speculative_draft_model_path=model, **settings) as engine:
        results = engine.generate(prompts, max_tokens=24, temperature=0)
    assert tokens_of(results) == [oracle_greedy(model, prompt, 24) for prompt in prompts]
    assert accepted(results) > 0
