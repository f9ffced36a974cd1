"""An answer as Anthropic's message, whole or in events."""

import uuid
from collections.abc import Iterator
from typing import Any

from draftwood.core.requests.outputs import Delta, Result, ToolCall
from draftwood.launch.protocol.json_objects import call_arguments

Event = dict[str, Any]

_SIGNATURE = "unsigned"  # Some clients drop a thinking block that has none. It is not checked when it comes back.


class Answer:
    def __init__(self, model: str, max_tokens: int | None) -> None:
        self._model, self._max_tokens, self._digits = model, max_tokens, uuid.uuid4().hex[:24]
        self.id = f"msg_{self._digits}"
        self._has_begun = False
        self._index = -1  # Of the latest block.
        self._open: str | int | None = None  # That block's type, or the index of its call.

    def whole(self, result: Result) -> dict[str, Any]:
        content: list[dict[str, Any]] = []
        if result.reasoning:
            content.append({"type": "thinking", "thinking": result.reasoning, "signature": _SIGNATURE})
        if result.text:
            content.append({"type": "text", "text": result.text})
        content += [self._tool_use(call, call_arguments(call.arguments)) for call in result.tool_calls]
        return self._message(content, _final_usage(result)) | self._ending(result) | _timings(result)

    def events(self, delta: Delta) -> Iterator[Event]:
        """Blocks never overlap, so the rest of an open call goes before any text that came in the same step."""
        if not self._has_begun:
            self._has_begun = True
            message = self._message([], _usage(delta.prompt_tokens, delta.cached_tokens, 0))
            yield {"type": "message_start", "message": message | {"stop_reason": None, "stop_sequence": None}}
        calls = delta.tool_calls
        if calls and calls[0].index == self._open:
            yield self._delta({"type": "input_json_delta", "partial_json": calls[0].arguments})
            calls = calls[1:]
        if delta.reasoning:
            if self._open != "thinking":
                yield from self._start("thinking", {"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta({"type": "thinking_delta", "thinking": delta.reasoning})
        if text := delta.text:
            if self._open != "text":
                yield from self._start("text", {"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": text})
        for call in calls:
            yield from self._start(call.index, self._tool_use(call, {}))
            yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
        if result := delta.result:
            yield from self._stop()
            yield {
                "type": "message_delta",
                "delta": self._ending(result),
                "usage": _final_usage(result),
                **_timings(result),
            }
            yield {"type": "message_stop"}

    def _start(self, name: str | int, block: dict[str, Any]) -> Iterator[Event]:
        yield from self._stop()
        self._open, self._index = name, self._index + 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: dict[str, Any]) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, content: list[dict[str, Any]], usage: dict[str, Any]) -> dict[str, Any]:
        names = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return names | {"content": content, "usage": usage}

    def _tool_use(self, call: ToolCall, arguments: dict[str, Any]) -> dict[str, Any]:
        """Not with the call's own id: Kimi's has characters that clients refuse, and recurs once they compact."""
        return {"type": "tool_use", "id": f"toolu_{self._digits}{call.index}", "name": call.name, "input": arguments}

    def _ending(self, result: Result) -> dict[str, Any]:
        (choice,) = result.choices
        if choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_string}
        elif choice.finish_reason == "stop":
            reason = "end_turn"
        else:
            reason = "max_tokens" if result.completion_tokens == self._max_tokens else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> dict[str, Any]:
    """Clients add up the three kinds of input to see how full the context is."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": output_tokens,
    }


def _timings(result: Result) -> dict[str, Any]:
    return {"timings": result.timings.to_dict()}


def _final_usage(result: Result) -> dict[str, Any]:
    details = {"output_tokens_details": {"thinking_tokens": result.choices[0].reasoning_tokens}}
    return _usage(result.prompt_tokens, result.cached_tokens, result.completion_tokens) | details
