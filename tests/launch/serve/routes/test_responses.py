"""The Responses API through OpenAI's own clients, from models that recite their answers."""

import asyncio
import contextlib
import importlib.util
import itertools
import json
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.engines import assert_drains, start, user, wait_until
from tests.support.models.checkpoints import write_reciter
from tests.support.servers import Server, serving
from tests.support.targets import faulty

# The model thinks and calls after a user's turn, and answers after a tool's. A history is written as the model writes.
TEMPLATE = (
    "{% if tools %}{{ tools | map(attribute='function') | list | tojson }}<tool_call>{% endif %}"
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content else '<done>' }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\\n' }}<tool_call>{{ '\\n' }}{{ c.function | tojson }}{{ '\\n' }}</tool_call>"
    "{% endfor %}</s>{% endfor %}"
    "assistant:{{ '<done>' if messages[-1].role == 'tool' or enable_thinking is false else '<think>' }}"
)
THOUGHT, ARGUMENTS, ANSWER = "Hm, a day of rest.", '{"input": "a\\nb"}', '{"day": 7}'
THINKING = ["<think>", "Hm, ", "a day of rest.", "</think>"]
CALL = ["\n<tool_call>", '\n{"name": "week__plan", "arguments": ', '{"input": ', '"a\\nb"}', "}\n</tool_call>"]
ANSWERING = ["</s>", "<done>", '{"day"', ": 7}"]

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
PLAN = {"type": "function", "name": "week__plan", "parameters": SCHEMA, "strict": False}
LOGPROBS = "message.output_text.logprobs"
EVENT = TypeAdapter(ResponseStreamEvent)


class Day(BaseModel):
    day: int


@contextlib.contextmanager
def reciting(folder, pieces, template=TEMPLATE, **settings):
    with start(write_reciter(folder, pieces, template), **settings) as engine, serving(engine) as server:
        yield Server(server.port, "one")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pieces = [*THINKING, "Look.", *CALL, *ANSWERING]
    with reciting(tmp_path_factory.mktemp("reciter"), pieces, api_key=["one", "two"]) as server:
        yield server


def create(server, **body):
    return Response.model_validate(server.json("/v1/responses", {"input": "Go", "temperature": 0} | body)).to_dict()


def stream(server, **body):
    """The events, each checked against OpenAI's type for it."""
    status, text = server.send("/v1/responses", {"input": "Go", "temperature": 0, "stream": True} | body)
    assert status == 200, text
    events = []
    for number, block in enumerate(text.strip().split("\n\n")):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, number) == (f"event: {EVENT.validate_python(event).type}", event["sequence_number"])
    return events


def streamed(server, **body):
    return stream(server, **body)[-1]["response"]


def refusal(server, **body):
    status, text = server.send("/v1/responses", {"input": "Go"} | body)
    assert status == 400, text
    return json.loads(text)["error"]


def result_of(response, output="Fine."):
    call = response["output"][-1]
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


def test_a_response_is_the_chat_completion_of_its_items(server):
    response = create(server, instructions="Be kind.", tools=[PLAN], metadata={"a": "b"})
    thought, message, call = response["output"]
    assert (thought["content"][0]["text"], message["content"][0]["text"]) == (THOUGHT, "Look.")
    assert (call["type"], call["name"], call["arguments"]) == ("function_call", "week__plan", ARGUMENTS)
    assert (response["status"], response["tools"], response["metadata"]) == ("completed", [PLAN], {"a": "b"})
    function = {name: value for name, value in PLAN.items() if name != "type"}
    chat = server.client.chat.completions.create(
        model="any",
        messages=[{"role": "system", "content": "Be kind."}, *user("Go")],
        tools=[{"type": "function", "function": function}],
        temperature=0,
    ).usage
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (chat.prompt_tokens, chat.completion_tokens)
    assert usage["output_tokens_details"]["reasoning_tokens"] == chat.completion_tokens_details.reasoning_tokens == 3
    assert chat.prompt_tokens_details.cached_tokens == (chat.prompt_tokens - 1) // 16 * 16  # The very same prompt.


