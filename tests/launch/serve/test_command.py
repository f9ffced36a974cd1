"""`draftwood serve` on its private cluster, started by an SGLang launch line and used through OpenAI's client."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import psutil
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.engines import assert_drains, start, user, wait_until
from tests.support.models.checkpoints import write_thinker
from tests.support.servers import Server, free_port, rank_of, running, suspended, total

pytestmark = pytest.mark.ray

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"max_tokens": 7000, "ignore_eos": True}
LINE = """--model-path {model} --served-model-name tiny --tp 1 --trust-remote-code --host 127.0.0.1 --port {port}
    --attention-backend triton --quantization modelopt_fp4 --enable-metrics --mamba-scheduler-strategy extra_buffer
    --speculative-algo STANDALONE --speculative-draft-model-path {model} --speculative-num-steps 5
    --speculative-eagle-topk 1 --speculative-num-draft-tokens 6 --cuda-graph-bs 1 2 4 --reasoning-parser qwen3
    --tool-call-parser qwen3_coder --max-running-requests 64 --max-queued-requests 4 --dtype float32 --device cpu
    --api-key sesame --dp-size 1 --speculative-fixed-budget"""
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("served"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    server, log = Server(free_port(), "sesame"), tmp_path_factory.mktemp("log") / "log"
    server.name, server.log = f"engine-{server.port}", log
    flags = [*LINE.format(model=model, port=server.port).split(), "--name", server.name]
    with running([sys.executable, "-m", "draftwood", "serve", *flags], log, "Serving tiny at") as server.process:
        yield server


@pytest.fixture(scope="module")
def plain(model):
    with start(model, tool_call_parser="qwen3_coder") as engine:
        yield engine


def both_ways(server, **fields):
    """The unstreamed answer, once the chunks, as OpenAI's client joins them, are known to equal it."""
    create, state = server.client.chat.completions.create, ChatCompletionStreamState()
    whole = create(model="tiny", **fields)
    for chunk in create(model="tiny", stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot

    def essence(choice):
        calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        scores = [(e.token, len(e.top_logprobs)) for e in choice.logprobs.content] if choice.logprobs else None
        texts = choice.message.content or "", getattr(choice.message, "reasoning_content", "")
        return choice.index, choice.finish_reason, texts, calls, scores

    assert list(map(essence, joined.choices)) == list(map(essence, whole.choices))
    assert chunk.usage.completion_tokens == whole.usage.completion_tokens
    assert chunk.speculation.keys() == whole.speculation.keys()
    return whole


def test_the_line_starts_with_one_warning_and_on_loopback(server):
    (warning,) = [line for line in server.log.read_text().splitlines() if "no effect" in line]
    assert all(flag in warning for flag in ("--attention-backend", "--quantization", "--mamba-scheduler-strategy"))
    family = psutil.Process(server.process.pid).children(recursive=True)
    addresses = {c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_chat_gives_the_plain_engines_text_streamed_or_not(server, plain):
    fields = {"messages": user("Größe"), "seed": 5, "n": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    answer = both_ways(server, **fields)
    assert [choice.message.content for choice in answer.choices] == [c.text for c in plain.chat(**fields).choices]
    assert answer.model == "tiny" and answer.speculation["accepted"] > 0
    parts = [{"role": "user", "content": [{"type": "text", "text": "Größe"}]}]
    assert both_ways(server, **fields | {"messages": parts}).choices[0].message == answer.choices[0].message


def test_completions_of_several_prompts_streamed_or_not(server):
    body = {"prompt": ["a", "bc"], "n": 2, "seed": 1, "logprobs": 1, "return_token_ids": True}
    chunks = [choice for event in server.events(COMPLETIONS, body) for choice in event["choices"]]
    choices = server.json(COMPLETIONS, body)["choices"]
    assert len(choices) == 4
    for choice in choices:
        parts = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [token for part in parts for token in part.get("token_ids", ())] == choice["token_ids"]
        offsets = [offset for part in parts if part["logprobs"] for offset in part["logprobs"]["text_offset"]]
        assert (offsets, parts[-1]["finish_reason"]) == (choice["logprobs"]["text_offset"], choice["finish_reason"])


def test_sglangs_generate(server, plain):
    body = {"text": "Once", "sampling_params": {"max_new_tokens": 20, "sampling_seed": 2}, "return_logprob": True}
    whole, expected = server.json("/generate", body), plain.generate("Once", max_tokens=20, seed=2)
    assert (whole["text"], whole["output_ids"]) == (expected.text, expected.token_ids)
    assert [token for _, token, _ in whole["meta_info"]["output_token_logprobs"]] == expected.token_ids
    *growing, last = server.events("/generate", body)
    assert last["text"] == whole["text"] and growing and all(whole["text"].startswith(e["text"]) for e in growing)
    assert len(server.json("/generate", {"input_ids": [[1], [2]], "sampling_params": {"max_new_tokens": 2}})) == 2


def test_parse_with_a_pydantic_model(server):
    class Tree(pydantic.BaseModel):
        kind: Literal["ash", "oak"]
        tall: bool

    fields = {"model": "tiny", "messages": user("A tree"), "seed": 0, "logit_bias": {"258": -100}}
    assert isinstance(
        server.client.chat.completions.parse(**fields, response_format=Tree).choices[0].message.parsed, Tree
    )


def test_a_tool_conversation_of_several_turns(server, plain):
    messages, ids = user("Plan my trip."), []
    for choice in {"type": "function", "function": {"name": "weather"}}, "required", "required":
        fields = {"tools": TOOLS, "tool_choice": choice, "seed": 1, "logit_bias": {"258": -100, "257": 5}}
        answer = both_ways(server, messages=messages, **fields)
        message = answer.choices[0].message
        assert (answer.choices[0].finish_reason, message.content) == ("tool_calls", None)
        assert answer.speculation["forced"] > 0
        assert [call.model_dump() for call in message.tool_calls] == [
            call.to_dict() for call in plain.chat(messages, **fields).tool_calls
        ]
        messages.append(message.model_dump() | {"reasoning_content": "I should ask."})
        for call in message.tool_calls:
            schema = WEATHER if call.function.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.function.arguments), schema)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "sunny"})
            ids.append(call.id)
    assert len(set(ids)) == len(ids) >= 3
    last = both_ways(server, messages=messages, tools=TOOLS, max_tokens=8, seed=1)
    assert not last.choices[0].message.tool_calls and last.usage.prompt_tokens_details.cached_tokens > 0


