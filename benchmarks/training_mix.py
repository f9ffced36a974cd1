"""Writes the prompts that the bundled drafters were trained on, from lines with a `category` and `turns`.

python -m benchmarks.training_mix train_prompts.jsonl > mix.jsonl
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Line = dict[str, Any]

_SHORT_CHARS = 800
_OPEN_ENDED = ("instruction", "qa")
_CONTEXT_CHARS = (5_000, 9_000, 14_000, 20_000, 26_000)
_CONTEXTS, _QUESTIONS = 15, 14


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    rows = [json.loads(line) for line in parser.parse_args().prompts.read_text(encoding="utf-8").splitlines()]
    rng = random.Random(0)
    short = [row for row in rows if len(row["turns"][0]) < _SHORT_CHARS]
    passages = [row for row in rows if len(row["turns"][0]) >= _SHORT_CHARS]
    # A prompt token costs as much to record as an answer's, and teaches nothing. So passages are few.
    groups = [[_ask(row)] for row in short + passages[::5]]
    groups += [[_ask(row) | {"temperature": 0.8}] for row in short if row["category"] in _OPEN_ENDED]
    groups += _long_contexts(short, passages, rng)
    rng.shuffle(groups)
    for group in groups:
        print(*map(json.dumps, group), sep="\n")


def _ask(row: Line, *earlier: Line) -> Line:
    return {"messages": [*earlier, {"role": "user", "content": row["turns"][0]}]}


def _long_contexts(short: list[Line], passages: list[Line], rng: random.Random) -> Iterator[list[Line]]:
    """Several questions follow each, so that the prefix cache computes it once."""
    for index in range(_CONTEXTS):
        texts = (row["turns"][0] for row in rng.sample(passages if index % 3 else short + passages, 200))
        system = {"role": "system", "content": "\n\n".join(texts)[: _CONTEXT_CHARS[index % len(_CONTEXT_CHARS)]]}
        yield [_ask(row, system) for row in rng.sample(short, _QUESTIONS)]


if __name__ == "__main__":
    main()
