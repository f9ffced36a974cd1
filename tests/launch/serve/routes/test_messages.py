"""Anthropic's own client against a server, whose model recites a thought, some text and a call."""

import json
import re
from unittest import mock

import anthropic
import pydantic
import pytest

from draftwood.core.errors import GenerationError
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.protocol.anthropic.bodies import read_prompt
from draftwood.text.conversation import MEDIA_NOTE
from tests.support.engines import assert_drains, start, user
from tests.support.models.checkpoints import write_reciter
from tests.support.servers import serving

ROUTE = "/v1/messages"
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }}{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
CALLS = {
    "hermes": [
        *['<tool_call>\n{"name": "plan", ', '"arguments": {"day": 7', "}}\n</tool_call>\n"],
        *['<tool_call>\n{"name": "rest", ', '"arguments": {}}\n</tool_call>'],
    ],
    "kimi_k2": [
        *["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions.plan:0", "<|tool_call_argument_begin|>"],
        *['{"day": 7', "}", "<|tool_call_end|>", "<|tool_calls_section_end|>"],
    ],
}
DAY = {"type": "object", "properties": {"day": {"enum": [1, 2]}}, "required": ["day"], "additionalProperties": False}
PLAN, REST = {"name": "plan", "input_schema": DAY}, {"name": "rest", "input_schema": {"type": "object"}}
ASK = {"model": "claude-any", "max_tokens": 200, "messages": user("Go")}
AGENT = ASK | {"tools": [PLAN, REST], "thinking": {"type": "enabled", "budget_tokens": 1024}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def serve(folder, parser):
    pieces = ["<think>", "Hm.", " So.", "</think>", "Look.", " Now.", *CALLS[parser]]
    model = write_reciter(folder, pieces, TEMPLATE)
    settings = {"tool_call_parser": parser, "speculative_draft_model_path": model, "api_key": ("one", "two")}
    with start(model, **settings) as engine, serving(engine) as server:
        server.key, server.engine = "one", engine
        server.anthropic = client_of(server, api_key="one")
        yield server


def client_of(server, **key):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **key)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("hermes"), "hermes")


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("kimi"), "kimi_k2")


def said(message):
    """Its blocks, without their ids."""
    fields = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, name) for name in fields[block.type])) for block in message.content]


def answer(server, body):
    """The whole message, which a stream must add up to."""
    whole = server.anthropic.messages.create(**body)
    with server.anthropic.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    assert (said(streamed), streamed.stop_reason) == (said(whole), whole.stop_reason)
    assert (streamed.stop_sequence, streamed.usage.output_tokens) == (whole.stop_sequence, whole.usage.output_tokens)
    return whole


def events_of(server, body):
    status, text = server.send(ROUTE, body | {"stream": True})
    assert status == 200, text
    pairs = [re.fullmatch(r"event: (\w+)\ndata: (.+)", event).groups() for event in text.strip().split("\n\n")]
    assert all(json.loads(data)["type"] == name for name, data in pairs)
    return [json.loads(data) for _, data in pairs]


def test_thinking_text_and_calls_come_as_blocks(server):
    message = answer(server, AGENT)
    calls = [("tool_use", "plan", {"day": 7}), ("tool_use", "rest", {})]
    assert said(message) == [("thinking", "Hm. So."), ("text", "Look. Now."), *calls]
    assert (message.stop_reason, message.role, message.usage.output_tokens) == ("tool_use", "assistant", 11)
    assert message.usage.output_tokens_details.thinking_tokens == 3 and message.content[0].signature
    anthropic.types.Message.model_validate(server.json(ROUTE, AGENT))


def accepted_so_far(server):
    return sum(sample.value for sample in server.samples() if sample.name == "draftwood_accepted_tokens_total")


@pytest.mark.parametrize("is_drafting", [False, True])
def test_events_come_in_anthropics_order(server, is_drafting):
    server.engine.set_speculation(enabled=is_drafting)
    before, events = accepted_so_far(server), events_of(server, AGENT)
    assert (accepted_so_far(server) > before) == is_drafting
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    inner = [event.get("content_block") or event.get("delta") or {} for event in events]
    names = [
        f"{part.get('type', event['type'])}{event.get('index', '')}" for event, part in zip(events, inner, strict=True)
    ]
    assert re.fullmatch(
        "message_start thinking0 (thinking_delta0 )+signature_delta0 content_block_stop0 "
        "text1 (text_delta1 )+content_block_stop1 tool_use2 (input_json_delta2 )+content_block_stop2 "
        "tool_use3 (input_json_delta3 )+content_block_stop3 message_delta message_stop",
        " ".join(names),
    )
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert all(first[name] == last[name] for name in ("input_tokens", "cache_read_input_tokens"))


