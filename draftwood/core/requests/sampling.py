"""A request's sampling fields."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, InstanceOf, StrictStr, model_validator

from draftwood.core.errors import RequestError
from draftwood.core.requests.constraints import CONSTRAINT_FIELDS, Constraint, read_constraint
from draftwood.core.requests.validation import STOP_EARLY, Model, Switch, Text, expecting, number, plain_number

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASED_TOKENS = 16_384

_UNSET_BY_MINUS_ONE = "max_tokens", "max_completion_tokens", "seed"  # As llama.cpp's clients send them.


def _stops(value: Any) -> Any:
    """An empty one stops nothing."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list | tuple) else stops


def _predicted_text(value: Any) -> Any:
    """From OpenAI's object, whose content may come in parts."""
    content = value.get("content") if isinstance(value, dict) and value.get("type", "content") == "content" else value
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else value


def _token_key(key: Any) -> Any:
    """JSON can only spell a key as a string."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 19 else plain_number(key)


_Token = Annotated[int, Field(strict=True, ge=0)]
# The first form takes a million ids without a call into Python. The second takes NumPy's.
TokenIds = Annotated[
    Annotated[tuple[_Token, ...], STOP_EARLY]
    | Annotated[tuple[Annotated[_Token, BeforeValidator(plain_number)], ...], STOP_EARLY],
    Field(union_mode="left_to_right"),
]
_Stop = Annotated[StrictStr, Field(max_length=MAX_STOP_LENGTH)]
_Key = Annotated[_Token, BeforeValidator(_token_key)]
_Bias = Annotated[float, Field(strict=True, ge=-100, le=100), BeforeValidator(plain_number)]


class SamplingParams(Model):
    """`None` takes the value from the model's `generation_config.json`, else OpenAI's."""

    max_tokens: Annotated[int | None, number(int, 0)] = None
    min_tokens: Annotated[int, number(int, 0)] = 0
    temperature: Annotated[float | None, number(float, 0, 100)] = None
    top_p: Annotated[float | None, number(float, 0, 1)] = None
    top_k: Annotated[int | None, number(int, -1)] = None
    min_p: Annotated[float | None, number(float, 0, 1)] = None
    repetition_penalty: Annotated[float | None, number(float, 0, 2)] = None
    frequency_penalty: Annotated[float, number(float, -2, 2)] = 0.0
    presence_penalty: Annotated[float, number(float, -2, 2)] = 0.0
    logit_bias: Annotated[
        dict[_Key, _Bias], expecting("a map from token ids to numbers from -100 to 100", MAX_BIASED_TOKENS)
    ] = Field({})
    n: Annotated[int, number(int, 1, MAX_CHOICES)] = 1
    seed: Annotated[int | None, number(int, -(2**63), 2**64 - 1)] = None
    stop: Annotated[
        tuple[_Stop, ...],
        BeforeValidator(_stops),
        expecting(f"a string or a list of strings, each of at most {MAX_STOP_LENGTH} characters", MAX_STOP_STRINGS),
    ] = ()
    stop_token_ids: Annotated[TokenIds, expecting("a list of token ids", MAX_STOP_TOKENS)] = ()
    ignore_eos: Switch = False
    include_stop_str_in_output: Switch = False
    skip_special_tokens: Switch = True
    logprobs: Switch = False
    top_logprobs: Annotated[int, number(int, 0, MAX_TOP_LOGPROBS)] = 0
    prompt_logprobs: Annotated[int | None, number(int, 0, MAX_TOP_LOGPROBS)] = None
    logprob_start_len: Annotated[int, number(int, 0)] = 0
    echo: Switch = False
    max_cached_tokens: Annotated[int | None, number(int, 0)] = None
    priority: Annotated[int, number(int, -(2**63), 2**63 - 1)] = 0
    cache_salt: Text = ""
    reuse_answers: Switch = True
    prediction: Annotated[
        InstanceOf[str], BeforeValidator(_predicted_text), expecting('text, or {"type": "content", "content": text}')
    ] = ""
    constraint: InstanceOf[Constraint] | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.repetition_penalty == 0:
            raise RequestError("repetition_penalty must be above 0; 1 switches it off.", "repetition_penalty")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).", "min_tokens"
            )
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.logprob_start_len and (self.prompt_logprobs is None or self.echo):
            raise RequestError("logprob_start_len needs prompt_logprobs, without echo.", "logprob_start_len")
        return self

    @staticmethod
    def from_fields(given: Mapping[str, Any]) -> "SamplingParams":
        """`None` means absent, and an unknown field is a `RequestError`."""
        values = {name: value for name, value in given.items() if name not in CONSTRAINT_FIELDS}
        values = {name: value for name, value in values.items() if not is_left_out(name, value)}
        if "max_completion_tokens" in values:
            limit = _Limit.read({"max_completion_tokens": values.pop("max_completion_tokens")}).max_completion_tokens
            if values.setdefault("max_tokens", limit) != limit:
                problem = "max_tokens and max_completion_tokens disagree; give one of them."
                raise RequestError(problem, "max_completion_tokens")
        known = [name for name in SamplingParams.model_fields if name != "constraint"] + list(CONSTRAINT_FIELDS)
        for name in (name for name in values if name not in known):
            raise RequestError(f"Unsupported field {name:.80}; the sampling fields are {', '.join(known)}.", name[:80])
        return SamplingParams.read(values | {"constraint": read_constraint(given)})


class _Limit(Model):
    max_completion_tokens: Annotated[int, number(int, 0)]


def is_left_out(name: str, value: Any) -> bool:
    return value is None or (name in _UNSET_BY_MINUS_ONE and isinstance(value, int | float) and value == -1)
