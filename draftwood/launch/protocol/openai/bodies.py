"""OpenAI's request and response bodies."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, InstanceOf, StrictStr

from draftwood.core.errors import RequestError
from draftwood.core.requests.constraints import CONSTRAINT_FIELDS
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Choice, PromptLogprobs, Result, Timings
from draftwood.core.requests.sampling import MAX_TOP_LOGPROBS, is_left_out
from draftwood.core.requests.validation import STOP_EARLY, Model, Switch, expecting, number
from draftwood.launch.api.prompts import build_requests, is_batch
from draftwood.launch.protocol.long_lists import mapped
from draftwood.launch.protocol.openai import functions
from draftwood.launch.protocol.openai.logprobs import (
    Offsets,
    chat_logprobs,
    completion_logprobs,
    echoed_logprobs,
    prompt_logprobs,
)
from draftwood.text.conversation import MAX_MESSAGES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

MAX_PROMPTS = 2048
MAX_FIELDS = 256

_COMPLETION_TOKENS = 16  # OpenAI's default for that route.
_WITHOUT_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "verbosity"}
_ALIASES = {"no_stop_trim": "include_stop_str_in_output"}  # SGLang's.
_NEUTRAL = {
    **dict.fromkeys(["separate_reasoning", "stream_reasoning", "skip_special_tokens", "add_generation_prompt"], True),
    **dict.fromkeys(["echo", "no_stop_trim", "include_stop_str_in_output", "continue_final_message"], False),
    **dict.fromkeys(["use_beam_search", "early_stopping", "return_hidden_states", "return_tokens_as_token_ids"], False),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p"], 1),
    **dict.fromkeys(["tools", "functions", "documents", "bad_words"], []),  # noqa: RUF024
    **dict.fromkeys(["suffix", "stop", "stop_regex"], ""),
    "modalities": ["text"],
    "priority": 0,
    "response_format": {"type": "text"},
    "spaces_between_special_tokens": True,
}


RequestId = Annotated[StrictStr, Field(min_length=1, max_length=256), expecting("a string of 1 to 256 characters")]


class _StreamOptions(Model):
    include_usage: Switch | None = None


class _Body(Model):
    """The rest of its fields are the engine's."""

    messages: Annotated[
        list[InstanceOf[dict[str, Any]]],
        STOP_EARLY,
        expecting('a list of objects such as {"role": "user", "content": "..."}', MAX_MESSAGES),
    ] = Field([])
    stream: Switch = False
    stream_options: _StreamOptions = _StreamOptions.model_construct()
    return_token_ids: Switch = False
    prompt_logprobs: Annotated[int | None, number(int, 0, MAX_TOP_LOGPROBS)] = None
    request_id: RequestId | None = None
    rid: RequestId | None = None


class _Alternatives(Model):
    logprobs: Annotated[int, number(int, 0, MAX_TOP_LOGPROBS)]


@dataclass(frozen=True, slots=True)
class Call:
    """A request body: the arguments of `Engine.chat` or `Engine.generate`, and how to answer."""

    chat: bool
    prompt: Any
    fields: dict[str, Any]
    return_token_ids: bool = False
    stream: bool = False
    include_usage: bool = False
    names: tuple[str, ...] = ()  # The caller's own ids for it.
    is_name_whole: bool = False  # SGLang's `rid` is the response's id, where vLLM's `request_id` follows a prefix.
    has_functions: bool = False  # It gave the older `functions`, and expects a `function_call`.
    prompt_logprobs: int | None = None  # vLLM's. The engine's field also serves `echo`, and so may be larger.

    def requests(self, tenant: str = "") -> list[Request]:
        prompts = self.prompt if not self.chat and is_batch(self.prompt) else [self.prompt]
        if len(prompts) > MAX_PROMPTS:
            raise RequestError(f"prompt has {len(prompts):,} prompts, and the limit is {MAX_PROMPTS:,}.", "prompt")
        return build_requests(prompts, self.fields, chat=self.chat, stream=self.stream, tenant=tenant)

    @property
    def echoed_alternatives(self) -> int | None:
        """How many each token of the prompt gets in OpenAI's `logprobs`, or `None` if it is not in those."""
        return self.fields.get("top_logprobs", 0) if self.fields.get("echo") and self.fields.get("logprobs") else None

    def identifier(self, digits: str) -> str:
        prefix = "" if self.is_name_whole else "chatcmpl-" if self.chat else "cmpl-"
        return prefix + (self.names[0] if self.names else digits)


