"""One rank against transformers. Several ranks are in cluster/test_tensor_parallel.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from draftwood.kernels.noise import choice_seed, gumbel, position_key
from tests.support.checkpoints import FAMILIES, SMOL, local_folder, oracle_greedy, oracle_logits, random_prompts
from tests.support.engines import accepted, start, tokens_of

PROMPTS = random_prompts([1, 15, 16, 17, 90])
MARGIN = 0.02  # In logits. Only the float16 cache separates the tuned kernels from float32.


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_tokens_and_logprobs_equal_transformers(families, family, backend):
    with start(families[family], kernel_backend=backend, chunked_prefill_size=23) as engine:
        results = engine.generate(PROMPTS, max_tokens=30, temperature=0, logprobs=True, top_logprobs=4)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.token_ids == oracle_greedy(families[family], prompt, 30)
        expected = oracle_logits(families[family], prompt, result.token_ids).log_softmax(dim=1).topk(4)
        found = torch.tensor([[other.logprob for other in entry.top] for entry in result.logprobs])
        torch.testing.assert_close(found, expected.values, atol=2e-4, rtol=0)
        assert [entry.logprob for entry in result.logprobs] == found[:, 0].tolist()


def test_rope_scaling_is_read_in_its_older_spelling(tiny, tmp_path):
    path = Path(shutil.copytree(tiny, tmp_path / "old")) / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    path.write_text(json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    with start(path.parent) as engine:
        assert engine.generate(PROMPTS[-1], max_tokens=30, temperature=0).token_ids == oracle_greedy(
            tiny, PROMPTS[-1], 30
        )


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_at_the_default_dtype_every_token_is_near_the_float32_best(temperature):
    from transformers import AutoTokenizer

    texts = ["The history of tea begins", "def is_prime(n):", "red, green, blue, red, green,", "Dear Sir or Madam,"]
    prompts = AutoTokenizer.from_pretrained(local_folder(SMOL))(texts).input_ids
    fields = {"max_tokens": 48, "temperature": temperature, "seed": 3, "ignore_eos": True}
    with start(SMOL, dtype="auto", speculative_algorithm="NGRAM") as engine:
        results = engine.generate(prompts, **fields)
        engine.set_speculation(enabled=False)
        alone = [engine.generate(prompt, **fields) for prompt in prompts]
    assert accepted(results) > 0
    assert tokens_of(results) == tokens_of(alone)
    for prompt, result in zip(prompts, results, strict=True):
        scores = oracle_logits(SMOL, prompt, result.token_ids)
        keys = [position_key(choice_seed(3, 0), len(prompt) + index) for index in range(48)]
        scores = scores + temperature * gumbel(torch.tensor(keys), torch.arange(scores.shape[1]))
        assert (scores.amax(dim=1) - scores[range(48), result.token_ids]).max() <= MARGIN
