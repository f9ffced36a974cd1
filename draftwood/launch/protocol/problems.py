"""What went wrong with a request, before a protocol puts it into its own shape."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from draftwood.core.errors import ContextLengthError, EngineError, GenerationError, QueueFullError, RequestError

logger = logging.getLogger("draftwood")

TOO_LONG = "context_length_exceeded"
LONGEST_MESSAGE = 2000  # A message may quote the value that it refuses.


@dataclass(frozen=True, slots=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    code: str | None = None  # OpenAI's.


def problem_of(error: Exception) -> Problem:
    match error:
        case RequestError():
            return Problem(400, str(error), error.field, TOO_LONG if isinstance(error, ContextLengthError) else None)
        case QueueFullError():
            return Problem(429, str(error), code="queue_full")
        case GenerationError():
            return Problem(500, str(error))
        case EngineError():
            return Problem(503, str(error))
    logger.error("A request failed.", exc_info=error)
    return Problem(500, f"The server failed with {type(error).__name__}; see its log.")


@contextlib.contextmanager
def renaming(theirs: Mapping[str, str]) -> Iterator[None]:
    """The engine's refusals name the fields of chat completions. Inside, they get another protocol's names."""
    try:
        yield
    except RequestError as error:
        if (name := theirs.get(ours := error.field or "")) is None:
            raise
        raise type(error)(re.sub(rf"^{ours}\b(?!\[)", name, str(error)), name) from None
