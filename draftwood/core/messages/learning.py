"""Between the controller and a drafter that learns while it serves."""

from typing import Any

from msgspec.structs import asdict

from draftwood.core.messages.base import Message, Record


class Activity(Message, frozen=True):
    """The drafter cannot tell, since it hears nothing of the steps in which it has no part."""

    is_idle: bool


class Update(Record, frozen=True):
    """A round of training, and how its weights did beside the serving ones on the same held-out answers."""

    number: int
    accept_length: float
    previous_accept_length: float
    held_out_answers: int
    trained_tokens: int
    adopted: bool


class Learning(Message, frozen=True):
    """All since the folder was made."""

    updates: int = 0
    adopted: int = 0
    latest: tuple[Update, ...] = ()
    problem: str | None = None  # Why it has stopped.

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"latest": [*map(asdict, self.latest)]}
