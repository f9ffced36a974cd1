"""lm-eval scores a model through the server as it does through transformers."""

import pytest

from tests.support.engines import start
from tests.support.harness import evaluate, write_task
from tests.support.models.checkpoints import write_model
from tests.support.servers import serving


@pytest.mark.slow
def test_local_completions_agrees_with_the_transformers_back_end(tmp_path):
    model = write_model(tmp_path / "model", tokenizer=True, max_position_embeddings=512)
    write_task(tmp_path)
    with start(model, chunked_prefill_size=100) as engine, serving(engine) as server:
        arguments = f"model={model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        scores, likelihoods, are_greedy = evaluate(tmp_path, "local-completions", arguments)
    expected = evaluate(tmp_path, "hf", f"pretrained={model},dtype=float32")
    assert len(likelihoods) == 36
    assert (scores, likelihoods, are_greedy) == (expected[0], pytest.approx(expected[1], abs=0.02), expected[2])
