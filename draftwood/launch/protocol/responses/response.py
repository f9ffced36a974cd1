"""A response as it grows, and the events that tell of it."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from draftwood.core.requests.outputs import Delta, Logprob, Result, ToolCall
from draftwood.launch.protocol.problems import Problem
from draftwood.launch.protocol.responses.logprobs import TextLogprobs
from draftwood.launch.protocol.responses.output_items import CALLS, CallItem, Event, Message, OutputItem, Reasoning
from draftwood.launch.protocol.responses.request import ResponseRequest

ID_PREFIX = "resp_"


class Response:
    """One item is open at a time. A whole result takes the same path as a stream, as if it were one delta."""

    def __init__(self, identifier: str, model: str, request: ResponseRequest) -> None:
        self.id, self._digits = identifier, identifier.removeprefix(ID_PREFIX)
        self._model, self._request = model, request
        self._created, self._events = int(time.time()), 0
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._logprobs = TextLogprobs()
        self._outcome: dict[str, Any] = {"status": "in_progress"}

    def body(self) -> dict[str, Any]:
        head = {"id": self.id, "object": "response", "created_at": self._created, "model": self._model}
        state = {"output": [item.body() for item in self._items], "error": None, "incomplete_details": None}
        return head | state | {"usage": None} | self._outcome | self._request.settings

    def complete(self, result: Result) -> None:
        """In place of the events."""
        parts = self._add(result.reasoning, result.text, result.tool_calls, result.logprobs)
        deque(itertools.chain(parts, self._finish(result)), maxlen=0)

    def events_of(self, delta: Delta) -> Iterator[Event]:
        if not self._events:
            for kind in "response.created", "response.in_progress":
                yield from self._numbered([{"type": kind, "response": self.body()}])
        yield from self._numbered(self._add(delta.reasoning, delta.text, delta.tool_calls, delta.logprobs))
        if delta.result:
            yield from self._numbered(self._finish(delta.result))

    def last_events(self) -> Iterator[Event]:
        return self._numbered([{"type": f"response.{self._outcome['status']}", "response": self.body()}])

    def failure_events(self, problem: Problem) -> Iterator[Event]:
        event = error_event(problem)
        self._outcome = {"status": "failed", "error": {"code": event["code"], "message": problem.message}}
        yield from self._numbered([event])
        yield from self.last_events()

    def _numbered(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            event["sequence_number"] = self._events
            self._events += 1
            yield event

    def _add(
        self, thought: str, text: str, calls: Sequence[ToolCall], logprobs: Sequence[Logprob] | None
    ) -> Iterator[Event]:
        self._logprobs.add(logprobs or ())
        if thought:
            if not isinstance(reasoning := self._open, Reasoning):
                reasoning = Reasoning(self._digits, len(self._items))
                reasoning.is_packed = self._request.packs_reasoning
                yield from self._begin(reasoning)
            yield from reasoning.extend(thought)
        if calls and isinstance(self._open, CallItem) and self._open.call.index == calls[0].index:
            yield from self._open.extend(calls[0].arguments)  # Any text in this delta follows that call.
            calls = calls[1:]
        if text:
            if not isinstance(message := self._open, Message):
                yield from self._begin(message := Message(self._digits, len(self._items)))
            if logprobs and not any(isinstance(item, CallItem) for item in self._items):
                taken = self._logprobs.take(text, follows_thought=isinstance(self._items[0], Reasoning))
                if not calls or text.strip().encode() in b"".join(each.utf8 for each in taken):
                    message.logprobs += taken  # Otherwise they are the tokens of a call that came first.
            yield from message.extend(text)
        for call in calls:
            tool = self._request.toolbox.declared(call.name)
            yield from self._begin(item := CALLS[tool.kind](self._digits, len(self._items), call, tool))
            yield from item.extend(call.arguments)

    def _begin(self, item: OutputItem) -> Iterator[Event]:
        if self._open:
            yield from self._open.close("completed")
        self._items.append(item)
        self._open = item
        yield from item.open()

    def _finish(self, result: Result) -> Iterator[Event]:
        is_cut = result.finish_reason == "length" or (
            isinstance(self._open, CallItem) and result.finish_reason == "stop"
        )
        if not is_cut and not isinstance(self._open, Message | CallItem):  # Agents wait for a message or a call.
            yield from self._begin(message := Message(self._digits, len(self._items)))
            yield from message.extend("")
        status = "incomplete" if is_cut else "completed"
        if self._open:
            yield from self._open.close(status)
        self._outcome = {"status": status, "usage": _usage(result), "speculation": result.speculation.to_dict()}
        self._outcome["timings"] = result.timings.to_dict()
        if is_cut:
            self._outcome["incomplete_details"] = {
                "reason": "max_output_tokens" if result.finish_reason == "length" else None
            }
        else:
            self._outcome["completed_at"] = int(time.time())


def error_event(problem: Problem) -> Event:
    code = "invalid_prompt" if problem.status == 400 else "server_error"
    return {"type": "error", "code": code, "message": problem.message, "param": problem.field}


def _usage(result: Result) -> dict[str, Any]:
    return {
        "input_tokens": result.prompt_tokens,
        "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": result.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": result.choices[0].reasoning_tokens},
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
