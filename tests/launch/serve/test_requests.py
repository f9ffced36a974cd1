"""The routes on an engine in this process: odd bodies, metrics, and an engine that ends."""

import copy
import json
import random
import threading
import types

import pytest

from draftwood.launch.serve.address import listen
from tests.support.engines import assert_drains, start, user, wait_until
from tests.support.servers import examples_in, samples_in, serving, total

FUNCTION = {"name": "f", "strict": False, "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
SAMPLING = {"n": 2, "seed": 1, "top_p": 0.9, "stop": ["x"], "logit_bias": {"1": 1}, "stop_token_ids": [3]}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "response_format": {"type": "text"},
        "chat_template_kwargs": {"speaker": "me"},
        "stream_options": {"include_usage": True},
        "stream": False,
        "logprobs": True,
        "top_logprobs": 1,
        "max_tokens": 2,
        **SAMPLING,
    },
    "/v1/completions": {"prompt": [[1], [2]], "logprobs": 1, "max_tokens": 2, "stream": True, **SAMPLING},
    "/generate": {"text": ["a"], "sampling_params": {"max_new_tokens": 2, **SAMPLING}, "top_logprobs_num": 0},
    "/speculation": {"enabled": True, "disable_batch_threshold": 9},
}
ODDITIES = [True, -1, 1.5, 10**30, float("inf"), "", "\ud800", [], [[]], [None], ["a", 1], {}, {"a": {}}, None]
ODDITIES.append(json.loads("[" * 200 + "]" * 200))


def places(value, path=()):
    for step, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, step)
        yield from places(item, (*path, step))


def test_no_value_anywhere_gets_a_500(thinker):
    rng, refusals = random.Random(0), 0
    with start(thinker, grammar_backend="none") as engine, serving(engine) as server:
        for route, good in BODIES.items():
            assert server.send(route, good)[0] == 200
            for *steps, last in places(good):
                if last in ("max_tokens", "max_new_tokens"):
                    continue
                for oddity in rng.sample(ODDITIES, 8):
                    body = inner = copy.deepcopy(good)
                    for step in steps:
                        inner = inner[step]
                    inner[last] = oddity
                    status, text = server.send(route, body)
                    assert status in (200, 400), (body, text)
                    if status == 400 and "too deeply" not in text:
                        refusals += 1
                        assert json.loads(text)["error"]["param"], (body, text)
        assert_drains(engine)
    assert refusals > 300


def test_a_stream_whose_engine_ends_gets_an_error_and_health_fails(thinker):
    with start(thinker) as engine, serving(engine) as server:
        body = {"prompt": "a", "max_tokens": 1000, "n": 16, "ignore_eos": True}
        ender = threading.Thread(target=lambda: (wait_until(lambda: generated(engine) > 32), engine.shutdown()))
        ender.start()
        assert server.events("/v1/completions", body)[-1]["error"]["type"] == "server_error"
        ender.join()
        assert (server.send("/health")[0], server.send("/v1/completions", body)[0]) == (503, 503)


def generated(engine):
    return total(samples_in(engine.metrics()), "generated_tokens_total")


def test_metrics_add_up_to_the_answers(tiny_chat, tiny_draft):
    with start(tiny_chat, speculative_draft_model_path=tiny_draft) as engine:
        results = [engine.chat(user("x" * 40), max_tokens=30, seed=seed, ignore_eos=True) for seed in range(2)]
        results.append(engine.generate("a", regex="It is (day|night)[.]{9}"))
        samples = samples_in(engine.metrics())
    speculation = results[0].speculation + results[1].speculation + results[2].speculation
    expected = {
        "prompt_tokens_total": sum(result.prompt_tokens for result in results),
        "cached_tokens_total": results[1].cached_tokens,
        "generated_tokens_total": speculation.emitted + 3,
        "drafted_tokens_total": speculation.drafted,
        "accepted_tokens_total": speculation.accepted,
        "accept_length_sum": speculation.emitted,
        "accept_length_count": speculation.steps,
        "time_between_tokens_seconds_count": speculation.emitted,
        "time_to_first_token_seconds_count": 3,
        "queue_seconds_count": 3,
        "requests_total": 3,
        "grammar_compile_seconds_count": 1,
    }
    assert {name: total(samples, name) for name in expected} == expected and all(expected.values())
    assert total(samples, "accepted_tokens_total", source="forced") == speculation.forced > 0
    for depth in "123":
        at = {"source": "model", "depth": depth}
        assert 0 < total(samples, "accepted_tokens_total", **at) <= total(samples, "drafted_tokens_total", **at)
    assert [total(samples, name) for name in ("cache_usage_ratio", "restarts_total", "node_budget")] == [0, 0, 11]


def test_the_manuals_engine_example_runs(tiny_chat, capsys):
    code = examples_in("python.md", "python")[0].replace("import draftwood", "")
    exec(code, {"draftwood": types.SimpleNamespace(Engine=lambda **_: start(tiny_chat))})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", 70000], "port up to 65535"),
        (["--num-replicas", 2], "runs one replica"),
        (["other"], "given twice"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(draftwood, flags, message):
    status, _, errors = draftwood("serve", *flags)
    assert status == 2 and message in errors and "Loading" not in errors


def test_a_port_that_is_taken_is_named(draftwood):
    with listen("127.0.0.1", 0) as taken:
        status, _, errors = draftwood("serve", "--port", port := taken.getsockname()[1])
    assert status == 2 and f"Cannot listen on 127.0.0.1:{port}" in errors
