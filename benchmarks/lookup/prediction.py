"""Rewriting a file with its old version as the `prediction`: python -m benchmarks.lookup.prediction

The file is not in the prompt. The model writes one, and its old version is made from that by undoing a small edit.
"""

import argparse
import itertools
import statistics

import draftwood
from benchmarks.common import ROUNDS, WIDTHS, decode_speed
from draftwood.launch.cli.bench.contenders import Ours
from draftwood.launch.cli.bench.workload import Task

LINES = 60
FILES = 3  # The first so many that the model makes long enough.
SUBJECTS = [
    "bank accounts",
    "a library's books and loans",
    "a parking garage",
    "a hotel's rooms and guests",
    "a school's courses and grades",
    "a shop's inventory and orders",
    "a hospital's patients and doctors",
    "an airline's flights and seats",
]


def old_version(lines):
    """One line has since been changed, two were added and one was removed."""
    changed = next(number for number in range(LINES // 4, LINES) if lines[number].strip())
    old = [*lines[:changed], lines[changed].rstrip() + " or None\n", *lines[changed + 1 :]]
    return "".join([*old[:30], *old[32:45], "        print('debugging')\n", *old[45:]])


def write_file(engine, subject):
    """The task, the tokens in its answer's first lines, and their old version. `None` if the answer is too short."""
    text = f"Write a long Python module that manages {subject}. Use five classes, with docstrings."
    task = Task([{"role": "user", "content": text}], "coding")
    deltas = engine.stream(task.messages, max_tokens=900, temperature=0, reuse_answers=False)
    for count, written in enumerate(itertools.accumulate(piece for delta in deltas for piece, _ in delta.pieces), 1):
        if written.count("\n") >= LINES:
            return task, count, old_version(written.splitlines(keepends=True))
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=WIDTHS, default="auto")
    with draftwood.Engine(quantization=parser.parse_args().quantization, log_level="warning") as engine:
        files = [*itertools.islice(filter(None, (write_file(engine, each) for each in SUBJECTS)), FILES)]
        answers = {case: [[] for _ in range(ROUNDS)] for case in ("plain", "drafting", "prediction")}
        for number in range(ROUNDS):
            for task, count, old in files:
                for case, rounds in answers.items():
                    fields = {"prediction": old} if case == "prediction" else {}
                    (ours := Ours(engine, {"enabled": case != "plain"}, fields)).take_turn()
                    rounds[number].append(ours.answer(task, {"max_tokens": count, "temperature": 0}))

    print(f"Files of {[count for _, count, _ in files]} tokens.")
    speeds = {
        case: statistics.median(decode_speed([(t.tokens - 1, t.decode_seconds) for t in each]) for each in rounds)
        for case, rounds in answers.items()
    }
    for case, rounds in answers.items():
        total = sum((timing.speculation for each in rounds for timing in each), draftwood.Speculation())
        print(
            f"{case}: {speeds[case]:.1f} tokens/s, {speeds[case] / speeds['plain']:.2f}x; "
            f"accept length {total.accept_length:.2f}"
        )


if __name__ == "__main__":
    main()
