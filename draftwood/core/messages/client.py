"""The messages from the controller to a client."""

from draftwood.core.messages.base import Message
from draftwood.core.requests.outputs import Delta, Echo, ScoredTokens, Speculation, Timings


class Deltas(Message, frozen=True):
    """For a client: request ids with their deltas."""

    deltas: tuple[tuple[str, Delta], ...]


class PromptReport(Message, frozen=True):
    """For a client: more of what it asked to know of a request's prompt. All of them precede the request's deltas."""

    request_id: str
    echo: Echo | None
    scored: ScoredTokens | None


class Refusal(Message, frozen=True):
    """For a client: a request that was accepted has ended in a `RequestError`, or in a `GenerationError`."""

    request_id: str
    message: str
    field: str | None
    is_fault: bool = False


class Closed(Message, frozen=True):
    """For a client: what a request has taken, however it has ended."""

    request_id: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    preemptions: int
    speculation: Speculation
    timings: Timings


class Notice(Message, frozen=True):
    """A warning or a status line, for a client's log."""

    message: str
    is_status: bool = False
