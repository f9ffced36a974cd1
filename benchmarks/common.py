"""What the scripts that time real models share. They choose prompts as `draftwood bench` does."""

import argparse
from pathlib import Path

from draftwood.launch.cli.bench.contenders import Ours
from draftwood.launch.cli.bench.measure import Level, Round, turns
from draftwood.launch.cli.bench.workload import load_tasks

ROUNDS = 3
WIDTHS = {"auto": "F16", "int8": "Q8_0", "int4": "Q4_0"}  # Values of --quantization, and llama.cpp's of as many bits.
FIELDS = {"max_tokens": 96, "temperature": 0}


def add_prompt_flags(parser):
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--max-prompt-chars", type=int)
    parser.add_argument("--every", type=int, default=1)


def tasks_of(arguments):
    return load_tasks(arguments.prompts, arguments.max_prompt_chars, arguments.every)


def read_tasks(description):
    add_prompt_flags(parser := argparse.ArgumentParser(description=description))
    return tasks_of(parser.parse_args())


def alternate(contenders, tasks, concurrency, rounds):
    """Each contender's figures in the rounds of these numbers."""
    level, measured = Level(concurrency), {name: {number: Round() for number in rounds} for name in contenders}
    for number in rounds:
        for name, portion in turns([*contenders], level.fill(tasks), level, number):
            measured[name][number].run(contenders[name], portion, FIELDS, level)
    return {name: [each.figures(None) for each in done.values()] for name, done in measured.items()}


def ours(engine, task):
    """The tokens after the first, and their seconds."""
    timing = Ours(engine, {}, {}).answer(task, FIELDS)
    return timing.tokens - 1, timing.decode_seconds


def decode_speed(answers):
    tokens, seconds = map(sum, zip(*answers, strict=True))
    return tokens / seconds