def test_events_come_in_order_and_add_up_to_the_response(server):
    events = stream(server, tools=[PLAN])
    item, part = ["output_item.added", "content_part.added"], ["content_part.done", "output_item.done"]
    assert [kind for kind, _ in itertools.groupby(event["type"].removeprefix("response.") for event in events)] == [
        *["created", "in_progress"],
        *[*item, "reasoning_text.delta", "reasoning_text.done", *part],
        *[*item, "output_text.delta", "output_text.done", *part],
        *["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"],
        "completed",
    ]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == output
    texts = ["".join(e["delta"] for e in events if "delta" in e and e["item_id"] == each["id"]) for each in output]
    assert texts == [THOUGHT, "Look.", ARGUMENTS]
    assert without_ids(output) == without_ids(create(server, tools=[PLAN])["output"])


def test_the_clients_helpers_stream_and_parse(server):
    asked = {"model": "any", "input": "When?", "text_format": Day, "reasoning": {"effort": "none"}, "temperature": 0}
    assert server.client.responses.parse(**asked).output_parsed == Day(day=7)
    with server.client.responses.stream(**asked) as events:
        assert [event.snapshot for event in events if event.type == "response.output_text.delta"][-1] == ANSWER
        assert events.get_final_response().output_parsed == Day(day=7)
    form = {"type": "json_schema", "name": "day", "schema": {"enum": ["Monday"]}}
    held = create(server, text={"format": form}, reasoning={"effort": "none"})
    assert json.loads(held["output"][-1]["content"][0]["text"]) == "Monday"


@pytest.mark.parametrize("send", [create, streamed])
def test_logprobs_are_those_of_the_text_alone(server, send):
    first = send(server, tools=[PLAN], include=[LOGPROBS], top_logprobs=2)
    (entry,) = first["output"][1]["content"][0]["logprobs"]
    assert (entry["token"], bytes(entry["bytes"]), len(entry["top_logprobs"])) == ("Look.", b"Look.", 2)
    second = send(server, previous_response_id=first["id"], input=[result_of(first)], include=[LOGPROBS])
    assert [entry["token"] for entry in second["output"][0]["content"][0]["logprobs"]] == ANSWERING[2:]


def test_text_after_a_call_is_kept_and_never_gets_the_calls_logprobs(tmp_path):
    with reciting(tmp_path, [*THINKING, *CALL, "Done."]) as server:
        for send in create, streamed:
            first = send(server, tools=[PLAN], include=[LOGPROBS])
            items = {item["type"]: item for item in first["output"]}
            assert [items["message"]["content"][0][key] for key in ("text", "logprobs")] == ["Done.", []]
            assert items["function_call"]["arguments"] == ARGUMENTS


