"""OpenAI's request and response bodies."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.constraints import CONSTRAINT_FIELDS
from draftwood.errors import RequestError
from draftwood.launch.prompts import build_requests, is_batch
from draftwood.requests import MAX_TOP_LOGPROBS, Choice, Logprob, Request, Result

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_COMPLETION_TOKENS = 16  # OpenAI's default for that route.
LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_LONGEST_ERROR = 2000  # A message may quote the value that it refuses.
_WITHOUT_EFFECT = {"model", "user", "metadata", "store", "service_tier", "prediction", "safety_identifier"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention"}
_NEUTRAL = {
    **dict.fromkeys(["separate_reasoning", "stream_reasoning", "skip_special_tokens"], True),
    **dict.fromkeys(["echo", "no_stop_trim", "include_stop_str_in_output", "continue_final_message"], False),
    "best_of": 1,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "tools": [],
}


@dataclass(frozen=True, slots=True)
class Call:
    """A request body: the arguments of `Engine.chat` or `Engine.generate`, and how to answer."""

    chat: bool
    prompt: Any
    fields: dict[str, Any]
    return_token_ids: bool = False
    stream: bool = False
    include_usage: bool = False

    def requests(self) -> list[Request]:
        prompts = self.prompt if not self.chat and is_batch(self.prompt) else [self.prompt]
        return build_requests(prompts, self.fields, chat=self.chat, stream=self.stream)

    def identifier(self, digits: str) -> str:
        return f"{'chatcmpl' if self.chat else 'cmpl'}-{digits}"


def read_body(url: Any, body: Any, defaults: Mapping[str, Any]) -> Call:
    """Without a URL, the body's own keys decide. The engine refuses the fields that it does not know."""
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    if url not in (None, CHAT, COMPLETIONS):
        raise RequestError(f"The URL {url!r} is not supported; use {CHAT} or {COMPLETIONS}.")
    fields = without_neutral(body)
    chat = url == CHAT or (url is None and "prompt" not in fields)
    key = "messages" if chat else "prompt"
    if key not in fields:
        raise RequestError(f"The request lacks {key if url else 'messages or prompt'}.", key)
    prompt = fields.pop(key)
    if clashing := [name for name in ("messages", "prompt") if name in fields]:
        raise RequestError(f"A request with {key} cannot also have {clashing[0]}.", clashing[0])
    if chat and not (isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        raise RequestError('messages must be a list of objects such as {"role": "user", "content": "..."}.', key)
    if not isinstance(options := fields.pop("stream_options", {}), dict):
        raise RequestError('stream_options must be an object, such as {"include_usage": true}.', "stream_options")
    switches = take_switch(fields, "return_token_ids"), take_switch(fields, "stream")
    if not chat:
        defaults = {"max_tokens": _COMPLETION_TOKENS, **defaults}
        if type(count := fields.get("logprobs")) is int:  # This route counts the alternatives here.
            if not 0 <= count <= MAX_TOP_LOGPROBS:
                raise RequestError(f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}, not {count}.", "logprobs")
            fields |= {"logprobs": True, "top_logprobs": count}
    if "max_completion_tokens" in fields:
        defaults = {**defaults, "max_tokens": None}
    if any(name in body and body[name] is not None for name in CONSTRAINT_FIELDS) or "tools" in fields:
        defaults = {name: value for name, value in defaults.items() if name not in CONSTRAINT_FIELDS}
    return Call(chat, prompt, {**defaults, **fields}, *switches, take_switch(dict(options), "include_usage"))


def without_neutral(body: Mapping[str, Any]) -> dict[str, Any]:
    """Without the fields that ask for what happens anyway."""
    return {
        name: value
        for name, value in body.items()
        if value is not None and name not in _WITHOUT_EFFECT and value != _NEUTRAL.get(name)
    }


def take_switch(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(value := fields.pop(name, None), bool | None):
        raise RequestError(f"{name} must be true or false, not {value!r}.", name)
    return bool(value)


def response_body(identifier: str, model: str, call: Call, results: Sequence[Result]) -> dict[str, Any]:
    choices = [choice for result in results for choice in result.choices]
    body = envelope(identifier, model, "chat.completion" if call.chat else "text_completion")
    return body | {"choices": [_choice(index, choice, call) for index, choice in enumerate(choices)]} | totals(results)


def envelope(identifier: str, model: str, kind: str) -> dict[str, Any]:
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


def totals(results: Sequence[Result]) -> dict[str, Any]:
    prompt_tokens = sum(result.prompt_tokens for result in results)
    completion_tokens = sum(result.completion_tokens for result in results)
    reasoning_tokens = sum(choice.reasoning_tokens for result in results for choice in result.choices)
    return {
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        },
        "speculation": sum((result.speculation for result in results[1:]), results[0].speculation).to_dict(),
    }


def error_body(
    message: str, field: str | None = None, *, kind: str = "invalid_request_error", code: str | None = None
) -> dict[str, Any]:
    return {"error": {"message": message[:_LONGEST_ERROR], "type": kind, "param": field, "code": code}}


def _choice(index: int, choice: Choice, call: Call) -> dict[str, Any]:
    body: dict[str, Any] = {"index": index, "finish_reason": choice.finish_reason, "logprobs": None}
    body |= {"message": {"role": "assistant", "content": choice.text}} if call.chat else {"text": choice.text}
    if choice.tool_calls:
        body["message"] |= {"content": choice.text or None, "tool_calls": [c.to_dict() for c in choice.tool_calls]}
    if choice.reasoning_tokens:
        body.get("message", body)["reasoning_content"] = choice.reasoning
    if choice.logprobs:
        body["logprobs"] = chat_logprobs(choice.logprobs) if call.chat else completion_logprobs(choice.logprobs)
    if call.return_token_ids:
        body["token_ids"] = choice.token_ids
    return body


def chat_logprobs(logprobs: Sequence[Logprob]) -> dict[str, Any]:
    def entry(item: Logprob) -> dict[str, Any]:
        whole = None if "\ufffd" in item.token else list(item.token.encode())  # Part of a character has no text.
        return {"token": item.token, "logprob": max(item.logprob, LEAST_LOGPROB), "bytes": whole}

    return {"content": [entry(item) | {"top_logprobs": [entry(other) for other in item.top]} for item in logprobs]}


def completion_logprobs(logprobs: Sequence[Logprob], offset: int = 0) -> dict[str, Any]:
    offsets = [offset]
    for item in logprobs[:-1]:
        offsets.append(offsets[-1] + len(item.token))
    return {
        "tokens": [item.token for item in logprobs],
        "token_logprobs": [max(item.logprob, LEAST_LOGPROB) for item in logprobs],
        "top_logprobs": [{other.token: max(other.logprob, LEAST_LOGPROB) for other in item.top} for item in logprobs],
        "text_offset": offsets,
    }
