"""No request may cost the others much. `benchmarks/requests/limits.py` times that, and these check its causes."""

import json
import random
import socket

import pytest

from draftwood.launch.serve import bodies
from tests.support.engines import start, user
from tests.support.servers import serving

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny_chat):
    with start(tiny_chat) as engine, serving(engine) as server:
        yield server


def wrong(count):
    """Items that would be refused for another reason, had they been looked at."""
    return [None] * count


@pytest.mark.parametrize(
    ("route", "fields", "limit"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "2,048"),
        (COMPLETIONS, {"prompt": [1] * 1_200_001}, "1,200,000"),
        (COMPLETIONS, {"stop": wrong(65)}, "64"),
        (COMPLETIONS, {"stop_token_ids": wrong(1025)}, "1,024"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(map(str, range(16_385)))}, "16,384"),
        (COMPLETIONS, dict.fromkeys(map(str, range(256))), "256"),
        (CHAT, {"messages": wrong(16_385)}, "16,384"),
        (CHAT, {"messages": [{"role": "user", "content": wrong(4097)}]}, "4,096"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": wrong(4097)}]}, "4,096"),
        (CHAT, {"tools": wrong(513)}, "512"),
        ("/generate", {"text": ["a"] * 2049}, "2,048"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_list_is_refused_by_its_length_before_its_items_are_read(server, route, fields, limit):
    status, text = server.send(
        route, {CHAT: {"messages": user("a")}, COMPLETIONS: {"prompt": "a"}}.get(route, {}) | fields
    )
    assert status == 400 and f"the limit is {limit}." in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("framing", ["Content-Length: 335000000", "Transfer-Encoding: chunked"])
def test_a_large_body_is_refused_before_it_ends(server, framing):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{framing}\r\n\r\n".encode())
        if "chunked" in framing:
            connection.sendall(b"100000\r\n%s\r\n" % bytes(1 << 20) * 33)
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_values_are_counted_whatever_the_strings_hold():
    def make(depth):
        text = "".join(rng.choices('\\",[{é', k=rng.randrange(5)))
        if not depth or rng.random() < 0.3:
            return rng.choice([text, 1, None]), 1
        items, counts = zip(*(make(depth - 1) for _ in range(rng.randint(1, 3))), strict=True)
        return rng.choice([items, {f"{text}{n}": item for n, item in enumerate(items)}]), 1 + sum(counts)

    rng = random.Random(0)
    for value, count in (make(4) for _ in range(300)):
        assert bodies.count_values(json.dumps(value).encode()) == count


def test_sglangs_stream_thins_out_as_it_grows_and_ends_whole(server):
    sampling = {"max_new_tokens": 250, "ignore_eos": True, "sampling_seed": 1}
    body = {"text": "a", "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 20}
    events, whole = server.events("/generate", body), server.json("/generate", body)
    assert sum(len(event["output_ids"]) for event in events) < 20 * 250  # Each chunk in full would be 125 times.
    assert events[-1]["output_ids"] == whole["output_ids"] and len(events[0]["output_ids"]) == 1
    assert len(events[-1]["meta_info"]["output_top_logprobs"]) == 250
