"""Decode speed beside transformers' `generate`, in one round: python -m benchmarks.cpu.transformers_generate"""

import time
from pathlib import Path

import torch
import transformers

import draftwood
from benchmarks.common import FIELDS, decode_speed, ours, read_tasks
from tests.support.models.checkpoints import DEFAULT, SMOL, local_folder


class Clock:
    """A streamer. It is given the prompt first."""

    def __init__(self):
        self.chunks = []

    def put(self, tokens):
        self.chunks.append((tokens.numel(), time.perf_counter()))

    def end(self):
        pass


def theirs(task, **settings):
    clock = Clock()
    inputs = tokenizer.apply_chat_template(task.messages, add_generation_prompt=True, return_tensors="pt")
    target.generate(**inputs, max_new_tokens=FIELDS["max_tokens"], do_sample=False, streamer=clock, **settings)
    return sum(count for count, _ in clock.chunks[2:]), clock.chunks[-1][1] - clock.chunks[1][1]


if __name__ == "__main__":
    tasks, tokenizer = read_tasks(__doc__), transformers.AutoTokenizer.from_pretrained(local_folder(DEFAULT))
    # Without instructions for bfloat16, torch's products in it are slower than its float32 ones.
    dtype = torch.bfloat16 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32
    target, small = (
        transformers.AutoModelForCausalLM.from_pretrained(local_folder(name), dtype=dtype) for name in (DEFAULT, SMOL)
    )
    ways = {"plain": {}, "assisted": {"assistant_model": small}, "prompt lookup": {"prompt_lookup_num_tokens": 10}}
    with draftwood.Engine(disable_radix_cache=True) as engine:
        answers = [[ours(engine, task), *(theirs(task, **way) for way in ways.values())] for task in tasks]
    for name, column in zip(["Draftwood", *ways], zip(*answers, strict=True), strict=True):
        print(f"{name}: {decode_speed(column):.1f} tokens/s")
