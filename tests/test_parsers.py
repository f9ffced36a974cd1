"""Seeded damage to what our own parsers read. Each gives a result or its own kind of error, and loses nothing."""

import copy
import json
import pickle
import random

import pytest

from draftwood import Delta, Logprob, RequestError
from draftwood.core.messages.base import Message
from draftwood.core.messages.client import Deltas, Notice
from draftwood.core.messages.codec import decode, encode
from draftwood.core.messages.step import Admission, Budget, Masks, Row, Sampling, StepPlan, Trees
from draftwood.launch.batch.lines import read_call
from draftwood.launch.batch.records import read_records
from draftwood.launch.protocol.openai.bodies import read_body
from draftwood.launch.protocol.sglang import bodies as sglang
from draftwood.text.tools.formats import FORMATS
from tests.support.engines import assert_drains, start, user
from tests.text.tools.test_tools import parse

ODDITIES = [
    None,
    True,
    0,
    -1,
    2**70,
    1.5,
    float("inf"),
    float("nan"),
    "",
    "\ud800",
    "é" * 3,
    [],
    [[]],
    [None],
    {},
    {"": 1},
]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": False}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
HISTORY = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": "x"}]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "stop": ["a"], "n": 2, "stop_token_ids": [3]}
BODIES = [
    {
        "messages": user([{"type": "text", "text": "Hi"}]),
        "logit_bias": {"3": 1},
        "seed": 1,
        "min_tokens": 1,
        **SAMPLING,
    },
    {"messages": [*user("Hi"), *HISTORY], "tools": [TOOL], "tool_choice": "auto", "chat_template_kwargs": {"a": 1}},
    {"prompt": [[1, 2], [3]], "logprobs": 2, "stream_options": {"include_usage": True}, "frequency_penalty": 1},
    {"prompt": "Hi", "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1, "a"]}}}},
]


def mutated(value, rng):
    """With one part replaced or removed."""
    value = parent = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.7):
            break
        parent = parent[key]
    parent[key] = rng.choice(ODDITIES)
    if rng.random() < 0.1:
        del parent[key]
    return value


def damaged(text, rng, pieces):
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(pieces) + text[at + rng.randrange(4) :]
    return text


def test_a_request_is_answered_or_refused_and_the_engine_goes_on(tiny_chat):
    rng, outcomes = random.Random(0), []
    readers = [(body, lambda body: read_body(None, body, {"max_tokens": 2})) for body in BODIES]
    readers.append(({"text": ["a", "b"], "sampling_params": {"max_new_tokens": 2, **SAMPLING}}, sglang.read_body))
    with start(tiny_chat, grammar_backend="llguidance") as engine:
        for body, read in readers * 150:
            try:
                outcomes.append(bool(engine._dispatcher.complete(read(mutated(body, rng)).requests())))
            except RequestError:
                outcomes.append(False)
        assert_drains(engine)
    assert 100 < sum(outcomes) < 650


@pytest.mark.parametrize("seed", range(10))
def test_each_batch_line_gives_one_record_whatever_its_neighbours_hold(tmp_path, seed):
    rng, good = random.Random(seed), [{"custom_id": "a", "method": "POST", "body": body} for body in BODIES]
    pieces = [b"", b'"', b"{", b"]", b",", b"\\", b"\xff", b"\x00", b"\xe2\x80\xa8", b"\x0c"]
    lines = [json.dumps(rng.choice(good)).encode() for _ in range(200)]
    for index in range(3, 200, 2):
        lines[index] = damaged(json.dumps(mutated(rng.choice(good), rng)).encode(), rng, pieces)
    (path := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    records = list(read_records(path))
    assert [record.number for record in records] == list(range(1, 201))
    assert [record.value for record in records[::2]] == [json.loads(line) for line in lines[::2]]
    refused = 0
    for record in records:
        try:
            read_call(record, {})[0].requests()
        except RequestError:
            refused += 1
    assert 30 < refused < 100


@pytest.mark.parametrize("form", FORMATS)
def test_damaged_tool_calls_parse_alike_however_they_are_cut(form):
    rng, markers, called = random.Random(0), FORMATS[form].markers, 0
    whole = FORMATS[form].write([("edit", {"text": "a\nb", "line": 3, "tags": ["x"]})])
    for _ in range(400):
        text = damaged(
            f"{whole}; {whole}" if form == "llama3" else f"Well. {whole}\n{whole}",
            rng,
            ["", '"', "{", "}", "<", ">", "\n", "\\", *markers],
        )
        content, calls, _ = parse(form, text)
        assert calls or content == text
        called += bool(calls)
    assert 200 < called < 400


@pytest.mark.parametrize("seed", range(10))
def test_messages_come_back_as_they_were_and_damage_builds_nothing_foreign(seed):
    rng = random.Random(seed)
    numbers = tuple(rng.getrandbits(rng.choice([4, 16, 63])) for _ in range(9))
    row = Row(numbers[0], 1, numbers[:3], (4, 5), 6, snapshots=((1, 2),), drafter_reads=True)
    admission = Admission(1, numbers, 2, 9, Sampling(numbers[1], rng.random(), logit_bias=((3, -1.5),)))
    delta = Delta(0, [5], [("é", "model")], [Logprob(5, "é", -0.5, (Logprob(6, "e", -1.0),))], "stop")
    samples = [
        StepPlan(1, 2, (row,), (admission,), ((1, 2),), numbers, Budget(3, 4, 0.1, ((1, 0.5),))),
        Deltas((("id", delta),)),
    ]
    samples += [Trees(1, 2, rng.randbytes(48)), Masks(1, 2, (rng.randbytes(9),), ((0, -1), ()))]
    for message in samples:
        data = encode(message)
        assert decode(data) == message
        for _ in range(300):
            try:
                found = decode(damaged(data, rng, [b"", rng.randbytes(1), rng.randbytes(2)]))
            except ValueError:
                continue
            assert isinstance(found, Message)
    with pytest.raises(ValueError):
        decode(pickle.dumps(print))


def test_a_lone_surrogate_crosses_as_its_escape():
    assert decode(encode(Notice("no \udce9"))) == Notice("no \\udce9")
