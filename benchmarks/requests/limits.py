"""Sends each limit at 1x and 10x beside a running stream, and reports that stream's longest gap and the growth of each
process. The model is one narrow layer of random weights, so that a gap is the server's and not a step's.

    python -m benchmarks.requests.limits [--context-length 1048576] [--only prompt] [more flags of `draftwood serve`]
"""

import argparse
import contextlib
import http.client
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from draftwood.core.requests import constraints, sampling, tools
from draftwood.launch.protocol.openai.bodies import CHAT, COMPLETIONS, MAX_FIELDS, MAX_PROMPTS
from draftwood.launch.serve.bodies import MAX_BODY_BYTES, MAX_BODY_VALUES
from draftwood.text import conversation

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 49152, "num_hidden_layers": 1}
MODEL |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
ROLES = {"Proxy": "proxy", "ServeReplica": "replica", "Controller": "controller", "Worker": "rank"}
SENTENCE, SENTENCE_TOKENS = "The quick brown fox jumps. ", 6
PATIENCE_SECONDS = 8.0  # After that the client leaves, which must be as harmless.

Case = tuple[str, int, Callable[[int], tuple[str, dict[str, Any]]]]


def chat(content: Any = "Hi", **fields: Any) -> tuple[str, dict[str, Any]]:
    return CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields


def completion(prompt: Any = "Hi", **fields: Any) -> tuple[str, dict[str, Any]]:
    return COMPLETIONS, {"prompt": prompt, "max_tokens": 4} | fields


def cases(context: int) -> list[Case]:
    def scored(tokens: int) -> tuple[str, dict[str, Any]]:
        fields = {"sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}, "top_logprobs_num": 20}
        return "/generate", {"text": "Hi", "stream": True, "return_logprob": True} | fields

    def functions(count: int) -> list[dict[str, Any]]:
        return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    wide = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True, "max_tokens": 24}
    return [
        ("prompt, tokens of text", context - 64, lambda n: chat(SENTENCE * (n // SENTENCE_TOKENS))),
        ("prompt, sentences", 300_000, lambda n: chat(SENTENCE * n)),
        ("prompt, ids", context - 64, lambda n: completion([5] * n)),
        ("prompts", MAX_PROMPTS, lambda n: completion(["Hi"] * n)),
        ("body, bytes of words", MAX_BODY_BYTES - 99, lambda n: chat(SENTENCE * (n // len(SENTENCE)))),
        ("body, bytes of one word", MAX_BODY_BYTES - 99, lambda n: chat("a" * n)),
        ("body, values", MAX_BODY_VALUES - 99, lambda n: chat(metadata=[[0]] * (n // 2))),
        ("fields", MAX_FIELDS - 2, lambda n: chat(**dict.fromkeys(map(str, range(n))))),
        ("messages", conversation.MAX_MESSAGES, lambda n: chat(messages=chat()[1]["messages"] * n)),
        ("parts", conversation.MAX_PARTS, lambda n: chat([{"type": "text", "text": "a"}] * n)),
        ("calls", conversation.MAX_CALLS, lambda n: chat(messages=[{"role": "assistant", "tool_calls": [call] * n}])),
        ("tools", tools.MAX_TOOLS, lambda n: chat(tools=functions(n), tool_choice="required")),
        ("constraint, bytes", constraints.MAX_CONSTRAINT_BYTES - 99, lambda n: chat(regex="a" * n)),
        ("stop", sampling.MAX_STOP_STRINGS, lambda n: chat(stop=[f"{each:01024}" for each in range(n)])),
        ("stop_token_ids", sampling.MAX_STOP_TOKENS, lambda n: chat(stop_token_ids=[*range(n)])),
        ("logit_bias", sampling.MAX_BIASED_TOKENS, lambda n: chat(logit_bias=dict.fromkeys(range(n), 1))),
        ("n, with 20 logprobs", sampling.MAX_CHOICES, lambda n: chat(n=n, **wide)),
        ("/generate, tokens with 20 logprobs", 2000, scored),
    ]


@contextlib.contextmanager
def server(context: int, flags: list[str]) -> Iterator[tuple[int, dict[str, psutil.Process]]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | {"max_position_embeddings": context}))
        line = f"""serve --model {folder} --tokenizer-path {TOKENIZER} --load-format dummy --device cpu --port {port}
            --speculative-algorithm NONE --cpu-threads 1 --max-total-tokens {2 * context + 65536}
            --max-running-requests 160 --max-queued-requests {2 * MAX_PROMPTS} --log-level warning"""
        with subprocess.Popen([sys.executable, "-m", "draftwood", *line.split(), *flags]) as process:
            try:
                while send(port, "/health", None)[0] != 200:
                    if process.poll() is not None:
                        sys.exit("The server did not start.")
                    time.sleep(1)
                family = psutil.Process(process.pid).children(recursive=True)
                found = {ROLES[k]: p for k in ROLES for p in family if p.name().startswith(f"ray::{k}"[:15])}
                yield port, found or {"server": psutil.Process(process.pid)}
            finally:
                process.terminate()


def send(port: int, route: str, body: bytes | None) -> tuple[int | None, float]:
    """The status, if it came in time, and the seconds until the answer ended or the client left."""
    status, began = None, time.monotonic()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("POST" if body else "GET", route, body)
        status = (response := connection.getresponse()).status
        while response.read1() and time.monotonic() - began < PATIENCE_SECONDS:
            pass
    return status, time.monotonic() - began


def longest_gap(port: int, has_begun: threading.Event, is_over: threading.Event) -> float:
    """Of a stream, which begins again whenever it has filled the context."""
    route, body = completion(max_tokens=None, max_completion_tokens=1 << 20, stream=True, ignore_eos=True, seed=0)
    times = list[float]()
    while not is_over.is_set():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", route, json.dumps(body))
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(response.read())
            while not is_over.is_set() and response.read1():
                times.append(time.monotonic())
                has_begun.set()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def peak_growth(processes: list[psutil.Process], is_over: threading.Event) -> list[int]:
    before = peaks = [process.memory_info().rss for process in processes]
    while not is_over.wait(0.02):
        peaks = [max(peak, process.memory_info().rss) for peak, process in zip(peaks, processes, strict=True)]
    return [(peak - start) // 10**6 for peak, start in zip(peaks, before, strict=True)]


def measure(port: int, processes: list[psutil.Process], route: str, body: bytes) -> list[Any]:
    has_begun, is_over = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as threads:
        try:
            gap = threads.submit(longest_gap, port, has_begun, is_over)
            has_begun.wait(60)
            growth = threads.submit(peak_growth, processes, is_over)
            status, seconds = send(port, route, body)
            time.sleep(1)
        finally:
            is_over.set()
    return [status or "left", f"{seconds:.2f}", f"{gap.result():.2f}", *growth.result()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context-length", type=int, default=8192)
    parser.add_argument("--only", default="", help="The limits whose names begin with this.")
    arguments, flags = parser.parse_known_args()
    with server(arguments.context_length, flags) as (port, processes):
        heads = ["Limit", "Size", "Status", "Seconds", "Longest gap", *(f"{role}, MB" for role in processes)]
        print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
        for (name, limit, build), scale in itertools.product(cases(arguments.context_length), (1, 10)):
            if name.startswith(arguments.only):
                route, body = build(limit * scale)
                cells = measure(port, [*processes.values()], route, json.dumps(body).encode())
                print(f"| {name} | {limit * scale:,} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
