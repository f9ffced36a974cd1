"""Anthropic's request bodies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf

from draftwood.core.errors import RequestError
from draftwood.core.requests.constraints import CONSTRAINT_FIELDS
from draftwood.core.requests.inputs import Chat, Request
from draftwood.core.requests.notices import warn_once
from draftwood.core.requests.sampling import SamplingParams
from draftwood.core.requests.validation import STOP_EARLY, Model, Object, Switch, Text, expecting
from draftwood.launch.protocol.anthropic.conversation import Blocks, Message, chat_messages
from draftwood.launch.protocol.anthropic.tools import Toolset
from draftwood.launch.protocol.openai.bodies import Call, without_neutral
from draftwood.text.conversation import MAX_MESSAGES

MAX_DECLARED_TOOLS = 10_000  # With the deferred ones. Those that an answer may call have the engine's limit.

_MAX_EDITS = 64
_ENGINE_FIELDS = {*SamplingParams.model_fields, *CONSTRAINT_FIELDS, "chat_template_kwargs"}
# What Anthropic's servers would do or keep for the caller, and what a message has no place for.
_UNSUPPORTED = "mcp_servers", "container", "compaction", "thread", "logprobs", "prompt_logprobs", "echo"


class _ToolChoice(Model):
    type: Annotated[Literal["auto", "any", "tool", "none"], expecting('"auto", "any", "tool" or "none"')]
    name: Text | None = None
    disable_parallel_tool_use: Switch | None = None


class _Thinking(Model):
    type: Annotated[
        Literal["enabled", "adaptive", "between_tools", "disabled"], expecting('"enabled", "adaptive" or "disabled"')
    ]
    budget_tokens: Any = None


class _Format(Model):
    type: Annotated[Literal["json_schema"], expecting('"json_schema"')]
    json_schema: Object = Field(alias="schema")


class _OutputConfig(Model):
    format: _Format | None = None


class _Edit(Model):
    type: Text
    keep: Any = None


class _ContextManagement(Model):
    edits: Annotated[list[_Edit], STOP_EARLY, expecting("a list of edits", _MAX_EDITS)] = Field([])


class _Body(Model):
    messages: Annotated[
        list[Message],
        Field(min_length=1, fail_fast=True),
        expecting('a list of at least one message, such as {"role": "user", "content": "..."}', MAX_MESSAGES),
    ]
    system: Blocks = Field([])
    tools: Annotated[list[InstanceOf[dict[str, Any]]], STOP_EARLY, expecting("a list of tools", MAX_DECLARED_TOOLS)] = (
        Field([])
    )
    tool_choice: _ToolChoice = _ToolChoice.model_construct(type="auto")
    thinking: _Thinking | None = None
    context_management: _ContextManagement = _ContextManagement.model_construct()
    output_config: _OutputConfig = _OutputConfig.model_construct()
    output_format: _Format | None = None  # Its place while structured outputs were in beta.
    stop_sequences: Any = None
    stream: Switch = False


@dataclass(frozen=True, slots=True)
class MessagesCall(Call):
    listed_tools: tuple[Mapping[str, Any], ...] = ()  # Those that the template shows.

    def requests(self, tenant: str = "") -> list[Request]:
        (request,) = Call.requests(self, tenant)
        if isinstance(chat := request.prompt, Chat) and chat.tools:
            request = replace(request, prompt=replace(chat, tools=replace(chat.tools, definitions=self.listed_tools)))
        return [request]


def read_body(given: dict[str, Any]) -> MessagesCall:
    call = read_prompt(given)
    if given.get("max_tokens") is None:
        raise RequestError("max_tokens is missing.", "max_tokens")
    return call


def read_prompt(given: dict[str, Any]) -> MessagesCall:
    """Unknown fields are ignored, since Claude Code adds some with most releases and sends them to any server."""
    given = without_neutral(given)
    for name in (name for name in _UNSUPPORTED if given.get(name)):
        raise RequestError(f"Unsupported field {name}; leave it out.", name)
    if given.get("n", 1) != 1:
        raise RequestError("n must be 1, since a message is one answer.", "n")
    body = _Body.read(given)
    if unknown := given.keys() - {*_Body.model_fields, *_ENGINE_FIELDS, *_UNSUPPORTED, "cache_control"}:
        warn_once(f"A request to /v1/messages has fields that are ignored: {sorted(unknown)!r:.300}.")
    tools = Toolset(body.tools, body.tool_choice.name)
    messages = chat_messages(body.system, body.messages, tools)

    fields = {name: value for name, value in given.items() if name in _ENGINE_FIELDS}
    fields |= _tool_fields(body.tool_choice, tools.offered)
    if body.stop_sequences is not None:
        fields["stop"] = body.stop_sequences
    if form := body.output_config.format or body.output_format:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
    fields["thinking"] = _thinking(body)
    if messages and (last := messages[-1])["role"] == "assistant" and "tool_calls" not in last:
        if last["content"]:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        else:
            messages.pop()
    return MessagesCall(True, messages, fields, stream=body.stream, listed_tools=tools.listed)


def _thinking(body: _Body) -> dict[str, Any]:
    """Off unless it is asked for, as at Anthropic: callers that do not ask take the first block for the text."""
    is_on = body.thinking is not None and body.thinking.type != "disabled"
    # Of the edits to the context, only this wish is met. It keeps the prefix cached past a user's next question.
    keeps_all = any(
        edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})
        for edit in body.context_management.edits
    )
    budget = body.thinking.budget_tokens if body.thinking else None
    return {"type": "enabled" if is_on else "disabled", "keep": "all" if keeps_all else None, "budget_tokens": budget}


def _tool_fields(choice: _ToolChoice, tools: list[dict[str, Any]]) -> dict[str, Any]:
    ours: Any = "required" if choice.type == "any" else choice.type
    if choice.type == "tool":
        if not any(tool["function"]["name"] == choice.name for tool in tools):
            raise RequestError("tool_choice.name must be the name of one of the tools.", "tool_choice")
        ours = {"type": "function", "function": {"name": choice.name}}
    elif choice.type == "any" and not tools:
        raise RequestError("tool_choice asks for a call, and the request has no tools.", "tool_choice")
    return {"tools": tools, "tool_choice": ours, "parallel_tool_calls": not choice.disable_parallel_tool_use}
