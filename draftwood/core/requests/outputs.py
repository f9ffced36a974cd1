"""What comes back to a caller."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Speculation:
    """What drafting did for an answer. `steps` counts the passes after the prompt's, `emitted` their tokens."""

    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    forced: int = 0
    emitted: int = 0
    predicted: int = 0  # Of the accepted, those that the request's `prediction` drafted.

    @property
    def accept_length(self) -> float | None:
        """Tokens per step: exactly 1 for plain decoding, and `None` if there was no step."""
        return self.emitted / self.steps if self.steps else None

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def to_dict(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in ("steps", "drafted", "accepted", "forced", "accept_length")}


@dataclass(frozen=True, slots=True)
class Timings:
    """From a request's arrival to its place in the batch, from there to its first token, and from there to its end."""

    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0

    @property
    def total_ms(self) -> float:
        return self.queue_ms + self.prefill_ms + self.decode_ms

    def to_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in self.__slots__}

    @staticmethod
    def slowest(several: Iterable["Timings"]) -> "Timings":
        """For the prompts of one call, which run side by side."""
        return max(several, key=lambda each: each.total_ms)


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the target, before penalties, bias, filters and temperature."""

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()
    utf8: bytes = b""  # The token's own bytes. Where they are part of a character, `token` has U+FFFD for them.
    rank: int | None = None  # In a prompt's logprobs: 1 for the likeliest token, and 0 for the first, which has none.


@dataclass(frozen=True, slots=True)
class ScoredTokens:
    """Some tokens of a prompt, in a row."""

    tokens: bytes  # int32 [tokens, 1 + alternatives]: its own, then the likeliest.
    logprobs: bytes  # float32, likewise.
    ranks: bytes  # int32 [tokens]
    spellings: dict[int, bytes]

    @property
    def count(self) -> int:
        return len(self.ranks) // 4

    def entry(self, index: int, alternatives: int | None = None) -> Logprob:
        width = len(self.tokens) // len(self.ranks)
        tokens, logprobs = memoryview(self.tokens).cast("i"), memoryview(self.logprobs).cast("f")

        def named(column: int, rank: int, top: tuple[Logprob, ...] = ()) -> Logprob:
            spelling = self.spellings[token := tokens[at := index * width + column]]
            return Logprob(token, spelling.decode(errors="replace"), logprobs[at], top, spelling, rank)

        top = tuple(named(rank, rank) for rank in range(1, width)[:alternatives])
        return named(0, memoryview(self.ranks).cast("i")[index], top)


@dataclass(frozen=True, slots=True)
class PromptLogprobs(Sequence[Logprob]):
    """One for each token of a prompt, from `logprob_start_len` on. The first has no alternatives, and a logprob of NaN.

    They are kept packed and made when they are read, since a long prompt would take millions of objects.
    """

    parts: tuple[ScoredTokens, ...] = field(repr=False)

    def __len__(self) -> int:
        return sum(part.count for part in self.parts)

    def __iter__(self) -> Iterator[Logprob]:
        return self.entries()

    @overload
    def __getitem__(self, index: int) -> Logprob: ...
    @overload
    def __getitem__(self, index: slice) -> list[Logprob]: ...
    def __getitem__(self, index: int | slice) -> Logprob | list[Logprob]:
        at = range(len(self))[index]
        return self._entry(at) if isinstance(at, int) else [*map(self._entry, at)]

    def entries(self, alternatives: int | None = None) -> Iterator[Logprob]:
        """With at most so many alternatives each."""
        return (part.entry(index, alternatives) for part in self.parts for index in range(part.count))

    def _entry(self, index: int) -> Logprob:
        parts = iter(self.parts)
        while index >= (part := next(parts)).count:
            index -= part.count
        return part.entry(index)


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt as text: as it was given, or else as its tokens spell it."""

    text: str
    lead: int = 0  # Characters that its tokens spell before that text, such as those of a start token.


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
    prompt_logprobs: PromptLogprobs | None = None
    echo: Echo | None = None
    timings: Timings = field(default=Timings(), compare=False)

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

    `pieces` holds, for each token, the text that it released and its origin, which is "target", "model", "ngram",
    "prediction" or "forced".
    The first delta of each choice has the whole `prompt_logprobs` and `echo`, if they were asked for.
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
    prompt_logprobs: PromptLogprobs | None = None
    echo: Echo | None = None

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)
