"""Agents that share a system prompt, and whose conversations grow by a tool's output in each turn."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

WORDS = "read write list open close file line test build error value name table row page cache".split()  # noqa: SIM905


def prose(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def converse(server, seed=0, agents=16, turns=6):
    """The prompt tokens and the cached tokens of all their requests."""
    system = {"role": "system", "content": prose(random.Random(seed), 40)}

    def agent(number):
        rng, messages, counts = random.Random(f"{seed} {number}"), [system], []
        for _ in range(turns):
            time.sleep(rng.uniform(0, 0.3))  # Its tool runs.
            messages.append({"role": "user", "content": prose(rng, rng.randint(10, 60))})
            answer = server.client.chat.completions.create(model="any", messages=messages, max_tokens=12, seed=number)
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
            counts.append((answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens))
        return counts

    with ThreadPoolExecutor(agents) as pool:
        return tuple(
            map(sum, zip(*(each for counts in pool.map(agent, range(agents)) for each in counts), strict=True))
        )


def requests_by_replica(server):
    served = {}
    for sample in server.samples():
        if sample.name == "draftwood_request_seconds_count":
            served[sample.labels["engine"]] = int(sample.value)
    return served
