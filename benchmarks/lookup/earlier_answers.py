"""An agent's requests with and without drafts from earlier answers: python -m benchmarks.lookup.earlier_answers

The requests are the steps of a made-up agent that maintains a shop's software. No request is sent twice with the index.
"""

import itertools
import json
import random
import statistics
import time

import draftwood
from benchmarks.common import FIELDS, ROUNDS, decode_speed

SYSTEM = "You are a coding agent that maintains the software of an online shop. Be brief and precise."
THINGS = "order customer invoice product coupon shipment review supplier refund warehouse cart payment".split()  # noqa: SIM905
PROPERTIES = "status price email quantity country rating weight owner".split()  # noqa: SIM905
SEEN, NEW = 40, 15  # Requests before the first round, and in each.


def steps(thing, field, number):
    """Planning, writing code, writing a test, reading a tool's result, and a commit."""
    failure = {"exit_code": 1, "stderr": f"KeyError: '{field}' in {thing}s/views.py, line {number}"}
    return [
        f"Ticket {number}: the page that lists {thing}s shows the wrong {field}. List the steps that you will take.",
        f"Write a Flask route that updates the {field} of the {thing} with a given id.",
        f"Write a pytest test for get_{thing}_{field}({thing}_id).",
        f"The tool run_tests returned {json.dumps(failure)}. Explain the failure, and say what you will do next.",
        f"Write a pull request description for a change that validates the {field} of each {thing}.",
    ]


def timed(engine, text, **fields):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    arrivals = [(time.perf_counter(), delta.result) for delta in engine.stream(messages, **FIELDS, **fields)]
    (first, _), (last, result) = arrivals[0], arrivals[-1]
    return result, last - first


def main():
    rng = random.Random(0)
    topics = rng.sample([*itertools.product(THINGS, PROPERTIES)], SEEN + ROUNDS * NEW)
    texts = (steps(*topic, rng.randrange(10, 999))[number % 5] for number, topic in enumerate(topics))
    with draftwood.Engine(log_level="warning") as engine:
        for text in itertools.islice(texts, SEEN):
            timed(engine, text)
        rounds = []
        for _ in range(ROUNDS):
            pairs = [
                [timed(engine, text, reuse_answers=r) for r in (False, True)] for text in itertools.islice(texts, NEW)
            ]
            assert all(without.token_ids == reusing.token_ids for (without, _), (reusing, _) in pairs)
            rounds.append([*zip(*pairs, strict=True)])
    for case, name in enumerate(["without", "with"]):
        speeds = [decode_speed([(r.completion_tokens - 1, seconds) for r, seconds in each[case]]) for each in rounds]
        total = sum((result.speculation for each in rounds for result, _ in each[case]), draftwood.Speculation())
        print(
            f"{name}: {statistics.median(speeds):.1f} tokens/s; accept length {total.accept_length:.2f}; "
            f"rounds {[round(speed, 1) for speed in speeds]}"
        )


if __name__ == "__main__":
    main()
