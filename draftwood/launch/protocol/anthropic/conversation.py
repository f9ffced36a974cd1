"""From Anthropic's system prompt and content blocks to the messages of chat completions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, InstanceOf

from draftwood.core.errors import RequestError
from draftwood.core.requests.validation import STOP_EARLY, Model, Object, Switch, Text, expecting
from draftwood.launch.protocol.anthropic.tools import Toolset
from draftwood.text.conversation import MAX_MESSAGES, MAX_PARTS, MEDIA_NOTE

# Claude Code starts its system prompt with this line for Anthropic's billing. It holds a hash of the whole request.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMINDER = re.compile(r"\s*<system-reminder>")

Blocks = Annotated[
    list[InstanceOf[dict[str, Any]]],
    STOP_EARLY,
    BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content),
    expecting("a string or a list of content blocks", MAX_PARTS),
]


class Message(Model):
    role: Annotated[Literal["user", "assistant", "system"], expecting('"user", "assistant" or "system"')]
    content: Blocks
    clear_at: Text | None = None


class _Block(Model):
    type: Text


class _Text(Model):
    text: Text


class _Thinking(Model):
    thinking: Text


class _ToolUse(Model):
    id: Text
    name: Text
    input: Object


class _ToolResult(Model):
    tool_use_id: Text
    content: Blocks | None = None
    is_error: Switch | None = None


class _ToolReference(Model):
    tool_name: Text


class _ToolChange(Model):
    tool: Object


class _Named(Model):
    name: Text


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[_ToolUse] = field(default_factory=list)
    answers: str = ""  # The id of a result's call.

    def to_message(self) -> dict[str, Any]:
        if self.role == "user":  # The template knows how its model wants the parts joined.
            return {"role": "user", "content": [{"type": "text", "text": text} for text in self.texts]}
        separator = "" if self.role == "assistant" else "\n\n"
        message: dict[str, Any] = {"role": self.role, "content": separator.join(self.texts)}
        if self.role == "tool":
            message["tool_call_id"] = self.answers
        if self.thoughts:
            message["reasoning_content"] = "".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.input}}
                for call in self.calls
            ]
        return message


def chat_messages(system: Blocks, messages: Sequence[Message], tools: Toolset) -> list[dict[str, Any]]:
    """It also loads and withdraws the `tools` that the messages name."""
    conversation = _Conversation(tools)
    conversation.add_system(system, "system")
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        place = f"messages[{index}].content"
        if message.role == "user":
            conversation.add_user(message.content, place)
        elif message.role == "assistant":
            conversation.add_assistant(message.content, place)
        elif message.clear_at != "next_user_message" or index > last_user:
            conversation.add_system(message.content, place)
        if len(conversation.turns) > MAX_MESSAGES:
            problem = f"messages is past the limit of {MAX_MESSAGES:,} turns, where each tool result counts as one."
            raise RequestError(problem, "messages")
    return [turn.to_message() for turn in conversation.turns]


class _Conversation:
    """An agent's reminders join the tool result that they follow.

    As turns of their own, Qwen's templates would take them for a new question, and drop the thinking of every step
    since the last one. The model would lose its plan, and the prompt its cached prefix.
    """

    def __init__(self, tools: Toolset) -> None:
        self._tools = tools
        self.turns: list[_Turn] = []

    def add_system(self, blocks: Blocks, place: str) -> None:
        texts = []
        for kind, block, at in _each(blocks, place, "text", "tool_addition", "tool_removal"):
            if kind == "text":
                texts.append(_ATTRIBUTION.sub("", _Text.read(block, at).text))
            else:
                texts.append(self._change_tool(_ToolChange.read(block, at).tool, f"{at}.tool", kind == "tool_addition"))
        texts = [text for text in texts if text]
        if self._ends_with("tool"):
            self.turns[-1].texts += texts
        elif texts:
            self.turns.append(_Turn("system", texts))

    def add_user(self, blocks: Blocks, place: str) -> None:
        results, texts = [], []
        for kind, block, at in _each(blocks, place, "text", "tool_result"):
            if kind == "text":
                texts.append(_Text.read(block, at).text)
            else:
                results.append(self._result(_ToolResult.read(block, at), at))
        self.turns += results
        if self._ends_with("tool") and all(_REMINDER.match(text) or not text for text in texts):
            self.turns[-1].texts += filter(None, texts)
        else:
            self.turns.append(_Turn("user", texts))

    def add_assistant(self, blocks: Blocks, place: str) -> None:
        if not self._ends_with("assistant"):  # Some clients keep each block of an answer as a message.
            self.turns.append(_Turn("assistant"))
        turn = self.turns[-1]
        for kind, block, at in _each(blocks, place, "text", "thinking", "redacted_thinking", "tool_use"):
            if kind == "text":
                turn.texts.append(_Text.read(block, at).text)
            elif kind == "thinking":
                turn.thoughts.append(_Thinking.read(block, at).thinking)
            elif kind == "tool_use":
                turn.calls.append(_ToolUse.read(block, at))

    def _ends_with(self, role: str) -> bool:
        return bool(self.turns) and self.turns[-1].role == role

    def _result(self, result: _ToolResult, place: str) -> _Turn:
        lines, kinds = [], ("text", "tool_reference", "image", "document")
        for kind, block, at in _each(result.content or [], f"{place}.content", *kinds):
            if kind == "tool_reference":
                lines.append(self._tools.load(_ToolReference.read(block, at).tool_name))
            else:
                lines.append(_Text.read(block, at).text if kind == "text" else MEDIA_NOTE)
        return _Turn("tool", [("Error: " if result.is_error else "") + "\n".join(lines)], answers=result.tool_use_id)

    def _change_tool(self, tool: dict[str, Any], place: str, is_added: bool) -> str:
        if _kind(tool, place, ["tool_reference", "tool_definition"][: 1 + is_added]) == "tool_definition":
            return self._tools.define(tool.get("definition"), f"{place}.definition")
        name = _Named.read(tool, place).name
        return self._tools.load(name) if is_added else self._tools.withdraw(name)


def _each(blocks: Blocks, place: str, *kinds: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each block, between its type and its place in the request."""
    for index, block in enumerate(blocks):
        yield _kind(block, at := f"{place}[{index}]", kinds), block, at


def _kind(block: dict[str, Any], place: str, kinds: Sequence[str]) -> str:
    if (kind := _Block.read(block, place).type) not in kinds:
        problem = f"{place} has the type {kind:.80}, which is not supported there; the types are {', '.join(kinds)}."
        raise RequestError(problem, place.partition("[")[0])
    return kind
