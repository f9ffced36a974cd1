"""What comes back to a caller."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Speculation:
    """What drafting did for an answer. `steps` counts the passes after the prompt's, `emitted` their tokens."""

    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    forced: int = 0
    emitted: int = 0

    @property
    def accept_length(self) -> float | None:
        """Tokens per step: exactly 1 for plain decoding, and `None` if there was no step."""
        return self.emitted / self.steps if self.steps else None

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def to_dict(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in ("steps", "drafted", "accepted", "forced", "accept_length")}


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the target, before penalties, bias, filters and temperature."""

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()
    utf8: bytes = b""  # The token's own bytes. Where they are part of a character, `token` has U+FFFD for them.


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is JSON text; in a delta, only its new part."""

    index: int
    id: str
    name: str
    arguments: str

    def to_dict(self) -> dict[str, Any]:
        """As it goes into the `tool_calls` of a message."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, slots=True)
class Choice:
    """One answer. `token_ids` includes the tokens that ended it, which `text` leaves out, as it does thinking."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    speculation: Speculation
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # The one that ended it.


@dataclass(frozen=True, slots=True)
class Result:
    """A finished request. The properties that a choice has too are the first choice's, but for `speculation`."""

    choices: list[Choice]
    prompt_tokens: int
    cached_tokens: int
    seed: int

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[Logprob] | None:
        return self.choices[0].logprobs

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def speculation(self) -> Speculation:
        return sum((choice.speculation for choice in self.choices), Speculation())


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to choice `index`. The last delta of a stream carries the whole `result`.

    `pieces` holds, for each token, the text that it released and its origin: "target", "model", "ngram" or "forced".
    """

    index: int
    token_ids: list[int]
    pieces: list[tuple[str, str]]
    logprobs: list[Logprob] | None
    finish_reason: FinishReason | None
    result: Result | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)
