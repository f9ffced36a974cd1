"""Turns the items of a Responses conversation into chat messages.

An answer's items become one message again, as the model wrote it. So each turn's prompt begins with the one before,
and the prefix cache has it.
"""

import base64
import json
import reprlib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, InstanceOf

from draftwood.core.errors import RequestError
from draftwood.core.requests.validation import STOP_EARLY, Model, Text, expecting
from draftwood.launch.protocol.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, Toolbox, ToolList, function_name
from draftwood.text.conversation import MAX_PARTS, MEDIA_NOTE, Message

Item = dict[str, Any]

_PACKED = "draftwood:"
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_MEDIA_PARTS = ("input_image", "input_file", "input_audio")

_Parts = Annotated[
    list[InstanceOf[dict[str, Any]]],
    STOP_EARLY,
    BeforeValidator(lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content),
    expecting("a string or a list of parts", MAX_PARTS),
]


class _Message(Model):
    role: Annotated[
        Literal["user", "assistant", "system", "developer"], expecting("user, assistant, system or developer")
    ]
    content: _Parts | None = None


class _Reasoning(Model):
    content: _Parts | None = None
    summary: _Parts | None = None
    encrypted_content: Text | None = None


class _OfCall(Model):
    call_id: Text


class _Call(_OfCall):
    name: Text
    namespace: Text | None = None


class _FunctionCall(_Call):
    arguments: Text


class _CustomCall(_Call):
    input: Text


class _Output(_OfCall):
    output: _Parts | None


class _Loaded(Model):
    tools: ToolList


class Conversation:
    def __init__(self, instructions: str | None, toolbox: Toolbox) -> None:
        """The tools that items bring go into the toolbox."""
        self._turns: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
        self._toolbox = toolbox

    def messages(self) -> list[Message]:
        return [
            turn | {"reasoning_content": "\n\n".join(turn["reasoning_content"])}
            if "reasoning_content" in turn
            else turn
            for turn in self._turns
        ]

    def add(self, item: Item, place: str) -> None:
        match item.get("type") or "message":
            case "message":
                message = _Message.read(item, place)
                if message.content is None and message.role != "assistant":
                    raise RequestError(f"{place}.content is missing.")
                self._say(message.role, _texts(message.content or [], f"{place}.content"))
            case "reasoning":
                self._think(_thought(_Reasoning.read(item, place), place))
            case "function_call":
                call = _FunctionCall.read(item, place)
                self._call(call.call_id, function_name(call.name, call.namespace), call.arguments)
            case "custom_tool_call":
                custom = _CustomCall.read(item, place)
                self._call(custom.call_id, function_name(custom.name, custom.namespace), {CUSTOM_INPUT: custom.input})
            case "tool_search_call":
                self._call(_OfCall.read(item, place).call_id, TOOL_SEARCH, item.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                result = _Output.read(item, place)
                note = {"type": "text", "text": MEDIA_NOTE}
                parts = [note if part.get("type") in _MEDIA_PARTS else part for part in result.output or ()]
                self._answer(result.call_id, _texts(parts, f"{place}.output"))
            case "tool_search_output":
                self._toolbox.add(tools := _Loaded.read(item, place).tools, f"{place}.tools", may_repeat=True)
                loaded = json.dumps({"loaded": [tool.get("name") for tool in tools]}, ensure_ascii=False)
                self._answer(_OfCall.read(item, place).call_id, [loaded])
            case "additional_tools":
                self._toolbox.add(_Loaded.read(item, place).tools, f"{place}.tools", may_repeat=True)
            case kind:
                raise RequestError(
                    f"{place} has the type {reprlib.repr(kind)}, which is not supported. This server takes messages, "
                    "reasoning, and the calls and outputs of function and custom tools."
                )

    def _say(self, role: str, texts: list[str]) -> None:
        turn = self._open_turn() if role == "assistant" else None
        if turn is None or (turn["content"] and "tool_calls" not in turn):
            self._turns.append({"role": role, "content": _parts(texts)})
        else:  # It follows a thought, or a call.
            turn["content"] += _parts(texts)

    def _think(self, thought: str) -> None:
        turn = self._open_turn()
        if thought and turn is not None and not turn["content"] and "tool_calls" not in turn:
            turn.setdefault("reasoning_content", []).append(thought)
        elif thought:
            self._turns.append({"role": "assistant", "content": [], "reasoning_content": [thought]})

    def _call(self, call_id: str, name: str, arguments: Any) -> None:
        if self._open_turn() is None:
            self._turns.append({"role": "assistant", "content": []})
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turns[-1].setdefault("tool_calls", []).append(call)

    def _answer(self, call_id: str, texts: list[str]) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _open_turn(self) -> Message | None:
        return self._turns[-1] if self._turns and self._turns[-1]["role"] == "assistant" else None


def packed(thought: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. The thought is no secret, so it has no key."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def _thought(item: _Reasoning, place: str) -> str:
    if item.content:
        return "".join(_texts(item.content, f"{place}.content"))
    if (encoded := item.encrypted_content or "").startswith(_PACKED):  # Another server's cannot be read.
        try:
            return base64.b64decode(encoded.removeprefix(_PACKED), validate=True).decode()
        except ValueError:
            raise RequestError(f"{place}.encrypted_content is damaged; send it back as it came.") from None
    return "\n\n".join(_texts(item.summary or [], f"{place}.summary"))


def _texts(parts: list[dict[str, Any]], place: str) -> list[str]:
    texts = []
    for index, part in enumerate(parts):
        kind = part.get("type")
        if kind not in (*_TEXT_PARTS, "refusal"):
            raise RequestError(f"{place}[{index}] has the type {reprlib.repr(kind)}, and only text is supported.")
        key = "refusal" if kind == "refusal" else "text"
        if not isinstance(part.get(key), str):
            raise RequestError(f"{place}[{index}].{key} must be a string.")
        texts.append(part[key])
    return texts


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
