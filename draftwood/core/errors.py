"""The exceptions that callers see. Each message names a cause and, where there is one, the remedy."""

import contextlib
from collections.abc import Iterator


class DraftwoodError(Exception):
    """Base of every error that Draftwood raises on purpose."""

    index: int | None = None  # Of the prompt that is at fault, where one is.


class ConfigError(DraftwoodError, ValueError):
    """The engine cannot start with these settings, this checkpoint or this hardware."""


class ProbeError(ConfigError):
    """NCCL's first exchange hung, failed or was garbled. The first line says which."""

    safer_setting: str | None = None  # NCCL's NAME=VALUE with which new processes may succeed.


class RequestError(DraftwoodError, ValueError):
    """One request is invalid. The engine and other requests are unaffected."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # The request's field that is at fault, where one is.


class ContextLengthError(RequestError):
    """The prompt leaves no room for an answer. Agents know OpenAI's words for it, and shorten their history."""

    @staticmethod
    def of(context_length: int, tokens: int | str, wanted: str = "an answer") -> "ContextLengthError":
        return ContextLengthError(
            f"This model's maximum context length is {context_length} tokens. The prompt has {tokens} tokens, which "
            f"leaves no room for {wanted}; shorten the prompt, or raise --context-length and --max-total-tokens."
        )


class QueueFullError(DraftwoodError):
    """The engine already holds `max_queued_requests` waiting requests."""


class GenerationError(DraftwoodError, RuntimeError):
    """One valid request could not be finished. The engine goes on."""


class EngineError(DraftwoodError, RuntimeError):
    """The engine has failed or was shut down."""


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """A `RequestError` from within is this field's fault, unless it names one."""
    try:
        yield
    except RequestError as error:
        error.field = error.field or field
        raise


@contextlib.contextmanager
def blaming_prompt(index: int, count: int) -> Iterator[None]:
    """An error from within is the fault of one of so many prompts."""
    try:
        yield
    except (RequestError, GenerationError) as error:
        error.index = index
        if count > 1:
            error.args = (f"{error} The prompt at fault is at index {index}.",)
        raise


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__