def test_it_thinks_only_when_it_is_asked_to(server):
    def first(**fields):
        return answer(server, ASK | fields).content[0].type

    assert first() == first(thinking={"type": "disabled"}) == first(output_config={"effort": "high"}) == "text"
    assert first(thinking={"type": "adaptive"}) == "thinking"
    assert first(extra_body={"chat_template_kwargs": {"enable_thinking": True}}) == "thinking"


def test_each_way_to_stop_has_its_reason(server):
    assert answer(server, ASK).stop_reason == "end_turn"
    stopped = answer(server, ASK | {"stop_sequences": ["never", "k. N"]})
    assert (said(stopped), stopped.stop_reason, stopped.stop_sequence) == ([("text", "Loo")], "stop_sequence", "k. N")
    short = answer(server, ASK | {"max_tokens": 1})
    assert (said(short), short.stop_reason) == ([("text", "Look.")], "max_tokens")
    room = server.stats()["context_length"] - server.json(f"{ROUTE}/count_tokens", ASK)["input_tokens"]
    full = answer(server, ASK | {"messages": user("Go" + "o" * (room - 2))})
    assert (said(full), full.stop_reason) == ([("text", "Look. Now.")], "model_context_window_exceeded")


def test_a_call_that_is_cut_off_has_no_input(server):
    message = server.anthropic.messages.create(**AGENT | {"max_tokens": 7})
    assert (said(message)[-1], message.stop_reason) == (("tool_use", "plan", {}), "max_tokens")


def test_a_prefilled_turn_is_continued(server):
    def after(text):
        return said(
            answer(server, ASK | {"max_tokens": 1, "messages": [*user("Go"), {"role": "assistant", "content": text}]})
        )

    assert after("Look.") == [("text", " Now.")]
    assert after("") == [("text", "Look.")]


def test_every_tool_choice(server):
    def blocks(**choice):
        message = answer(server, AGENT | {"tool_choice": choice, "extra_body": {"seed": 1}})
        return [block for block in said(message) if block[0] != "thinking"]

    assert [block[0] for block in blocks(type="none")] == ["text"]
    assert blocks(type="auto", disable_parallel_tool_use=True)[1:] == [("tool_use", "plan", {"day": 7})]
    assert {block[0] for block in blocks(type="any")} == {"tool_use"}
    assert blocks(type="tool", name="plan") in ([("tool_use", "plan", {"day": day})] for day in (1, 2))


