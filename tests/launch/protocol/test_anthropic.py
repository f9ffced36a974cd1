"""The translation alone: what a template is given, and the events of awkward steps."""

import json

import pytest

from draftwood.core.requests.outputs import Delta, ToolCall
from draftwood.launch.protocol.anthropic.answer import Answer
from draftwood.launch.protocol.anthropic.bodies import read_prompt
from draftwood.text.conversation import plain_messages
from tests.support.engines import user

PLAN = {"name": "plan", "description": "Plans.", "input_schema": {"type": "object"}}
REST = {"name": "rest", "description": "Rests.", "input_schema": {"type": "object"}, "defer_loading": True}


def text(words):
    return {"type": "text", "text": words}


def calling(*ids):
    calls = [{"type": "tool_use", "id": each, "name": "plan", "input": {}} for each in ids]
    return [*user("Go"), {"role": "assistant", "content": calls}]


def result(call, content, **more):
    return {"type": "tool_result", "tool_use_id": call, "content": content, **more}


def chat_of(messages, **fields):
    return read_prompt({"messages": messages, **fields}).requests()[0].prompt


def turns_of(messages, **fields):
    return [(message["role"], message["content"]) for message in chat_of(messages, **fields).messages]


def test_only_the_attribution_line_leaves_the_system_prompt():
    line = "x-anthropic-billing-header: cc_version=2.1.0; cch=12345;"
    for system in [text(line), text("One."), text("Two.")], f"{line}\nOne.\n\nTwo.":
        assert turns_of(user(line), system=system) == [("system", "One.\n\nTwo."), ("user", [text(line)])]
    assert turns_of(user("Go"), system=line) == turns_of(user("Go"))


def test_results_come_in_the_order_of_their_calls_and_before_the_users_words():
    blocks = [text("Stop."), result("c", None), result("b", "No.", is_error=True), result("a", [text("1"), text("2")])]
    expected = [("tool", "1\n2"), ("tool", "Error: No."), ("tool", ""), ("user", "Stop.")]
    shown = plain_messages(chat_of([*calling("a", "b", "c"), *user(blocks)]).messages, "", "")
    assert [(message["role"], message["content"]) for message in shown[2:]] == expected


def test_reminders_join_a_result_and_other_instructions_keep_their_place():
    reminder, late = "<system-reminder>List.</system-reminder>", {"role": "system", "content": "Hurry."}
    turns = turns_of([*calling("a"), *user([result("a", "Done."), text(reminder)]), late])
    assert turns[2:] == [("tool", f"Done.\n\n{reminder}\n\nHurry.")]
    assert turns_of([*user("Go"), late])[1] == ("system", "Hurry.")


def test_an_instruction_for_one_turn_is_cleared_by_the_next():
    messages = [*user("Go"), {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert ("system", "Hurry.") in turns_of(messages)
    assert ("system", "Hurry.") not in turns_of([*messages, {"role": "assistant", "content": "So."}, *user("More")])


def test_an_answer_in_several_messages_is_one_turn():
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}, text("A"), text("B")]
    messages = [*user("Go"), *({"role": "assistant", "content": [block]} for block in blocks), *user("More")]
    assert chat_of(messages).messages[1:-1] == [{"role": "assistant", "content": "AB", "reasoning_content": "Hm."}]


def test_a_deferred_tool_is_described_once_where_it_is_loaded():
    def names(chat):
        return [tool["function"]["name"] for tool in chat.tools.definitions], [f.name for f in chat.tools.functions]

    found = [{"type": "tool_reference", "tool_name": name} for name in ("rest", "rest", "gone")]
    assert names(chat_of(user("Go"), tools=[PLAN, REST])) == (["plan"], ["plan"])
    chat = chat_of([*calling("a"), *user([result("a", found)])], tools=[PLAN, REST])
    assert names(chat) == (["plan"], ["plan", "rest"]) and chat.messages[-1]["content"].count("Rests.") == 1

    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": REST}}
    chat = chat_of([*user("Go"), {"role": "system", "content": [inline]}], tools=[PLAN])
    assert names(chat) == (["plan"], ["plan", "rest"]) and "Rests." in chat.messages[-1]["content"]
    chosen = chat_of(user("Go"), tools=[PLAN, REST], tool_choice={"type": "tool", "name": "rest"})
    assert names(chosen) == (["plan", "rest"], ["rest"])


def test_the_examples_of_a_tool_reach_the_model():
    (tool,) = chat_of(user("Go"), tools=[PLAN | {"input_examples": [{"day": 3}]}]).tools.definitions
    assert tool["function"]["description"] == 'Plans.\n\nExamples of its input: [{"day": 3}]'


def test_a_wish_to_keep_all_thinking_reaches_the_template():
    def is_kept(keep):
        management = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        return chat_of(user("Go"), context_management=management).template_kwargs.get("preserve_thinking")

    assert is_kept("all") and is_kept({"type": "all"}) and not is_kept({"type": "thinking_turns", "value": 1})


@pytest.mark.parametrize("field", ["temperature", "top_p", "top_k", "min_p", "seed"])
def test_sampling_fields_reach_the_engine(field):
    (request,) = read_prompt({"messages": user("Go"), field: 1}).requests("team")
    assert (getattr(request.params, field), request.tenant) == (1, "team")


def test_one_step_can_end_a_call_say_something_and_begin_another():
    answer = Answer("model", 100)
    steps = [("", [(0, '{"a"')]), ("And", [(0, ": 1}"), (1, "{}")])]
    deltas = [
        Delta(
            0, [1], [(words, "target")], None, None, tool_calls=[ToolCall(n, "id", "plan", part) for n, part in calls]
        )
        for words, calls in steps
    ]
    blocks = []
    for event in (event for delta in deltas for event in answer.events(delta)):
        blocks += [""] * (event["type"] == "content_block_start")
        if event["type"] == "content_block_delta":
            assert event["index"] == len(blocks) - 1
            blocks[-1] += event["delta"].get("partial_json", event["delta"].get("text"))
    assert blocks == [json.dumps({"a": 1}), "And", "{}"]