def read_body(url: str | None, body: dict[str, Any], defaults: Mapping[str, Any]) -> Call:
    """Without a URL, the body's own keys decide. The engine refuses the fields that it does not know."""
    fields = without_neutral(body)
    chat = url == CHAT or (url is None and "prompt" not in fields)
    key = "messages" if chat else "prompt"
    if key not in fields:
        raise RequestError(f"The request lacks {key if url else 'messages or prompt'}.", key)
    if "messages" in fields and "prompt" in fields:
        other = "prompt" if chat else "messages"
        raise RequestError(f"A request with {key} cannot also have {other}.", other)
    own, prompt = _Body.read(fields), fields.pop(key)
    fields = {name: value for name, value in fields.items() if name not in _Body.model_fields}
    if has_functions := chat and "functions" in fields:
        fields = functions.as_tools(fields)
    elif fields.get("function_call") in ("none", "auto"):
        choice = fields.pop("function_call")
        fields = {"tool_choice": choice, **fields} if "tools" in fields else fields
    if not chat:
        defaults = {"max_tokens": _COMPLETION_TOKENS, **defaults}
        if type(fields.get("logprobs")) is int:  # This route counts the alternatives here.
            fields |= {"logprobs": True, "top_logprobs": _Alternatives.read(fields).logprobs}
    elif "echo" in fields:
        raise RequestError(f"echo is for {COMPLETIONS}; for a chat's logprobs, give prompt_logprobs.", "echo")
    if own.prompt_logprobs is not None:
        fields["prompt_logprobs"] = own.prompt_logprobs
    if fields.get("echo") and fields.get("logprobs") and type(count := fields.get("top_logprobs", 0)) is int:
        fields["prompt_logprobs"] = max(count, own.prompt_logprobs or 0)
    if "max_completion_tokens" in fields:
        defaults = {**defaults, "max_tokens": None}
    if any(name in body and body[name] is not None for name in CONSTRAINT_FIELDS) or "tools" in fields:
        defaults = {name: value for name, value in defaults.items() if name not in CONSTRAINT_FIELDS}
    switches = own.return_token_ids, own.stream, bool(own.stream_options.include_usage)
    names = tuple(filter(None, [own.rid, own.request_id]))
    return Call(
        chat, prompt, {**defaults, **fields}, *switches, names, bool(own.rid), has_functions, own.prompt_logprobs
    )


def without_neutral(body: Mapping[str, Any]) -> dict[str, Any]:
    """Without the fields that ask for what happens anyway. A seed of -1 stays, to override a default."""
    if len(body) > MAX_FIELDS:
        raise RequestError(f"The request has {len(body):,} fields, and the limit is {MAX_FIELDS}.")
    return {
        _ALIASES.get(name, name): value
        for name, value in body.items()
        if name not in _WITHOUT_EFFECT and value != _NEUTRAL.get(name)
        if name == "seed" or not is_left_out(name, value)
    }


def response_body(identifier: str, model: str, call: Call, results: Sequence[Result]) -> dict[str, Any]:
    answers = [(result, choice) for result in results for choice in result.choices]
    body = envelope(identifier, model, "chat.completion" if call.chat else "text_completion")
    body["choices"] = mapped(lambda answer, index: _choice(call, index, *answer), answers, itertools.count())
    return body | (scored_prompt(call, results[0].prompt_logprobs) if call.chat else {}) | totals(results)


def scored_prompt(call: Call, logprobs: PromptLogprobs | None) -> dict[str, Any]:
    """vLLM's field, which a chat has beside its choices, and a completion in each."""
    if logprobs is None or call.prompt_logprobs is None:
        return {}
    return {"prompt_logprobs": prompt_logprobs(logprobs, call.prompt_logprobs)}


def envelope(identifier: str, model: str, kind: str) -> dict[str, Any]:
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


def totals(results: Sequence[Result]) -> dict[str, Any]:
    prompt_tokens = sum(result.prompt_tokens for result in results)
    completion_tokens = sum(result.completion_tokens for result in results)
    speculation = sum((result.speculation for result in results[1:]), results[0].speculation)
    details = {"reasoning_tokens": sum(choice.reasoning_tokens for result in results for choice in result.choices)}
    if speculation.predicted:
        details["accepted_prediction_tokens"] = speculation.predicted
    return {
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
            "completion_tokens_details": details,
        },
        "speculation": speculation.to_dict(),
        "timings": Timings.slowest(result.timings for result in results).to_dict(),
    }


def _choice(call: Call, index: int, result: Result, choice: Choice) -> dict[str, Any]:
    body: dict[str, Any] = {"index": index, "finish_reason": choice.finish_reason, "logprobs": None}
    body |= {"message": {"role": "assistant", "content": choice.text}} if call.chat else {"text": choice.text}
    if result.echo:
        body["text"] = result.echo.text + choice.text
    if choice.tool_calls:
        body["message"] |= {"content": choice.text or None, "tool_calls": [c.to_dict() for c in choice.tool_calls]}
    if choice.tool_calls and call.has_functions:
        body["message"]["function_call"] = body["message"].pop("tool_calls")[0]["function"]
        body["finish_reason"] = functions.finish_reason(choice.finish_reason)
    if choice.reasoning_tokens:
        body.get("message", body)["reasoning_content"] = choice.reasoning
    if result.echo and result.prompt_logprobs and (count := call.echoed_alternatives) is not None:
        offsets = Offsets(result.echo.lead)
        body["logprobs"] = echoed_logprobs(result.prompt_logprobs, count, choice.logprobs or [], offsets)
    elif choice.logprobs:
        body["logprobs"] = (
            chat_logprobs(choice.logprobs) if call.chat else completion_logprobs(choice.logprobs, Offsets())
        )
    if call.return_token_ids:
        body["token_ids"] = choice.token_ids
    return body if call.chat else body | scored_prompt(call, result.prompt_logprobs)
