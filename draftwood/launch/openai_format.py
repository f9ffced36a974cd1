"""OpenAI's request and response bodies."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.constraints import CONSTRAINT_FIELDS
from draftwood.errors import RequestError
from draftwood.requests import Choice, Logprob, Result

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_COMPLETION_TOKENS = 16  # OpenAI's default for that route.
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_WITHOUT_EFFECT = {"model", "user", "metadata", "store", "service_tier", "stream_options", "parallel_tool_calls"}
_NEUTRAL = {"stream": False, "echo": False, "best_of": 1, "response_format": {"type": "text"}, "tools": []}


@dataclass(frozen=True, slots=True)
class Call:
    """A request body, as the arguments of `Engine.chat` or `Engine.generate`."""

    chat: bool
    prompt: Any
    fields: dict[str, Any]
    return_token_ids: bool


def read_body(url: Any, body: Any, defaults: Mapping[str, Any]) -> Call:
    """Without a URL, the body's own keys decide. The engine refuses the fields that it does not know."""
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    if url not in (None, CHAT, COMPLETIONS):
        raise RequestError(f"The URL {url!r} is not supported; use {CHAT} or {COMPLETIONS}.")
    fields = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _WITHOUT_EFFECT and value != _NEUTRAL.get(name)
    }
    if "stream" in fields:
        raise RequestError("A batch cannot stream; remove the field stream.")
    chat = url == CHAT or (url is None and "prompt" not in fields)
    key = "messages" if chat else "prompt"
    if key not in fields:
        raise RequestError(f"The request lacks {key if url else 'messages or prompt'}.")
    prompt, return_token_ids = fields.pop(key), bool(fields.pop("return_token_ids", False))
    if clashing := fields.keys() & {"messages", "prompt", "self"}:
        raise RequestError(f"A request with {key} cannot also have {clashing.pop()}.")
    if chat and not (isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        raise RequestError('messages must be a list of objects such as {"role": "user", "content": "..."}.')
    if not chat:
        defaults = {"max_tokens": _COMPLETION_TOKENS, **defaults}
        if type(fields.get("logprobs")) is int:  # This route counts the alternatives here.
            fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if "max_completion_tokens" in fields:
        defaults = {**defaults, "max_tokens": None}
    if any(name in body and body[name] is not None for name in CONSTRAINT_FIELDS):  # Even {"type": "text"}.
        defaults = {name: value for name, value in defaults.items() if name not in CONSTRAINT_FIELDS}
    return Call(chat, prompt, {**defaults, **fields}, return_token_ids)


def response_body(identifier: str, model: str, call: Call, results: Sequence[Result]) -> dict[str, Any]:
    choices = [choice for result in results for choice in result.choices]
    prompt_tokens = sum(result.prompt_tokens for result in results)
    completion_tokens = sum(result.completion_tokens for result in results)
    return {
        "id": identifier,
        "object": "chat.completion" if call.chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice(index, choice, call) for index, choice in enumerate(choices)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)},
        },
        "speculation": sum((result.speculation for result in results[1:]), results[0].speculation).to_dict(),
    }


def error_body(message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


def _choice(index: int, choice: Choice, call: Call) -> dict[str, Any]:
    body: dict[str, Any] = {"index": index, "finish_reason": choice.finish_reason, "logprobs": None}
    body |= {"message": {"role": "assistant", "content": choice.text}} if call.chat else {"text": choice.text}
    if choice.reasoning_tokens:
        body.get("message", body)["reasoning_content"] = choice.reasoning
    if choice.logprobs:
        body["logprobs"] = _chat_logprobs(choice.logprobs) if call.chat else _completion_logprobs(choice.logprobs)
    if call.return_token_ids:
        body["token_ids"] = choice.token_ids
    return body


def _chat_logprobs(logprobs: Sequence[Logprob]) -> dict[str, Any]:
    def entry(item: Logprob) -> dict[str, Any]:
        whole = None if "\ufffd" in item.token else list(item.token.encode())  # Part of a character has no text.
        return {"token": item.token, "logprob": max(item.logprob, _LEAST_LOGPROB), "bytes": whole}

    return {"content": [entry(item) | {"top_logprobs": [entry(other) for other in item.top]} for item in logprobs]}


def _completion_logprobs(logprobs: Sequence[Logprob]) -> dict[str, Any]:
    offsets = [0]
    for item in logprobs[:-1]:
        offsets.append(offsets[-1] + len(item.token))
    return {
        "tokens": [item.token for item in logprobs],
        "token_logprobs": [max(item.logprob, _LEAST_LOGPROB) for item in logprobs],
        "top_logprobs": [{other.token: max(other.logprob, _LEAST_LOGPROB) for other in item.top} for item in logprobs],
        "text_offset": offsets,
    }
