"""The items of a response. Each grows by pieces of text, and knows its own events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from draftwood.core.requests.outputs import Logprob, ToolCall
from draftwood.launch.protocol.json_objects import call_arguments
from draftwood.launch.protocol.openai.logprobs import chat_logprobs
from draftwood.launch.protocol.responses.input_items import Item, packed
from draftwood.launch.protocol.responses.tools import CUSTOM_INPUT, Declared

Event = dict[str, Any]


class OutputItem(ABC):
    prefix: str  # Of its id.

    def __init__(self, digits: str, index: int) -> None:
        """Its id says which response it belongs to, and where."""
        self.id, self.index, self.status = f"{self.prefix}_{digits}_{index}", index, "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def body(self) -> Item: ...

    def open(self) -> Iterator[Event]:
        yield {"type": "response.output_item.added", "output_index": self.index, "item": self.body()}

    def extend(self, piece: str) -> Iterator[Event]:
        self._pieces.append(piece)
        return iter(self._grown(piece) if piece else ())

    def close(self, status: str) -> Iterator[Event]:
        self.status = status
        yield from self._finished()
        yield {"type": "response.output_item.done", "output_index": self.index, "item": self.body()}

    def _grown(self, piece: str) -> Iterable[Event]:
        return ()

    def _finished(self) -> Iterable[Event]:
        return ()

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "item_id": self.id, "output_index": self.index, **fields}

    def _head(self, kind: str) -> Item:
        return {"id": self.id, "type": kind, "status": self.status}


class _WithContent(OutputItem):
    """It has one part, which an event of its own adds."""

    @abstractmethod
    def _part(self) -> dict[str, Any]: ...

    def open(self) -> Iterator[Event]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _content(self) -> list[dict[str, Any]]:
        return [self._part()] if self._pieces else []

    def _finished(self) -> Iterator[Event]:
        yield self._event("content_part.done", content_index=0, part=self._part())


class Reasoning(_WithContent):
    prefix, is_packed = "rs", False

    def body(self) -> Item:
        body = self._head("reasoning") | {"summary": [], "content": self._content()}
        return body | {"encrypted_content": packed(self.text)} if self.is_packed and self._pieces else body

    def _part(self) -> dict[str, Any]:
        return {"type": "reasoning_text", "text": self.text}

    def _grown(self, piece: str) -> Iterator[Event]:
        yield self._event("reasoning_text.delta", content_index=0, delta=piece)

    def _finished(self) -> Iterator[Event]:
        yield self._event("reasoning_text.done", content_index=0, text=self.text)
        yield from super()._finished()


class Message(_WithContent):
    prefix = "msg"

    def __init__(self, digits: str, index: int) -> None:
        super().__init__(digits, index)
        self.logprobs: list[Logprob] = []
        self._sent = 0  # Of those.

    def body(self) -> Item:
        return self._head("message") | {"role": "assistant", "content": self._content()}

    def _part(self) -> dict[str, Any]:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": _entries(self.logprobs)}

    def _grown(self, piece: str) -> Iterator[Event]:
        fresh, self._sent = self.logprobs[self._sent :], len(self.logprobs)
        yield self._event("output_text.delta", content_index=0, delta=piece, logprobs=_entries(fresh))

    def _finished(self) -> Iterator[Event]:
        yield self._event("output_text.done", content_index=0, text=self.text, logprobs=_entries(self.logprobs))
        yield from super()._finished()


class CallItem(OutputItem):
    """Its text is the JSON of the arguments."""

    def __init__(self, digits: str, index: int, call: ToolCall, tool: Declared) -> None:
        super().__init__(digits, index)
        self.call, self._tool = call, tool

    def _names(self) -> Item:
        names = {"call_id": self.call.id, "name": self._tool.name}
        return names | {"namespace": self._tool.namespace} if self._tool.namespace else names


class FunctionCall(CallItem):
    prefix = "fc"

    def body(self) -> Item:
        return self._head("function_call") | self._names() | {"arguments": self.text}

    def _grown(self, piece: str) -> Iterator[Event]:
        yield self._event("function_call_arguments.delta", delta=piece)

    def _finished(self) -> Iterator[Event]:
        yield self._event("function_call_arguments.done", name=self._tool.name, arguments=self.text)


class CustomCall(CallItem):
    """Its input is a string within JSON, so it comes in one piece, once it is whole."""

    prefix = "ctc"

    def body(self) -> Item:
        return self._head("custom_tool_call") | self._names() | {"input": self._input()}

    def _input(self) -> str:
        arguments = call_arguments(self.text)
        match [arguments[CUSTOM_INPUT]] if CUSTOM_INPUT in arguments else [*arguments.values()]:
            case [str(text)]:  # A model may give the parameter a name of its own.
                return text
        return self.text

    def _finished(self) -> Iterator[Event]:
        yield self._event("custom_tool_call_input.delta", delta=self._input())
        yield self._event("custom_tool_call_input.done", input=self._input())


class ToolSearchCall(CallItem):
    prefix = "tsc"

    def body(self) -> Item:
        fields = {"call_id": self.call.id, "execution": "client", "arguments": call_arguments(self.text)}
        return self._head("tool_search_call") | fields


CALLS: dict[str, type[CallItem]] = {"function": FunctionCall, "custom": CustomCall, "tool_search": ToolSearchCall}


def _entries(logprobs: Sequence[Logprob]) -> Iterable[dict[str, Any]]:
    return chat_logprobs(logprobs)["content"] if logprobs else []
