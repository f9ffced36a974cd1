"""Checks a request's messages, and puts them into the form that chat templates take."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwood.core.errors import RequestError
from draftwood.core.requests.validation import STOP_EARLY, Model, Text, expecting
from draftwood.text.tools.base import ToolFormat

Message = dict[str, Any]
Calls = Sequence[tuple[str, Mapping[str, Any]]]

MAX_MESSAGES = 16_384
MAX_PARTS = MAX_CALLS = 4096  # Of one message.

# For an image in a tool's result. An agent cannot take a result back, so a refusal would end its whole session.
MEDIA_NOTE = "[The tool returned an image or a file here. It was left out, because you can read only text.]"

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAY_BE_EMPTY = ("assistant", "tool")


_TEXT_FIELDS = {
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}


class _Part(Model):
    type: Annotated[
        Literal["text", "input_text", "output_text", "refusal", "thinking"],
        expecting('"text", since only text parts are supported'),
    ] = "text"
    text: Text | None = None
    refusal: Text | None = None
    thinking: Text | None = None


class _Called(Model):
    name: Text
    arguments: Any = None


class _Call(Model):
    function: _Called


_Content = Annotated[
    list[_Part],
    STOP_EARLY,
    BeforeValidator(lambda content: [{"text": content}] if isinstance(content, str) else content),
    expecting("a string or a list of text parts", MAX_PARTS),
]


class _Message(Model):
    role: Text
    content: _Content | None = None
    refusal: Text | None = None
    function_call: _Called | None = None
    tool_calls: Annotated[list[_Call], STOP_EARLY, expecting("a list of calls", MAX_CALLS)] | None = None


class _Conversation(Model):
    messages: Annotated[
        list[_Message],
        Field(min_length=1, fail_fast=True),
        expecting('a list of at least one message, such as {"role": "user", "content": "..."}', MAX_MESSAGES),
    ]


def plain_messages(messages: Any, template: str, part_separator: str) -> list[Message]:
    """Each content becomes one string, and each call's arguments an object."""
    checked = _Conversation.read({"messages": messages}).messages
    pairs = zip(messages, checked, strict=True)
    return _with_results_in_order([_plain(index, *pair, template, part_separator) for index, pair in enumerate(pairs)])


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place tells which call a result answers."""
    turns: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and turns:
            places = {str(call.get("id")): place for place, call in enumerate(turns[-1].get("tool_calls", ()))}
            found = [places.get(str(result.get("tool_call_id")), -1) for result in run]
            run = run if -1 in found else [run[at] for at in sorted(range(len(run)), key=found.__getitem__)]
        turns += run
    return turns


def last_text(messages: Sequence[Mapping[str, Any]]) -> str:
    """Of a conversation that has been checked."""
    message = _Message.read(messages[-1])
    return "".join(_texts("", message, thoughts=False))


def with_one_system_turn(messages: list[Message]) -> list[Message]:
    """The first few join. A later one stays in its place as the user's words, which keeps the prefix cached."""
    first = len([*itertools.takewhile(lambda message: message["role"] == "system", messages)])
    turns = [messages[0] | {"content": "\n\n".join(each["content"] for each in messages[:first])}] if first else []
    for is_spoken, group in itertools.groupby(messages[first:], lambda each: each["role"] in ("system", "user")):
        run = list(group)
        if is_spoken and any(message["role"] == "system" for message in run):  # Roles may have to alternate.
            run = [{"role": "user", "content": "\n\n".join(message["content"] for message in run)}]
        turns += run
    return turns


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call follows the result of the one before."""
    turns: list[Message] = []
    waiting: list[Message] = []  # The latest first.
    for message in messages:
        if message["role"] != "tool":
            turns, waiting = turns + waiting[::-1] if waiting else turns, []
        if calls := message.get("tool_calls"):
            waiting = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[:0:-1]]
            message = message | {"tool_calls": calls[:1]}
        turns += [message, waiting.pop()] if waiting and message["role"] == "tool" else [message]
    return turns + waiting[::-1]


def rename_calls(messages: list[Message], form: ToolFormat) -> None:
    """Give a history the format's own ids, since a client may have made up others."""
    renamed, numbers = {}, itertools.count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            renamed[str(call.get("id"))] = own = form.call_id(call["function"]["name"], next(numbers), "")
            call["id"] = own
        if (answered := str(message.get("tool_call_id"))) in renamed and message["role"] == "tool":
            message["tool_call_id"] = renamed[answered]


def spell_out_calls(messages: list[Message], write: Callable[[Calls], str]) -> list[Message]:
    """For a template that knows no calls: turn them and their results into ordinary turns."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            content = f"<tool_response>\n{message['content']}\n</tool_response>"
            if index and messages[index - 1]["role"] == "tool":  # Some templates insist that roles alternate.
                content = f"{turns.pop()['content']}\n{content}"
            message = {"role": "user", "content": content}
        elif message.get("tool_calls"):
            calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
            message = {"role": message["role"], "content": f"{message['content']}\n{write(calls)}".lstrip()}
        turns.append(message)
    return turns


def describe_tools(turns: list[Message], tools: Sequence[Message], write: Callable[[Calls], str]) -> list[Message]:
    """For a template that does not show them to the model."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write([("function_name", {"parameter_name": "value"})])
    instructions = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
    return [{"role": "system", "content": system + instructions}, *turns]


def _plain(index: int, given: Message, message: _Message, template: str, part_separator: str) -> Message:
    """What is `given` beside the fields that we know goes on to the template."""
    place, role = f"messages[{index}]", "tool" if message.role == "function" else message.role
    is_in_template = f"'{role}'" in template or f'"{role}"' in template
    if role not in _ROLES and not is_in_template:
        raise RequestError(f"{place}.role must be one of {', '.join(_ROLES)}.")
    if message.content is None and role not in _MAY_BE_EMPTY:
        raise RequestError(f"{place}.content must be a string or a list of text parts.")
    plain = {
        name: value
        for name, value in given.items()
        if value is not None and name not in ("tool_calls", "function_call")
    }
    plain["role"] = "system" if role == "developer" and not is_in_template else role
    plain["content"] = part_separator.join(_texts(place, message, thoughts=False)) or message.refusal or ""
    if thoughts := _texts(place, message, thoughts=True):
        if role != "assistant":
            raise RequestError(f"{place} has a thinking part, which only an assistant's message may have.")
        plain.setdefault("reasoning_content", "\n".join(thoughts))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if message.tool_calls:
        plain["tool_calls"] = [*map(_call, given["tool_calls"], message.tool_calls)]
    elif message.function_call:  # The older form has no ids, and its result is the next message.
        plain["tool_calls"] = [_call({"id": f"call{index:05}"}, _Call(function=message.function_call))]
    if message.role == "function":
        plain["tool_call_id"] = f"call{index - 1:05}"
    return plain


def _texts(place: str, message: _Message, *, thoughts: bool) -> list[str]:
    texts = []
    for number, part in enumerate(message.content or ()):
        if (text := getattr(part, field := _TEXT_FIELDS[part.type])) is None:
            raise RequestError(f"{place}.content[{number}].{field} is missing.")
        texts += [text] * ((part.type == "thinking") == thoughts)
    return texts


def _call(given: Message, call: _Call) -> Message:
    name, arguments = call.function.name, call.function.arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):  # A call that was cut off must not spoil the rest of its conversation.
        arguments = {}
    return {"type": "function", **given, "function": {"name": name, "arguments": arguments}}
