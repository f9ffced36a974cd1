"""Fields that clients send, and the small routes, through OpenAI's client and plain HTTP."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from draftwood import ConfigError, __version__
from draftwood.launch.serve import gate
from tests.support.engines import assert_drains, start, user, wait_until
from tests.support.models.checkpoints import write_reciter
from tests.support.servers import serving

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}[end]{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker }}{{ reasoning_effort }}"
    "{{ '<think>' if enable_thinking else '<|go|>' }}{% endif %}"
)
PIECES = ["<think>", "hm", "</think>", "<|go|>", "one ", "two ", "<|sign|>", "three"]
CALL = ['<tool_call>\n{"name": "', 'sow", "arguments": {}}\n</tool_call>']
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("sow", "reap")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), PIECES, TEMPLATE)


@pytest.fixture(scope="module")
def server(model):
    with start(model, default_chat_template_kwargs='{"speaker": "owl"}') as engine, serving(engine) as server:
        yield server


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    model = write_reciter(tmp_path_factory.mktemp("caller"), ["<|go|>", *CALL], TEMPLATE)
    with start(model) as engine, serving(engine) as server:
        yield server


def chat(server, messages=None, stream=False, **fields):
    create, fields = server.client.chat.completions.create, {"max_tokens": 60, "temperature": 0} | fields
    return create(model="any", messages=messages or user("a"), stream=stream, extra_body=fields)


def rendered(server, messages=None, **fields):
    tokens = server.json("/tokenize", {"messages": messages or user("a"), **fields})["tokens"]
    return server.json("/detokenize", {"tokens": tokens})["prompt"]


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"verbosity": "low", "chat_template_kwargs": []}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"thinking": True}, True),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, False),
        ({"thinking": True, "chat_template_kwargs": {"thinking": False}}, False),
    ],
)
def test_each_switch_of_thinking(server, fields, thinks):
    message = chat(server, **fields).choices[0].message
    assert (message.content, message.model_extra.get("reasoning_content")) == (
        "one two three",
        "hm" if thinks else None,
    )


def test_a_requests_variables_come_before_the_servers(server, model):
    assert rendered(server, reasoning_effort="low") == "[user]|a[end]owllow<think>"
    assert rendered(server, chat_template_kwargs={"speaker": "elk"}) == "[user]|a[end]elk<|go|>"
    with start(model, default_chat_template_kwargs={"enable_thinking": True}) as engine:
        assert engine.chat(user("a"), temperature=0).reasoning == "hm"
        assert engine.chat(user("a"), temperature=0, chat_template_kwargs={"thinking": False}).reasoning == ""
    with pytest.raises(ConfigError, match="default_chat_template_kwargs must be a mapping without"):
        start(model, default_chat_template_kwargs={"tokenize": True})


@pytest.mark.parametrize(
    ("begun", "reasoning", "rest"), [("one ", None, "two three"), ("<think>hm", "", "one two three")]
)
def test_an_assistants_message_is_continued(server, model, begun, reasoning, rest):
    messages = [*user("a"), {"role": "assistant", "content": begun}]
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert server.json("/tokenize", {"messages": messages, "continue_final_message": True})["tokens"] == expected
    message = chat(server, messages, continue_final_message=True, add_generation_prompt=False).choices[0].message
    assert (message.model_extra.get("reasoning_content"), message.content) == (reasoning, rest)
    assert rendered(server, messages, add_generation_prompt=False).endswith(f"{begun}[end]")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"skip_special_tokens": False}, "<|go|>one two <|sign|>three"),
        ({"stop": ["wo"]}, "one t"),
        ({"stop": ["wo"], "include_stop_str_in_output": True}, "one two"),
        ({"stop": ["e tw"], "no_stop_trim": True}, "one tw"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "<|go|>one two <|sign|>three</s>"),
    ],
)
def test_special_tokens_and_stop_strings_can_be_kept(server, fields, text):
    fields = fields | {"thinking": True}
    assert chat(server, **fields).choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True, **fields)) == text


def test_each_kind_of_part(server):
    parts = [{"type": "thinking", "thinking": "t", "signature": ""}, {"type": "refusal", "refusal": "no"}]
    messages = [*user([{"type": "input_text", "text": "a"}]), {"role": "assistant", "content": parts}]
    messages += [{"role": "assistant", "content": None, "refusal": "never"}]
    assert rendered(server, messages).startswith("[user]|a[end][assistant]t|no[end][assistant]|never[end]")
    for part, problem in ({"type": "refusal"}, r"content\[0\].refusal is missing"), (parts[0], "only an assistant"):
        with pytest.raises(openai.BadRequestError, match=problem):
            chat(server, user([part]))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_and_all_are_shown(caller, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    assert chat(caller, tools=TOOLS).choices[0].message.tool_calls[0].function.name == "sow"
    assert chat(caller, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls[0].function.name == "reap"
    assert rendered(caller, tools=TOOLS, tool_choice=choice) == rendered(caller, tools=TOOLS)
    with pytest.raises(openai.BadRequestError, match="allows the function reap, which is not in tools"):
        chat(caller, tools=TOOLS[:1], tool_choice=choice)


def test_the_older_functions(caller):
    functions = [tool["function"] for tool in TOOLS]
    (choice,) = chat(caller, functions=functions).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, call.arguments, choice.message.tool_calls) == (
        "function_call",
        "sow",
        "{}",
        None,
    )
    chunks = [chunk.choices[0] for chunk in chat(caller, stream=True, functions=functions)]
    calls = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert "".join((each.name or "") + each.arguments for each in calls) == "sow{}"
    assert chunks[-1].finish_reason == "function_call"
    assert (
        chat(caller, functions=functions, function_call={"name": "reap"}).choices[0].message.function_call.name
        == "reap"
    )

    older = [
        {"role": "assistant", "function_call": call.model_dump()},
        {"role": "function", "name": "sow", "content": "b"},
    ]
    newer = [{"role": "assistant", "tool_calls": [{"function": call.model_dump()}]}, {"role": "tool", "content": "b"}]
    assert rendered(caller, user("a") + older) == rendered(caller, user("a") + newer)
    with pytest.raises(openai.BadRequestError, match="cannot also have tools"):
        chat(caller, functions=functions, tools=TOOLS)


def test_function_call_none_also_holds_for_tools(caller):
    assert chat(caller, tools=TOOLS, function_call="none").choices[0].message.tool_calls is None


def test_results_are_shown_in_the_order_of_their_calls(caller):
    calls = [{"id": name, "function": {"name": name}} for name in ("sow", "reap")]
    first, second = ({"role": "tool", "tool_call_id": call["id"], "content": f"did {call['id']}"} for call in calls)
    asked = [*user("a"), {"role": "assistant", "tool_calls": calls}]
    assert rendered(caller, [*asked, second, first]) == (text := rendered(caller, [*asked, first, second]))
    assert text.index("did sow") < text.index("did reap")


def test_a_response_whose_call_a_stop_string_cuts_is_incomplete(caller):
    tools = [{"type": "function", "name": "sow"}]
    response = caller.client.responses.create(model="", input="a", tools=tools, temperature=0, extra_body={"stop": "}"})
    assert (response.status, response.output[-1].type, response.output[-1].status) == (
        "incomplete",
        "function_call",
        "incomplete",
    )


def test_json_that_a_message_has_begun_is_not_started_again(server):
    messages = [*user("a"), {"role": "assistant", "content": '{"a":'}]
    with pytest.raises(openai.BadRequestError, match="cannot be continued under a JSON schema"):
        chat(server, messages, continue_final_message=True, response_format={"type": "json_object"})
    assert chat(server, messages, continue_final_message=True, regex="1}").choices[0].message.content == "1}"
    assert chat(server, user("<think> one "), continue_final_message=True).choices[0].message.content == "two three"


def test_a_tool_that_a_system_message_defines_stays_text(server):
    def count(description):
        tool = {"name": "f", "description": description, "input_schema": {}}
        system = [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}]
        return server.json("/v1/messages/count_tokens", {"system": system, "messages": user("a")})["input_tokens"]

    assert count("<think>") == count("<thonk>")


def test_a_caller_can_name_its_request(server):
    assert (chat(server, request_id="x").id, chat(server, rid="y").id) == ("chatcmpl-x", "y")
    for rid, expected in ("z", ["z_0", "z_1"]), (["p", "q"], ["p", "q"]):
        body = {"text": ["a", "b"], "rid": rid, "sampling_params": {"max_new_tokens": 1}}
        assert [answer["meta_info"]["id"] for answer in server.json("/generate", body)] == expected
        assert {event["meta_info"]["id"] for event in server.events("/generate", body)} == {*expected}


def test_generate_takes_the_body_of_sglangs_benchmark(server):
    body = {"text": "one ", "sampling_params": {"temperature": 0.0, "max_new_tokens": 2, "ignore_eos": True}}
    body |= {"lora_path": None, "return_logprob": False, "return_routed_experts": False, "logprob_start_len": -1}
    facts = [event["meta_info"] for event in server.events("/generate", body)]
    assert [(each["prompt_tokens"], each["completion_tokens"]) for each in facts] == [(1, 1), (1, 2)]


def test_only_its_own_key_can_abort_a_request(thinker):
    body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 16, "request_id": "long"}
    with (
        start(thinker, api_key=["a", "b"], max_running_requests=1, max_queued_requests=32) as engine,
        serving(engine) as server,
        ThreadPoolExecutor() as pool,
    ):
        for asked in {"rid": "long"}, {"rid": "cmpl-long"}, {"abort_all": True}:
            answer = pool.submit(server.send, "/v1/completions", body, "a")
            wait_until(lambda: engine.stats()["running"])
            counts = [json.loads(server.send("/abort_request", asked, key)[1])["aborted"] for key in "ba"]
            assert counts == [0, 1] and "The request was aborted." in answer.result()[1]
            assert_drains(engine)
        assert server.send("/abort_request", {}, "a")[0] == 400


def test_tokens_are_the_tokenizers_even_past_the_context(server, model):
    theirs, text = transformers.AutoTokenizer.from_pretrained(model), "é one <|go|>" * 600
    found = server.json("/tokenize", {"prompt": text, "return_token_strs": True})
    assert found["tokens"] == theirs.encode(text) and found["token_strs"] == theirs.tokenize(text)
    assert found["count"] == len(found["tokens"]) > found["max_model_len"]
    assert server.json("/detokenize", {"tokens": found["tokens"]}) == {"prompt": text}
    wrong = [{}, {"prompt": 1}, {"prompt": "a", "tools": TOOLS}, {"messages": []}, {"prompt": "a" * 300_000}]
    assert {server.send("/tokenize", body)[0] for body in wrong} == {400}
    assert {
        server.send("/detokenize", body)[0]
        for body in [{}, {"tokens": [-1]}, {"tokens": [10**30]}, {"tokens": [1] * 9999}]
    } == {400}


def test_the_small_routes(server, model):
    assert server.json("/version") == {"version": __version__}
    assert server.json("/model_info")["model_path"] == server.json("/server_info")["model_path"] == model
    assert server.json("/health_generate") == {"status": "ok"}
    paths = server.json("/openapi.json")["paths"]
    assert "post" in paths["/tokenize"] and all(path[1:].startswith(("v1/", *gate._ROUTES)) for path in paths)
    status, text = server.send("/v1/embeddings", {})
    assert (status, json.loads(text)["error"]["message"][:32]) == (404, "There is no route /v1/embeddings")
    assert json.loads(server.send("/v1/messages/batches", {})[1])["error"]["type"] == "not_found_error"


def allowed_origin(server, origin, method, **headers):
    request = urllib.request.Request(f"{server.url}/v1/models", None, {"Origin": origin, **headers}, method=method)
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers["Access-Control-Allow-Origin"]


def test_browsers_get_in_only_from_listed_origins(server, model):
    ours, other = "https://chat.example.com", "https://example.org"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert allowed_origin(server, ours, "OPTIONS", **preflight) == (405, None)
    with start(model, allowed_origins=[ours], api_key="k") as engine, serving(engine) as guarded:
        assert allowed_origin(guarded, ours, "OPTIONS", **preflight) == (200, ours)
        assert allowed_origin(guarded, other, "OPTIONS", **preflight) == (400, None)
        assert allowed_origin(guarded, ours, "GET") == (401, ours)
        assert allowed_origin(guarded, ours, "GET", **{"x-api-key": "k"}) == (200, ours)
        assert allowed_origin(guarded, other, "GET", **{"x-api-key": "k"}) == (200, None)