def test_reasoning_is_counted_after_the_last_run_is_cut(server):
    accepted, more = 0, {"chat_template_kwargs": {"enable_thinking": True}, "ignore_eos": True}
    for limit in range(5, 21):
        answer = both_ways(
            server, messages=user("What is 17 times 23?"), temperature=0, max_tokens=limit, extra_body=more
        )
        assert 0 < answer.usage.completion_tokens_details.reasoning_tokens <= answer.usage.completion_tokens == limit
        assert answer.choices[0].finish_reason == "length" and answer.choices[0].message.reasoning_content
        accepted += answer.speculation["accepted"]
    assert accepted > 100


def test_no_part_of_a_stop_string_is_streamed_and_a_near_miss_is_released(server):
    fields = {
        "messages": user("Copy"),
        "seed": 3,
        "max_tokens": 60,
        "logit_bias": dict.fromkeys(map(str, range(64, 90)), 100),
    }
    text = both_ways(server, **fields).choices[0].message.content
    stopped = both_ways(server, **fields, stop=[text[20:34]])
    assert stopped.choices[0].message.content == text[:20] and stopped.speculation["accept_length"] > 2
    assert both_ways(server, **fields, stop=[text[20:34] + "!", text[-5:] + "!"]).choices[0].message.content == text


def test_64_streams_run_at_once_and_a_full_queue_answers_429(server):
    with contextlib.ExitStack() as connections:
        for number in range(68):
            connections.enter_context(server.open(CHAT, {"messages": user(str(number)), "stream": True, **ENDLESS}))
        wait_until(lambda: ((stats := server.stats())["running"], stats["queued"]) == (64, 4))
        for stream in False, True:
            with pytest.raises(openai.RateLimitError):
                server.client.chat.completions.create(model="tiny", messages=user("One more"), stream=stream)
        assert server.send("/health")[0] == 200
        wait_until(lambda: "64 running, 4 queued" in server.log.read_text())
    assert_drains(server)


