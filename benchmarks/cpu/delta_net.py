"""Qwen3.5-0.8B's shapes with dummy weights, against the memory's speed: python -m benchmarks.cpu.delta_net"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import draftwood
from benchmarks.common import ROUNDS
from benchmarks.cpu.bandwidth import make_reader
from draftwood.core.config import EngineConfig

CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# Each of 18 DeltaNet layers has a float32 matrix for each head, and the last three inputs of its convolution.
STATE_BYTES = 18 * 4 * (16 * 128 * 128 + 3 * 3 * 16 * 128)
_PROMPT, _ANSWER = 512, 48


def speeds(engine, prompt):
    """Tokens a second, of the prompt and then of the answer."""
    began, arrivals = time.perf_counter(), []
    for delta in engine.stream(prompt, max_tokens=_ANSWER, temperature=0, ignore_eos=True):
        arrivals += [time.perf_counter()] * len(delta.token_ids)
    return len(prompt) / (arrivals[0] - began), (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", default=argparse.SUPPRESS)
    settings = vars(parser.parse_args()) | {"load_format": "dummy", "tokenizer_path": EngineConfig.model}
    settings |= {"speculative_algorithm": "NONE", "cpu_threads": 2, "disable_radix_cache": True}
    read, prompt = make_reader(), random.Random(0).choices(range(1000), k=_PROMPT)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with draftwood.Engine(model=folder, **settings) as engine:
            weights = engine.stats()["processes"][1]["weight_bytes"]
            rounds = [(read(), *speeds(engine, prompt)) for _ in range(ROUNDS)]
    bandwidth, prefill, decode = map(statistics.median, zip(*rounds, strict=True))
    limit = bandwidth / (weights + STATE_BYTES)
    print(f"A token reads {weights / 1e6:.0f} MB of weights and {STATE_BYTES / 1e6:.0f} MB of states.")
    print(f"Memory reads {bandwidth / 1e9:.1f} GB/s, which allows {limit:.1f} tokens/s.")
    print(f"Plain decoding: {decode:.1f} tokens/s, {decode / limit:.0%} of that.")
    print(f"A prompt of {_PROMPT}: {prefill:.0f} tokens/s, {prefill / limit:.1f}x that.")
