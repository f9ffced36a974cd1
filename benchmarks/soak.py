"""Mixed requests over HTTP on loopback, while ranks and drafters are killed: python -m benchmarks.soak

With --replicas, two replicas serve on a Ray cluster. One is killed, and later the config is changed.
It exits with 1 if a request hung, was lost or changed, a page stayed taken, or memory grew by more than a tenth.
Only the requests of the killed replica may fail, and only with an error that clients retry.
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil

import draftwood
from draftwood.launch.serve.address import listen
from draftwood.launch.serve.in_process import server_for
from tests.support.clusters import started_cluster
from tests.support.engines import assert_drains, processes_of, user, wait_until
from tests.support.models.checkpoints import write_model
from tests.support.servers import is_retried, total

CONCURRENCY, DISTINCT, REQUEST_SECONDS = 64, 200, 300
SCHEMA = {"properties": {"a": {"enum": ["ash", "oak"]}, "b": {"type": "boolean"}}, "required": ["a", "b"]}
CONSTRAINTS = [{"regex": "[a-f]{10,30}"}, {"json_schema": SCHEMA | {"additionalProperties": False}}]
MISTAKES = [{"top_p": 7}, {"regex": "(ab"}, {"unheard_of": 1}, {"messages": user("x" * 300)}]


def request(number):
    rng = random.Random(number)
    text = "A preamble that many share. " * rng.randrange(3) + "".join(rng.choices("abcdef ", k=rng.randint(1, 60)))
    extra = rng.choice([{}, {}, {"top_k": 20}, *CONSTRAINTS])
    fields = {"seed": number, "temperature": rng.choice([0, 0.8]), "max_tokens": rng.randint(20, 60)}
    return {"model": "any", "messages": user(text), "extra_body": extra, **fields}


async def answer(client, fields, kind):
    if kind == "whole":
        return (await client.chat.completions.create(**fields)).choices[0].message.content
    text = ""
    async with await client.chat.completions.create(**fields, stream=True) as stream:
        async for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            if kind == "cancelled" and text:
                break
    return text


def memory(engine):
    """Resident megabytes."""
    return {who: psutil.Process(p["pid"]).memory_info().rss >> 20 for who, p in processes_of(engine.stats()).items()}


def is_whole(engine):
    return (stats := engine.stats())["state"] == "serving" and not stats["drafting"].startswith("drafter")


async def soak(url, numbers, disturb, may_fail=lambda began: False):
    """`disturb` is called on a thread with each request's number, and no request starts meanwhile."""
    client, turn = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0), asyncio.Lock()
    rng, counts = random.Random(0), Counter()
    expected = [await answer(client, request(number), "whole") for number in range(DISTINCT)]

    async def next_number():
        async with turn:
            if (number := next(numbers, None)) is not None:
                await asyncio.to_thread(disturb, number)
            return number

    async def work():
        while await next_number() is not None:
            kind = rng.choices(["whole", "streamed", "cancelled", "malformed"], [35, 45, 10, 10])[0]
            fields, began = request(which := rng.randrange(DISTINCT)), time.monotonic()
            fields |= {"extra_body": rng.choice(MISTAKES)} if kind == "malformed" else {}
            try:
                text = await asyncio.wait_for(answer(client, fields, kind), REQUEST_SECONDS)
                is_same = expected[which].startswith(text) if kind == "cancelled" else text == expected[which]
                counts[kind if is_same and kind != "malformed" else "DIFFERENT"] += 1
            except (openai.APIError, TimeoutError) as error:
                if kind == "malformed" and isinstance(error, openai.BadRequestError):
                    counts[kind] += 1
                elif may_fail(began) and is_retried(error):
                    counts[f"to retry, {type(error).__name__}"] += 1
                else:
                    counts["LOST"] += 1
                    print(f"Lost a {kind} request: {error!r}, from {error.__cause__!r}", flush=True)
            counts["longest seconds"] = max(counts["longest seconds"], round(time.monotonic() - began))

    await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
    return counts


def one_engine(settings, requests, kills):
    """Kills fall between the two measurements of memory, and each waits for the one before it to be mended."""
    due = [requests // 10 + (kill + 1) * (requests * 8 // 10) // (kills + 1) for kill in range(kills)]
    early = {}

    def disturb(number):
        if number in due or number == requests // 10:
            wait_until(lambda: is_whole(engine), 300)
            if number in due:
                os.kill(processes_of(engine.stats())[[0, "drafter", 1][due.index(number) % 3]]["pid"], signal.SIGKILL)
            else:
                early.update(memory(engine))

    with listen("127.0.0.1", 0) as listener, draftwood.Engine(**settings, tp_size=2, max_restarts=kills) as engine:
        threading.Thread(target=server_for(engine).run, args=([listener],), daemon=True).start()
        counts = asyncio.run(soak(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", iter(range(requests)), disturb))
        wait_until(lambda: is_whole(engine))
        assert_drains(engine)
        late, stats = memory(engine), engine.stats()
    print("Restarts:", {who: process["restarts"] for who, process in processes_of(stats).items()})
    print(f"{stats['preemptions']} preemptions. Resident MB after a tenth: {early}; at the end: {late}")
    return counts + Counter(GROWN=sum(late[who] > 1.1 * early[who] for who in early))


def two_replicas(settings, requests, home):
    """Requests go on until both disturbances are over, and so may be more than were asked for."""
    settings, killed = settings | {"tp_size": 1, "cpu_threads": 1}, []

    def story():
        first = cluster.replicas()
        os.kill(min(first), signal.SIGKILL)
        killed.append(time.monotonic())
        second = cluster.await_replicas(2, without={min(first)})
        cluster.deploy(settings | {"chunked_prefill_size": 128}, num_replicas=2)
        cluster.await_replicas(2, without=second)

    def numbers():
        yield from range(requests // 5)
        told = pool.submit(story)
        yield from itertools.takewhile(lambda n: n < requests or not told.done(), itertools.count(requests // 5))
        told.result()

    def may_fail(began):
        return bool(killed) and began < killed[0] + 1

    with started_cluster(home) as cluster, ThreadPoolExecutor() as pool:
        cluster.deploy(settings, num_replicas=2)
        cluster.await_replicas(2)
        counts = asyncio.run(soak(f"{cluster.server.url}/v1", numbers(), lambda _: None, may_fail))
        wait_until(lambda: total(cluster.server.samples(), "cache_usage_ratio") == 0)
        assert cluster.server.json("/server_info")["chunked_prefill_size"] == 128
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--kills", type=int, default=20, help="Of ranks and drafters.")
    parser.add_argument("--replicas", action="store_true")
    arguments, began = parser.parse_args(), time.monotonic()
    settings = {"dtype": "float32", "device": "cpu", "max_total_tokens": 4096, "log_level": "error"}
    settings |= {"speculative_fixed_budget": True, "speculative_num_draft_tokens": 4}
    with tempfile.TemporaryDirectory() as folder:
        settings["model"] = write_model(f"{folder}/target", tokenizer=True)
        settings["speculative_draft_model_path"] = write_model(f"{folder}/draft", blur=0.1)
        if arguments.replicas:
            counts = two_replicas(settings, arguments.requests, Path(folder))
        else:
            counts = one_engine(settings, arguments.requests, arguments.kills)
    print(dict(counts), f"in {time.monotonic() - began:.0f} s; all pages free")
    return any(counts[name] for name in ("LOST", "DIFFERENT", "GROWN"))


if __name__ == "__main__":
    sys.exit(main())