def test_64_streams_each_get_their_own_text(server, plain):
    def streamed(number):
        events = server.events(COMPLETIONS, {"prompt": str(number), "seed": 0})
        return "".join(event["choices"][0]["text"] for event in events)

    with ThreadPoolExecutor(64) as clients:
        texts = list(clients.map(streamed, range(64)))
    assert texts == [result.text for result in plain.generate(list(map(str, range(64))), seed=0, max_tokens=16)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_aborts_its_request(server, stream):
    before = server.samples()
    with server.open(CHAT, {"messages": user("secret words"), "stream": stream, **ENDLESS}):
        wait_until(lambda: server.stats()["running"] == 1)
    assert_drains(server)
    assert total(server.samples(), "generated_tokens_total") - total(before, "generated_tokens_total") < 3000
    assert "secret" not in server.log.read_text()


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "messages"),
        (CHAT, {"messages": user("a"), "n": 129}, 400, "n"),
        (CHAT, {"messages": user("a"), "stream": True, "json_schema": {"$ref": "#/absent"}}, 400, "json_schema"),
        (CHAT, {"messages": user("a" * 9000), "stream": True}, 400, "messages"),
        (CHAT, b'{"messages": ', 400, None),
        pytest.param(CHAT, b" " * (33 << 20), 413, None, id="too large"),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": -2}}, 400, "max_new_tokens"),
        ("/speculation", {"enabled": "no"}, 400, "enabled"),
        ("/v1/embeddings", {}, 404, None),
        (CHAT, None, 405, None),
    ],
)
def test_a_wrong_request_gets_openais_error(server, path, body, status, field):
    found, text = server.send(path, body)
    error = json.loads(text)["error"]
    assert (found, error["param"], error["type"]) == (status, field, "invalid_request_error") and error["message"]


def test_every_route_but_health_needs_the_key(server):
    gets = ["/v1/models", "/v1/models/tiny", "/flush_cache", "/get_server_info", "/metrics", "/stats"]
    for key in None, "wrong":
        assert {server.send(path, key=key)[0] for path in gets} == {401}
        assert {server.send(path, {}, key)[0] for path in (CHAT, COMPLETIONS, "/generate", "/speculation")} == {401}
        assert server.send("/health", key=key)[0] == 200
    assert all(status == 200 and "sesame" not in text for status, text in map(server.send, gets))
    assert [model.id for model in server.client.models.list()] == ["tiny"]


def test_the_proxy_lists_no_routes_and_refuses_a_body_by_its_length(server):
    assert server.send("/-/routes", key=None) == (200, "success")
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 335000000\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_cache_and_speculation_can_be_controlled(server):
    def ask():
        answer = server.json(COMPLETIONS, {"prompt": "x" * 40, "ignore_eos": True})
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["speculation"]["accepted"] > 0

    assert [ask(), ask()] == [(0, True), (32, True)]
    assert server.json("/flush_cache", {})["flushed_pages"] > 0
    assert server.json("/speculation", {"enabled": False})["drafting"] == "switched off"
    assert ask() == (0, False)
    assert server.json("/speculation", {"enabled": True})["drafting"] == "on"


def test_another_process_connects_by_name(server, plain):
    flags = ["Hi", "--seed", "4", "--max-tokens", "20", "--connect", server.name]
    done = subprocess.run([sys.executable, "-m", "draftwood", "generate", *flags], capture_output=True)
    assert done.stdout.decode() == plain.chat(user("Hi"), seed=4, max_tokens=20).text + "\n", done.stderr


def test_shutdown_drains_the_running_requests_and_leaves_no_process(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    with ThreadPoolExecutor() as client:
        body = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream_options": {"include_usage": True}}
        events = client.submit(server.events, COMPLETIONS, body)
        wait_until(lambda: server.stats()["running"] == 1)
        with suspended(rank_of(server)):  # The request cannot end meanwhile.
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Finishing the running requests" in server.log.read_text())
            wait_until(lambda: server.send("/v1/models")[0] != 200)
            status, text = server.send(COMPLETIONS, {"prompt": "a"})
            assert (status, json.loads(text)["error"]["type"]) == (503, "server_error") and not events.done()
        assert events.result()[-1]["usage"]["completion_tokens"] == 3000
    assert server.process.wait(120) == 0
    assert not [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
    assert "Traceback" not in server.log.read_text()
