"""How far rounding moves SmolLM2's next-token distributions: python -m benchmarks.cpu.quality

The text is the model's own conversations, one after another. It is cut into chunks, whose second halves are scored,
as `llama-perplexity` does. So llama.cpp can be scored on the same tokens, against the same float32 model.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

import draftwood
from benchmarks.common import FIELDS, WIDTHS, add_prompt_flags, tasks_of
from draftwood.core.config import EngineConfig, pages_for
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.group import Group
from draftwood.kernels.layout import HOST, RowInput, build_batch
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from draftwood.workers.host import usable_cores

CHUNK = 256
SCORED = range(CHUNK // 2, CHUNK - 1)


def conversations(model, tasks):
    """Token ids [chunks, CHUNK]."""
    tokenizer, tokens = AutoTokenizer.from_pretrained(model), []
    with draftwood.Engine(model=model, executor="local", log_level="warning") as engine:
        for task in tasks:
            prompt = tokenizer.apply_chat_template(task.messages, add_generation_prompt=True, return_dict=False)
            tokens += [*prompt, *engine.generate(prompt, **FIELDS).token_ids]
    return np.array(tokens[: len(tokens) // CHUNK * CHUNK], np.int32).reshape(-1, CHUNK)


def log_probabilities(name, chunks, dtype, quantization):
    spec = ModelSpec.read(Checkpoint.locate(name), dtype, "auto").quantized(quantization)
    model, _ = spec.load(choose_kernels(HOST, spec.dtype, usable_cores(), "auto"), Group())
    model.allocate(pages_for(CHUNK), 0)
    batches = (build_batch([RowInput(range(pages_for(CHUNK)), 0, chunk)], SCORED, HOST) for chunk in chunks)
    return torch.cat([model.forward(batch)[0].log_softmax(dim=1) for batch in batches])


def write_for_llama(path, chunks, exact):
    """As `--kl-divergence-base` reads it. A row has a scale and an offset, and then 16 bits for each token."""
    least = exact.amax(dim=1, keepdim=True) - 16
    heads = torch.cat([torch.full_like(least, 16 / 65535), least], dim=1).numpy().view(np.uint16)
    codes = ((exact - least).clamp(min=0) * (65535 / 16)).round().numpy().astype(np.uint16)
    sizes = np.array([CHUNK, exact.shape[1], len(chunks)], np.int32)
    path.write_bytes(b"_logits_" + sizes.tobytes() + chunks.tobytes() + np.hstack([heads, codes]).tobytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_prompt_flags(parser)
    parser.add_argument("--model", default=EngineConfig.model)
    parser.add_argument("--llama-perplexity", type=Path, help="The program, to score each --gguf with.")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    arguments = parser.parse_args()
    chunks = conversations(arguments.model, tasks_of(arguments))
    exact = log_probabilities(arguments.model, chunks, "float32", "auto")
    print(f"Mean KL divergence from float32, over {len(exact):,} tokens:")
    for quantization in WIDTHS:
        found = log_probabilities(arguments.model, chunks, "auto", quantization)
        print(f"--quantization {quantization}: {(exact.exp() * (exact - found)).sum(dim=1).mean():.6f}")
    with tempfile.TemporaryDirectory() as folder:
        write_for_llama(base := Path(folder, "exact"), chunks, exact)
        for gguf in arguments.gguf:
            command = [arguments.llama_perplexity, "-m", gguf, "-c", str(CHUNK), "--kl-divergence-base", base]
            said = subprocess.run([*command, "--kl-divergence"], capture_output=True, text=True, check=True)
            print(f"{gguf.name}:", re.search(r"Mean +KLD: +(\S+)", said.stdout + said.stderr)[1])


if __name__ == "__main__":
    main()
