"""One kind of traffic, with pauses, on an engine that learns and one that does not: python -m benchmarks.learning

The requests are made-up messages to a furniture shop, to which the model drafts replies. No engine gets one twice.
"""

import argparse
import itertools
import random
import tempfile
import time

import psutil

import draftwood
from benchmarks.common import FIELDS

SYSTEM = "You answer customers' messages for Oakline, a furniture shop. Apologise, say what happens next, and sign off."
ITEMS = "sofa desk wardrobe bookcase mattress armchair lamp rug mirror dresser bench cabinet".split()  # noqa: SIM905
LOOKS = "oak walnut grey white large small green second-hand".split()  # noqa: SIM905
TROUBLES = [
    "arrived with a deep scratch",
    "is {days} days late",
    "came without its screws",
    "is not the colour in the photo",
    "was charged twice",
    "broke after {days} days",
    "does not fit through my door",
    "was left out in the rain",
]
WISHES = ["I want a refund.", "Can you replace it?", "What can you do?", "Please call me.", "Can I return it?"]
BURST, PAUSE_SECONDS = 8, 5.0
COMPARED = 4  # One burst in so many also goes to the engine that does not learn.


def messages(rng):
    for order in rng.sample(range(10_000, 100_000), 90_000):
        trouble = rng.choice(TROUBLES).format(days=rng.randint(2, 30))
        text = f"The {rng.choice(LOOKS)} {rng.choice(ITEMS)} in order {order} {trouble}. {rng.choice(WISHES)}"
        yield [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]


def timed(engine, burst, **fields):
    began = time.perf_counter()
    results = engine.chat(burst, **FIELDS | fields)
    return [result.token_ids for result in results], time.perf_counter() - began


def accept_length(engine, requests, **fields):
    engine.set_speculation(fixed_budget=True)
    results = engine.chat(requests, **FIELDS | fields)
    return sum((result.speculation for result in results), draftwood.Speculation()).accept_length


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--temperature", type=float, default=0.7)
    arguments, requests = parser.parse_args(), messages(random.Random(0))
    settings = {"disable_ngram_merge": True, "speculative_num_draft_tokens": 16, "max_running_requests": 4}
    settings["log_level"], sampling = "warning", {"temperature": arguments.temperature}
    with (
        tempfile.TemporaryDirectory() as folder,
        draftwood.Engine(speculative_learn=folder, **settings) as learning,
        draftwood.Engine(**settings) as fixed,
    ):
        drafter = psutil.Process(next(p["pid"] for p in learning.stats()["processes"] if p["role"] == "drafter"))
        left, pairs = 60 * arguments.minutes, []
        for number in itertools.count():
            burst = [*itertools.islice(requests, BURST)]
            tokens, seconds = timed(learning, burst, seed=number, **sampling)
            if number % COMPARED == 0:
                drafter.suspend()  # Or it would train on the other engine's time.
                try:
                    same, other_seconds = timed(fixed, burst, seed=number, **sampling)
                finally:
                    drafter.resume()
                assert same == tokens
                adopted = learning.stats()["learning"]["adopted"]
                pairs.append((adopted, sum(map(len, tokens)), seconds, other_seconds))
                print(
                    f"burst {number}: {seconds:.2f} s learning, {other_seconds:.2f} s not, {adopted} adopted",
                    flush=True,
                )
            time.sleep(PAUSE_SECONDS)
            if (left := left - seconds - PAUSE_SECONDS) <= 0:
                break

        stats, new = learning.stats()["learning"], [*itertools.islice(requests, 32)]
        for name, fields in ("greedy", {}), (f"at {arguments.temperature}", sampling | {"seed": 1}):
            drafter.suspend()
            try:
                before = accept_length(fixed, new[:16] if fields else new[16:], **fields)
            finally:
                drafter.resume()
            after = accept_length(learning, new[:16] if fields else new[16:], **fields)
            print(
                f"Accept length on new requests, {name}: {before:.2f} before, {after:.2f} after, {after / before:.2f}x"
            )
    print(f"{stats['updates']} updates, {stats['adopted']} adopted, from {BURST * (number + 1)} requests")
    print(
        "Held out:", *(f"{each['previous_accept_length']:.2f}>{each['accept_length']:.2f}" for each in stats["latest"])
    )
    for name, part in ("In all", pairs), ("Before the first update", [each for each in pairs if not each[0]]):
        _, tokens, on, off = map(sum, zip(*part, strict=True))
        print(
            f"{name}, {len(part)} bursts: {tokens / on:.1f} tokens/s learning, {tokens / off:.1f} not, {off / on:.2f}x"
        )


if __name__ == "__main__":
    main()
