"""Where the router sends real request bodies, given the replicas' loads."""

import json
import random
import subprocess
import sys

import pytest
from ray.serve.config import RequestRouterConfig
from starlette.datastructures import Headers

from draftwood.launch.serve.routing.hints import read_hint
from draftwood.launch.serve.routing.router import Hint, PrefixPolicy, PrefixRouter, Status, tag_of
from tests.support.conversations import prose
from tests.support.engines import user

SYSTEM = prose(random.Random(0), 3000)


def hint_of(body, key="key"):
    return read_hint(Headers({"x-api-key": key}), body if isinstance(body, bytes) else json.dumps(body).encode())


def send(policy, body, key="key", **loads):
    replicas = {name: Status(abs(load), 64, load >= 0) for name, load in loads.items()}  # Below 0, it is restarting.
    first, *_ = policy.rank(hint := hint_of(body, key), replicas)
    policy.note_held(hint.digests, first, replicas)
    return first


def as_claude_code(turns):
    """It hashes each request into the system prompt, and moves a mark to the last message."""
    blocks = [[{"type": "text", "text": turn}] for turn in turns]
    blocks[-1][0]["cache_control"] = {"type": "ephemeral"}
    system = [
        {"type": "text", "text": f"x-anthropic-billing-header: cch={len(turns)};"},
        {"type": "text", "text": SYSTEM},
    ]
    return {"messages": [{"role": "user", "content": each} for each in blocks], "system": system}


SHAPES = {
    "chat": lambda turns: {"messages": [{"role": "system", "content": SYSTEM}, *(user(turn)[0] for turn in turns)]},
    "responses": lambda turns: {"input": [user(turn)[0] for turn in turns], "instructions": SYSTEM},
    "claude code": as_claude_code,
    "completions": lambda turns: {"prompt": SYSTEM + "".join(turns)},
    "token ids": lambda turns: {"text": None, "input_ids": [*(SYSTEM + "".join(turns)).encode()]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_conversations_with_one_system_prompt_spread_and_then_stay(shape):
    rng, policy, homes = random.Random(1), PrefixPolicy(), []
    conversations = [[prose(rng, 150)] for _ in range(16)]
    for turns in conversations:
        homes.append(send(policy, SHAPES[shape](turns), a=homes.count("a"), b=homes.count("b")))
    assert homes.count("a") == 8
    for _ in range(100):
        conversations[number := rng.randrange(16)].append(prose(rng, rng.randint(1, 200)))
        assert (
            send(policy, SHAPES[shape](conversations[number]), a=rng.randint(0, 9), b=rng.randint(0, 9))
            == homes[number]
        )


def test_a_burst_of_new_conversations_spreads_before_any_replica_has_accepted_one():
    rng, policy, loads = random.Random(2), PrefixPolicy(), {"a": 0, "b": 0}
    loads[send(policy, SHAPES["chat"]([prose(rng, 150)]), **loads)] += 1
    for _ in range(15):
        replicas = {name: Status(load, 64) for name, load in loads.items()}
        loads[policy.rank(hint_of(SHAPES["chat"]([prose(rng, 150)])), replicas)[0]] += 1
    assert loads == {"a": 8, "b": 8}


@pytest.mark.parametrize(
    ("loads", "home"),
    [({"a": 20, "b": 4}, "a"), ({"a": 21, "b": 4}, "b"), ({"a": -1, "b": 60}, "b"), ({"b": 9, "c": 3}, "c")],
)
def test_a_conversation_leaves_a_replica_that_is_overloaded_restarting_or_gone_and_stays_where_it_went(loads, home):
    policy, chat = PrefixPolicy(), SHAPES["chat"]
    assert send(policy, chat("x"), a=0, b=1) == "a"
    assert send(policy, chat("xy"), **loads) == home
    assert send(policy, chat("xyz"), **{"a": 0, "b": 0} | {home: 5}) == home


def test_keys_and_salts_that_share_no_cache_share_no_route():
    policy, body = PrefixPolicy(), SHAPES["chat"]("x")
    assert send(policy, body, a=0, b=1) == "a"
    assert send(policy, body, "another", a=1, b=0) == send(policy, body | {"cache_salt": "s"}, a=1, b=0) == "b"


def test_a_previous_response_and_another_proxys_request_lead_to_their_replica():
    assert send(PrefixPolicy(), {"previous_response_id": f"resp_{tag_of('b')}0123", "input": "Hi"}, a=0, b=5) == "b"
    (policy := PrefixPolicy()).note_held(hint_of(SHAPES["chat"]("x")).digests[-2:], "b", "ab")
    assert send(policy, SHAPES["chat"]("xy"), a=0, b=5) == "b"


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"previous_response_id": 5}', pytest.param(b"[" * 10**6, id="deep")]
)
def test_a_wrong_body_gives_no_hint(body):
    assert hint_of(body) == Hint()


def test_a_proxy_without_the_package_can_load_the_router():
    code = "import pickle, sys; sys.modules['draftwood'] = None; pickle.loads(sys.stdin.buffer.read())"
    pickled = RequestRouterConfig(request_router_class=PrefixRouter).get_serialized_request_router_cls()
    subprocess.run([sys.executable, "-c", code], input=pickled, check=True)