def test_a_strict_tool_is_held_to_its_schema(server):
    body = AGENT | {
        "tools": [PLAN | {"strict": True}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    }
    assert server.anthropic.messages.create(**body, extra_body={"seed": 1}).content[-1].input["day"] in (1, 2)


def test_a_structured_output_is_parsed(server):
    class Verdict(pydantic.BaseModel):
        is_fine: bool

    message = server.anthropic.messages.parse(**ASK, output_format=Verdict, extra_body={"seed": 1})
    assert isinstance(message.parsed_output, Verdict) and message.stop_reason == "end_turn"


def test_clients_get_ids_that_they_accept_and_kimi_gets_its_own(kimi):
    first, second = (kimi.anthropic.messages.create(**AGENT) for _ in range(2))
    call = first.content[-1]
    assert re.fullmatch(r"toolu_[A-Za-z0-9]+", call.id) and call.id != second.content[-1].id
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done."}
    messages = [*user("Go"), {"role": "assistant", "content": first.content}, *user([result])]
    own = {"id": "functions.plan:0", "function": {"name": "plan", "arguments": {"day": 7}}}
    same = [
        *user("Go"),
        {"role": "assistant", "reasoning_content": "Hm. So.", "content": "Look. Now.", "tool_calls": [own]},
        {"role": "tool", "tool_call_id": "functions.plan:0", "content": "Done."},
    ]
    prompt_tokens = kimi.json("/v1/chat/completions", {"messages": same})["usage"]["prompt_tokens"]
    usage = kimi.anthropic.messages.create(**ASK | {"messages": messages}).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == prompt_tokens and usage.input_tokens <= 16


def test_a_deferred_tool_can_be_forced_once_it_is_loaded(server):
    tools = [REST, PLAN | {"defer_loading": True}]
    loading = {
        "role": "system",
        "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "plan"}}],
    }
    body = ASK | {"tools": tools, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "seed": 1}
    withdrawing = {
        "role": "system",
        "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "rest"}}],
    }
    assert server.json(ROUTE, body)["content"][0]["name"] == "rest"
    (call,) = server.json(ROUTE, body | {"messages": [*user("Go"), loading, withdrawing]})["content"]
    assert call["name"] == "plan" and call["input"]["day"] in (1, 2)


def test_tokens_are_counted_as_they_are_billed_and_cache_reads_apart(server):
    body = AGENT | {"system": "Count these words, which no other test sends."}
    server.json("/flush_cache")
    count = server.anthropic.messages.count_tokens(**{name: body[name] for name in body if name != "max_tokens"})
    cold, warm = (server.anthropic.messages.create(**body).usage for _ in range(2))
    assert (cold.input_tokens, cold.cache_read_input_tokens) == (count.input_tokens, 0)
    assert warm.cache_read_input_tokens == count.input_tokens - warm.input_tokens and 0 < warm.input_tokens <= 16
    assert client_of(server, api_key="two").messages.create(**body).usage.cache_read_input_tokens == 0


def test_a_prompt_that_is_too_long_is_counted_and_refused_in_anthropics_words(server):
    messages, most = user("o" * 3000), server.stats()["context_length"] - 1
    count = server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens
    for stream in False, True:
        with pytest.raises(anthropic.BadRequestError) as caught:
            server.anthropic.messages.create(**ASK | {"messages": messages}, stream=stream)
        assert caught.value.body["error"]["message"].startswith(f"prompt is too long: {count} tokens > {most} maximum")
    _, text = server.send(ROUTE, ASK | {"messages": user("o " * 500_000)})
    assert re.search(r"prompt is too long\D*\d+ tokens > \d+ maximum", text)


def test_a_key_comes_in_either_header(server):
    assert client_of(server, auth_token="two").messages.create(**ASK).stop_reason == "end_turn"
    for key in {"api_key": "three"}, {"auth_token": "three"}:
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client_of(server, **key).messages.create(**ASK)
        assert caught.value.body["error"]["type"] == "authentication_error"


def test_what_claude_code_sends_is_taken(server):
    marked = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    message = server.anthropic.beta.messages.create(
        **AGENT | {"max_tokens": 16_000, "thinking": {"type": "adaptive", "display": "omitted"}},
        system=[{"type": "text", "text": "Be brief.", **marked}],
        betas=["claude-code-20250219", "interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        metadata={"user_id": '{"session_id": "1"}'},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "xhigh"},
        extra_body={
            "tools": [PLAN | marked | {"type": "custom", "eager_input_streaming": True}, REST],
            "messages": [*user([{"type": "text", "text": "Go", **marked}]), {"role": "system", "content": "Hurry."}],
            "temperature": 1,
            "of_a_later_release": {},
        },
    )
    assert said(message) == said(answer(server, AGENT))


def result_of(*content):
    return user([{"type": "tool_result", "tool_use_id": "1", "content": list(content)}])


def test_an_image_in_a_tools_result_becomes_a_note():
    assert read_prompt({"messages": result_of(IMAGE)}).prompt[0]["content"] == MEDIA_NOTE


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"max_tokens": "9"}, "max_tokens must be"),
        ({"messages": []}, "messages must be a list of at least one"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
        ({"messages": user(5)}, "messages[0].content must be"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text is missing"),
        ({"messages": user([{"type": "text", "text": "a"}] * 4097)}, "messages[0].content has 4,097 items"),
        ({"messages": user(result_of()[0]["content"] * 4096) * 5}, "messages is past the limit"),
        ({"messages": user([IMAGE])}, "messages[0].content[0] has the type image"),
        ({"messages": result_of({"type": "video"})}, "messages[0].content[0].content[0] has the type video"),
        ({"system": [IMAGE]}, "system[0] has the type image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web"}]}, "tools[0] has the type web_search_20250305"),
        ({"tools": [{"name": "plan"}]}, "tools[0].input_schema is missing"),
        ({"tools": [{"name": "plan", "input_schema": {"type": "array"}}]}, "tools[0].input_schema must be"),
        ({"tools": [PLAN, PLAN]}, "tools has two tools named plan"),
        ({"tools": [PLAN], "tool_choice": {"type": "tool", "name": "rest"}}, "tool_choice.name must be"),
        ({"tool_choice": {"type": "any"}}, "tool_choice asks for a call"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"thinking": {"type": "deep"}}, "thinking.type must be"),
        ({"stop_sequences": [1]}, "stop_sequences must be"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema is missing"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"title": "a" * 2_000_000}}}},
            "output_config.format is",
        ),
        ({"mcp_servers": [{"name": "far"}]}, "Unsupported field mcp_servers"),
        ({"n": 2}, "n must be 1"),
    ],
)
def test_a_refusal_names_the_field_in_anthropics_words(server, fields, start):
    status, text = server.send(ROUTE, ASK | fields)
    body = json.loads(text)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith(start)


def test_a_failure_in_mid_stream_is_an_error_event(server):
    run = Dispatcher.arun

    async def failing(dispatcher, requests, **options):
        deltas = run(dispatcher, requests, **options)
        yield await anext(deltas)
        await deltas.aclose()
        raise GenerationError("A rank died.")

    with mock.patch.object(Dispatcher, "arun", failing):
        assert events_of(server, ASK)[-1] == {
            "type": "error",
            "error": {"type": "api_error", "message": "A rank died."},
        }
        with pytest.raises(anthropic.APIStatusError, match="A rank died"):
            list(server.anthropic.messages.create(**ASK, stream=True))
    assert_drains(server.engine)
