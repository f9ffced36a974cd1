"""Reads a Responses request as a chat completion."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import BeforeValidator, Field, InstanceOf

from draftwood.core.errors import RequestError, blaming
from draftwood.core.requests.notices import warn_once
from draftwood.core.requests.sampling import MAX_TOP_LOGPROBS
from draftwood.core.requests.validation import STOP_EARLY, Model, Object, Switch, Text, expecting, number
from draftwood.launch.protocol.openai.bodies import CHAT, Call, read_body, without_neutral
from draftwood.launch.protocol.problems import renaming
from draftwood.launch.protocol.responses.input_items import Conversation, Item
from draftwood.launch.protocol.responses.tools import Toolbox, ToolList, chat_choice
from draftwood.text.conversation import MAX_MESSAGES

RESPONSES = "/v1/responses"
LOGPROBS = "message.output_text.logprobs"

_MAX_INCLUDED = 64
_MAX_METADATA = 16
_WITHOUT_EFFECT = {"client_metadata", "max_tool_calls", "prompt_cache_options", "stream_options"}
_REFUSED = {
    "background": "a response is made while its client waits",
    "context_management": "the client has to shorten its own history",
    "conversation": "use previous_response_id, or send the earlier items",
    "messages": "this route takes them as input",
    "prompt": "send the text as instructions or input",
    "prompt_logprobs": "a response has no place for them",
    "response_format": "this route takes it as text.format",
}
_THEIRS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


class _Reasoning(Model):
    effort: Text | None = None


class _Format(Model):
    type: Annotated[Literal["text", "json_object", "json_schema"], expecting("text, json_object or json_schema")]
    json_schema: Object | None = Field(None, alias="schema")


class _Text(Model):
    format: _Format | None = None


class _Body(Model):
    """The rest of its fields are those of chat completions."""

    input: Annotated[
        list[InstanceOf[Item]],
        STOP_EARLY,
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
        expecting('a string or a list of items such as {"role": "user", "content": "..."}', MAX_MESSAGES),
    ] = Field([])
    instructions: Text | None = None
    previous_response_id: Text | None = None
    tools: ToolList = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: Switch = True
    text: _Text = _Text.model_construct()
    reasoning: _Reasoning = _Reasoning.model_construct()
    max_output_tokens: Annotated[int | None, number(int, 1)] = None
    include: Annotated[list[Text], STOP_EARLY, expecting("a list of names", _MAX_INCLUDED)] = Field([])
    top_logprobs: Annotated[int, number(int, 0, MAX_TOP_LOGPROBS)] = 0
    metadata: Annotated[dict[str, Text], expecting("a map from strings to strings", _MAX_METADATA)] = Field({})
    store: Switch = True
    truncation: Annotated[Literal["auto", "disabled"], expecting('"auto" or "disabled"')] = "disabled"


class Earlier(Protocol):
    """What a request can refer to. Both methods raise `RequestError` for an id that is not there."""

    def conversation(self, response_id: str) -> list[Item]:
        """All the items up to the end of that response."""

    def item(self, item_id: str) -> Item: ...


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    call: Call
    toolbox: Toolbox
    items: list[Item]  # The whole conversation, with what it referred to.
    settings: dict[str, Any]  # Those that a response repeats.
    packs_reasoning: bool


def read_request(body: dict[str, Any], earlier: Earlier, defaults: Mapping[str, Any]) -> ResponseRequest:
    rest = _chat_fields(body)
    own = _Body.read({name: value for name, value in body.items() if value is not None})
    tools, toolbox = own.tools, Toolbox()
    if "client_metadata" in body:  # Only Codex sends that, and it offers web search to every server unasked.
        tools = [tool for tool in tools if tool.get("type") != "web_search"]
        if len(tools) < len(own.tools):
            warn_once("Codex offers the hosted tool web_search, which this server lacks, so the model is not given it.")
    with blaming("tools"):
        toolbox.add(tools, "tools")
    conversation, items = Conversation(own.instructions, toolbox), []
    with blaming("input"):
        for item, place in _items(own, earlier):
            conversation.add(item, place)
            items.append(item)
        if not (items and (messages := conversation.messages())):
            raise RequestError("The request lacks input.")

    fields: dict[str, Any] = {"messages": messages, "tools": toolbox.definitions()}
    fields |= {"tool_choice": chat_choice(own.tool_choice), "parallel_tool_calls": own.parallel_tool_calls}
    optional: dict[str, Any] = {"max_tokens": own.max_output_tokens, "reasoning_effort": own.reasoning.effort}
    optional |= {"response_format": _response_format(own.text.format)}
    if LOGPROBS in own.include:
        optional |= {"logprobs": True, "top_logprobs": own.top_logprobs}
    call = read_body(CHAT, rest | fields | {name: value for name, value in optional.items() if value}, defaults)
    if call.fields.get("n", 1) != 1:
        raise RequestError("n must be 1, since a response has one answer.", "n")

    repeated = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"
    settings = {name: getattr(own, name) for name in (*repeated, "store", "tool_choice", "top_logprobs")}
    settings |= {name: call.fields.get(name) for name in ("temperature", "top_p")}
    settings |= {"tools": tools, "text": {"format": {"type": "text"}} | (body.get("text") or {})}
    settings |= {"reasoning": {"effort": own.reasoning.effort, "summary": None}, "truncation": "disabled"}
    return ResponseRequest(call, toolbox, items, settings, "reasoning.encrypted_content" in own.include)


in_its_words = functools.partial(renaming, _THEIRS)


def _chat_fields(body: dict[str, Any]) -> dict[str, Any]:
    rest = without_neutral(body)
    for name, remedy in _REFUSED.items():
        if rest.get(name):
            raise RequestError(f"{name} is not supported; {remedy}.", name)
    taken = {*_Body.model_fields, *_WITHOUT_EFFECT, *_REFUSED}
    return {name: value for name, value in rest.items() if name not in taken}


def _items(own: _Body, earlier: Earlier) -> Iterator[tuple[Item, str]]:
    """Each with its place, for errors."""
    before = earlier.conversation(own.previous_response_id) if own.previous_response_id else []
    if (count := len(before) + len(own.input)) > MAX_MESSAGES:
        raise RequestError(f"The conversation has {count:,} items, and the limit is {MAX_MESSAGES:,}.")
    for index, item in enumerate(before):
        yield item, f"previous_response_id[{index}]"
    for index, item in enumerate(own.input):
        if item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item):
            if not isinstance(item.get("id"), str):
                raise RequestError(f"input[{index}].id must be the id of an item.")
            item = earlier.item(item["id"])
        yield item, f"input[{index}]"


def _response_format(given: _Format | None) -> dict[str, Any] | None:
    if given is None or given.type != "json_schema":
        return {"type": given.type} if given else None
    if given.json_schema is None:
        raise RequestError("text.format.schema is missing.", "text")
    return {"type": "json_schema", "json_schema": {"schema": given.json_schema}}