@pytest.mark.parametrize(("limit", "kind"), [(1, "reasoning"), (7, "function_call")])
def test_an_answer_that_is_cut_off_says_so(server, limit, kind):
    last = stream(server, tools=[PLAN], max_output_tokens=limit)[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [last["response"]["output"][-1][key] for key in ("type", "status")] == [kind, "incomplete"]


def only_encrypted(item):
    return {key: value for key, value in item.items() if (item["type"], key) != ("reasoning", "content")}


RESENDING = {
    "previous_response_id": None,
    "items": lambda item: item,
    "references": lambda item: {"type": "item_reference", "id": item["id"]},
    "encrypted_content": only_encrypted,
}


@pytest.mark.parametrize("way", RESENDING)
@pytest.mark.parametrize("tool", [PLAN, {"type": "custom", "name": "week__plan"}], ids=["function", "custom"])
def test_each_turn_of_an_agent_finds_the_one_before_in_the_cache(server, way, tool):
    asked = {"instructions": way, "tools": [tool], "include": ["reasoning.encrypted_content"]}
    history, last = user("Go"), streamed(server, **asked)
    for turn in range(5):
        news = user("Again") if turn % 2 else [result_of(last, "It went well, all in all.")]
        if RESENDING[way]:
            history += [*map(RESENDING[way], last["output"]), *news]
        given = {"input": history} if RESENDING[way] else {"input": news, "previous_response_id": last["id"]}
        before, last = last["usage"], streamed(server, **asked, **given)
        assert last["usage"]["input_tokens_details"]["cached_tokens"] >= (before["total_tokens"] - 1) // 16 * 16 > 0


def test_qwens_template_keeps_the_thinking_of_a_tool_loop_in_the_cache(tmp_path):
    template = (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/qwen3_5_think.jinja").read_text()
    call = [
        "\n\n<tool_call>\n<function=week__plan>",
        "\n<parameter=input>\nrest\n</parameter>\n</function>\n</tool_call>",
    ]
    thinking = ["<think>", "\n", *(f"Step {number}; " for number in range(20)), "Go on.\n", "</think>"]
    with reciting(tmp_path, [*thinking, *call], template) as server:
        last = create(server, tools=[PLAN], input=[{"role": "developer", "content": "Be kind."}, *user("Go")])
        for _ in range(3):
            before = last["usage"]
            last = create(server, tools=[PLAN], previous_response_id=last["id"], input=[result_of(last)])
            assert [item["type"] for item in last["output"]] == ["reasoning", "function_call"]
            assert last["usage"]["input_tokens_details"]["cached_tokens"] >= (before["total_tokens"] - 1) // 16 * 16


def test_a_stored_response_is_its_keys_alone_until_it_is_deleted(server):
    made, other = create(server, tools=[PLAN]), Server(server.port, "two")
    assert server.client.responses.retrieve(made["id"]).to_dict() == made

    def assert_gone(caller, response):
        error = refusal(caller, previous_response_id=response["id"])
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
        assert "not found" in refusal(caller, input=[{"id": response["output"][0]["id"]}])["message"]
        for method in caller.client.responses.retrieve, caller.client.responses.delete:
            with pytest.raises(openai.NotFoundError, match=response["id"]):
                method(response["id"])

    assert_gone(other, made)
    assert_gone(server, create(server, store=False))
    server.client.responses.delete(made["id"])
    assert_gone(server, made)


def test_instructions_do_not_carry_over(server):
    ids = [create(server, instructions=text)["id"] for text in (None, "Be kind.")]
    assert len({create(server, previous_response_id=each)["usage"]["input_tokens"] for each in ids}) == 1


@pytest.mark.parametrize("place", ["tools", "additional_tools", "tool_search_output"])
def test_what_codex_sends(server, place):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a" LF "b"'}
    member = {"type": "custom", "name": "plan", "format": grammar}
    week = [{"type": "namespace", "name": "week", "description": "Days.", "tools": [member]}]
    search = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "plan"}}
    opening = {"tools": [], "additional_tools": [{"type": place, "role": "developer", "tools": week}]}
    opening["tool_search_output"] = [search, {"type": place, "call_id": "s", "tools": week}]
    items = [*opening[place], {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]}]
    asked = {
        "tools": [{"type": "web_search", "external_web_access": False}, *week * (place == "tools")],
        "client_metadata": {"thread_id": "1"},
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "1",
    }
    *_, delta, _, _, last = stream(server, input=items, **asked)
    call = (response := last["response"])["output"][-1]
    assert [call[key] for key in ("type", "namespace", "name", "input")] == ["custom_tool_call", "week", "plan", "a\nb"]
    assert delta["delta"] == "a\nb" and "web_search" not in json.dumps(response)
    picture = result_of(response, [{"type": "input_image", "image_url": "data:"}])
    assert streamed(server, input=[*items, *response["output"], picture], **asked)["status"] == "completed"


