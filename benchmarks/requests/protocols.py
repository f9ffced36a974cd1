"""Streams the same greedy answers from a running server through each API in turn, and compares their throughput.

    draftwood serve &
    python -m benchmarks.requests.protocols [--url http://127.0.0.1:30000] [--prompts FILE] [--concurrency 16]

Each round starts with another API, and each run with an empty prefix cache. The client does the same work for all.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from draftwood.launch.cli.bench.workload import load_tasks

Json = dict[str, Any]
Counts = tuple[int, int]  # An answer's prompt tokens, and its own.

SAMPLING = {"stream": True, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True, slots=True)
class Api:
    route: str
    body: Callable[[list[Json], int], Json]  # From the messages and the tokens wanted. Thinking is off in all.
    counts: Callable[[list[Json]], Counts]  # From the events.


def chat_body(messages: list[Json], tokens: int) -> Json:
    usage = {"stream_options": {"include_usage": True}}
    return {"messages": messages, "max_tokens": tokens, "reasoning_effort": "none"} | usage


def chat_counts(events: list[Json]) -> Counts:
    usage = events[-1]["usage"]
    return usage["prompt_tokens"], usage["completion_tokens"]


def messages_body(messages: list[Json], tokens: int) -> Json:
    return {"messages": messages, "max_tokens": tokens}


def messages_counts(events: list[Json]) -> Counts:
    usage = events[-2]["usage"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]


def responses_body(messages: list[Json], tokens: int) -> Json:
    return {"input": messages, "max_output_tokens": tokens, "reasoning": {"effort": "none"}}


def responses_counts(events: list[Json]) -> Counts:
    usage = events[-1]["response"]["usage"]
    return usage["input_tokens"], usage["output_tokens"]


APIS = {
    "chat": Api("/v1/chat/completions", chat_body, chat_counts),
    "messages": Api("/v1/messages", messages_body, messages_counts),
    "responses": Api("/v1/responses", responses_body, responses_counts),
}


async def run(session: aiohttp.ClientSession, api: Api, bodies: list[Json], streams: int) -> tuple[float, list[Counts]]:
    """The tokens per second, and the counts of each answer."""
    turns = asyncio.Semaphore(streams)

    async def answer(body: Json) -> Counts:
        async with turns, session.post(api.route, json=body | SAMPLING) as response:
            if response.status != 200:
                raise RuntimeError(f"{api.route} answered {response.status}: {await response.text()}")
            return api.counts([json.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")])

    (await session.post("/flush_cache", raise_for_status=True)).release()
    began = time.perf_counter()
    counts = await asyncio.gather(*map(answer, bodies))
    return sum(tokens for _, tokens in counts) / (time.perf_counter() - began), counts


async def compare(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """The speeds of each API, by round. One more round comes first, to warm up."""
    tasks = load_tasks(arguments.prompts, arguments.max_prompt_chars, arguments.every)
    tasks = [*itertools.islice(itertools.cycle(tasks), arguments.requests)]
    names: list[str] = arguments.apis
    speeds: dict[str, list[float]] = {name: [] for name in names}
    expected = None
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(arguments.url, **unlimited) as session:
        for number in range(arguments.rounds + 1):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                bodies = [APIS[name].body(task.messages, arguments.tokens) for task in tasks]
                speed, counts = await run(session, APIS[name], bodies, arguments.concurrency)
                if counts != (expected := expected or counts):
                    sys.exit(f"The token counts of {name} differ from those of {names[0]}, so its speed would mislead.")
                speeds[name] += [speed] if number else []
                print(f"{f'Round {number}' if number else 'Warm-up'}, {name}: {speed:.1f} tokens/s", file=sys.stderr)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--apis", nargs="+", choices=APIS, default=[*APIS], help="The first is the baseline.")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--max-prompt-chars", type=int)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--requests", type=int, default=32, help="In each run.")
    parser.add_argument("--tokens", type=int, default=96, help="In each answer.")
    parser.add_argument("--rounds", type=int, default=6)
    speeds = asyncio.run(compare(parser.parse_args()))
    baseline = next(iter(speeds))
    print(f"| API | Median, tokens/s | Against {baseline}, median of the rounds | Lowest | Highest |\n{'|---' * 5}|")
    for name, own in speeds.items():
        ratios = [speed / other for speed, other in zip(own, speeds[baseline], strict=True)]
        cells = " | ".join(f"{pick(ratios):.3f}" for pick in (statistics.median, min, max))
        print(f"| {name} | {statistics.median(own):.1f} | {cells} |")


if __name__ == "__main__":
    main()
