"""OpenAI's stream chunks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from draftwood.core.requests.outputs import Delta, Result, ToolCall
from draftwood.launch.protocol.openai import functions
from draftwood.launch.protocol.openai.bodies import Call, envelope, scored_prompt, totals
from draftwood.launch.protocol.openai.logprobs import Offsets, chat_logprobs, completion_logprobs, echoed_logprobs


class Chunks:
    """Turns the deltas of one call into chunks."""

    def __init__(self, identifier: str, model: str, call: Call, choices_per_prompt: int) -> None:
        self._call, self._choices_per_prompt = call, choices_per_prompt
        self._envelope = envelope(identifier, model, "chat.completion.chunk" if call.chat else "text_completion")
        self._results: list[Result] = []
        self._begun: set[tuple[int, int | None]] = set()  # Choices, and their tool calls.
        self._offsets: defaultdict[int, Offsets] = defaultdict(Offsets)

    def of(self, prompt: int, delta: Delta) -> Iterator[dict[str, Any]]:
        """A choice's role and finish reason come in chunks of their own, which OpenAI's client relies on."""
        index = prompt * self._choices_per_prompt + delta.index
        self._results += [delta.result] if delta.result else []
        if self._call.chat and self._begins(index, None):
            scored = scored_prompt(self._call, None if index else delta.prompt_logprobs)
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}}) | scored
        elif delta.echo or delta.prompt_logprobs is not None:
            yield self._chunk(index, self._prompt(index, delta))
        content: dict[str, Any] = {"delta": self._message(index, delta)} if self._call.chat else {"text": delta.text}
        if delta.reasoning and not self._call.chat:
            content["reasoning_content"] = delta.reasoning
        if delta.logprobs and self._call.chat:
            content["logprobs"] = chat_logprobs(delta.logprobs)
        elif delta.logprobs:
            content["logprobs"] = completion_logprobs(delta.logprobs, self._offsets[index])
        if self._call.return_token_ids:
            content["token_ids"] = delta.token_ids
        if any(content.values()):
            yield self._chunk(index, content)
        if delta.finish_reason:
            reason = functions.finish_reason(delta.finish_reason) if self._call.has_functions else delta.finish_reason
            nothing: dict[str, Any] = {"delta": {}} if self._call.chat else {"text": ""}
            ended = None if self._call.include_usage else delta.result  # Otherwise they come with the usage.
            timings = {"timings": ended.timings.to_dict()} if ended else {}
            yield self._chunk(index, {**nothing, "finish_reason": reason}) | timings

    def last(self) -> Iterator[dict[str, Any]]:
        if self._call.include_usage:
            yield self._envelope | {"choices": []} | totals(self._results)

    def _chunk(self, index: int, content: dict[str, Any]) -> dict[str, Any]:
        return self._envelope | {"choices": [{"index": index, "logprobs": None, "finish_reason": None, **content}]}

    def _prompt(self, index: int, delta: Delta) -> dict[str, Any]:
        """A completion's first chunk. The offsets go on in the next, so it has to be written before that is made."""
        content = {"text": delta.echo.text if delta.echo else ""} | scored_prompt(self._call, delta.prompt_logprobs)
        if delta.echo and delta.prompt_logprobs and (count := self._call.echoed_alternatives) is not None:
            self._offsets[index] = Offsets(delta.echo.lead)
            content["logprobs"] = echoed_logprobs(delta.prompt_logprobs, count, [], self._offsets[index])
        return content

    def _message(self, index: int, delta: Delta) -> dict[str, Any]:
        calls = [self._tool_call(index, call) for call in delta.tool_calls]
        parts: dict[str, Any] = {"reasoning_content": delta.reasoning, "content": delta.text}
        parts |= (
            {"function_call": calls[0]["function"]} if calls and self._call.has_functions else {"tool_calls": calls}
        )
        return {name: part for name, part in parts.items() if part}

    def _tool_call(self, index: int, call: ToolCall) -> dict[str, Any]:
        """Clients join every string that they are sent, so the id and the name go out once."""
        news = call.to_dict() if self._begins(index, call.index) else {"function": {"arguments": call.arguments}}
        return {"index": call.index, **news}

    def _begins(self, index: int, call: int | None) -> bool:
        is_new = (index, call) not in self._begun
        self._begun.add((index, call))
        return is_new