def test_a_choice_of_tool_and_a_custom_tools_regex_are_enforced(server):
    tools = [PLAN, {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex"}}]
    tools[1]["format"]["definition"] = "yes|no"
    named = {"type": "custom", "name": "pick"}
    for choice in named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        call = create(server, tools=tools, tool_choice=choice, parallel_tool_calls=False)["output"][-1]
        assert call["name"] == "pick" and call["input"] in ("yes", "no")
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {}}}
    call = streamed(server, tools=[search], tool_choice="required", parallel_tool_calls=False)["output"][-1]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {})


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"tools": [PLAN, {"type": "web_search"}]}, "tools", "tools[1] has the type 'web_search'"),
        ({"tools": [{"type": "mcp"}], "client_metadata": {}}, "tools", "'mcp'"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools", "tools[0].name is missing"),
        ({"tools": [PLAN, PLAN]}, "tools", "second tool named week__plan"),
        ({"tools": [PLAN], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": None}, "input", "lacks input"),
        ({"input": 7}, "input", "input must be a string or a list"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input", "input[0].role must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input[0].content[0] has"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input", "input[0].call_id is missing"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input", "'web_search_call'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "draftwood:!"}]}, "input", "damaged"),
        ({"input": user("a") * 16_385}, "input", "limit is 16,384"),
        ({"input": "a" * 3000}, "input", "maximum context length"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "text.format.schema is missing"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "day"}}}}, "text.format", "malformed"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"n": 2}, "n", "one answer"),
        ({"colour": 1}, "colour", "Unsupported field"),
    ],
)
def test_a_refusal_names_the_field_in_the_callers_words(server, body, field, words, is_stream):
    error = refusal(server, stream=is_stream, **body)
    assert error["param"] == field and words in error["message"]


def test_a_fault_in_mid_stream_ends_it_as_failed_and_a_disconnect_aborts(tiny_chat):
    with start(tiny_chat, edit=faulty(nan_token=200, pass_seconds=0.01)) as engine, serving(engine) as server:
        *_, error, last = stream(server, logit_bias={"200": 100})
        assert (error["type"], last["type"]) == ("error", "response.failed") and "NaN" in error["message"]
        assert server.send(f"/v1/responses/{last['response']['id']}")[0] == 404
        with server.open("/v1/responses", {"input": "a", "stream": True, "logit_bias": {"40": 100}}):
            wait_until(lambda: engine.stats()["running"])
        assert_drains(engine)
        assert [s.value for s in server.samples() if s.labels.get("outcome") == "aborted"] == [1]


def test_drafted_runs_that_span_items_give_the_same_items(server, tmp_path):
    model = write_reciter(tmp_path, [*THINKING, "Look.", *CALL, *ANSWERING], TEMPLATE)
    with start(model, speculative_draft_model_path=model) as engine, serving(engine) as drafting:
        drafted, plain = (streamed(each, tools=[PLAN], include=[LOGPROBS]) for each in (drafting, server))
    assert without_ids(drafted["output"]) == without_ids(plain["output"])
    assert drafted["speculation"]["accept_length"] > 2


@pytest.mark.slow
def test_the_agents_sdk_calls_a_tool_and_gives_its_output_type(tmp_path):
    import agents

    agents.set_tracing_disabled(True)
    plans = []

    @agents.function_tool
    def week__plan(input: str) -> str:
        plans.append(input)
        return "Fine."

    async def run(server):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            agent = agents.Agent("Planner", model="any", instructions="Plan.", tools=[week__plan], output_type=Day)
            whole = await agents.Runner.run(agent, "Go", run_config=config)
            chained = agents.Runner.run_streamed(agent, "Go", run_config=config, auto_previous_response_id=True)
            assert [event async for event in chained.stream_events()]
            return whole, chained

    with reciting(tmp_path, [*THINKING, *CALL, *ANSWERING]) as server:
        results = asyncio.run(run(server))
    assert plans == ["a\nb"] * 2
    for result in results:
        first, second = (response.usage for response in result.raw_responses)
        assert result.final_output == Day(day=7) and result.new_items[0].type == "reasoning_item"
        assert second.input_tokens_details.cached_tokens >= (first.total_tokens - 1) // 16 * 16
