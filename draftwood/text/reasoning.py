"""Where a reasoning model's thinking begins and ends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from draftwood.core.errors import ConfigError
from draftwood.text.template import THINKING_MARKERS
from draftwood.text.tokenizer import Tokenizer

_OPEN, _CLOSE = THINKING_MARKERS
_TAIL_TOKENS = 4  # A template may put a little whitespace after its last marker.


class Phase(Enum):
    UNDECIDED = auto()  # The first token may open the thinking.
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True, slots=True)
class Thinking:
    """How far an answer has come."""

    phase: Phase = Phase.ANSWERING
    opener: int = -1
    closer: int = -1

    def owns(self, token: int) -> bool:
        """Whether this next token is thought, or one of its markers."""
        return self.phase is Phase.THINKING or (self.phase is Phase.UNDECIDED and token == self.opener)

    def after(self, token: int) -> "Thinking":
        phase = Phase.THINKING if self.owns(token) and token != self.closer else Phase.ANSWERING
        return self if phase is self.phase else replace(self, phase=phase)


@dataclass(frozen=True, slots=True)
class Reasoning:
    tokenizer: Tokenizer
    unprompted: Thinking  # How a chat answer starts if its prompt ends with neither marker.

    def start(self, prompt: Sequence[int], *, is_chat: bool, is_constrained: bool) -> Thinking:
        """A raw prompt's continuation is left whole, unless a constraint needs to know where to begin."""
        markers = self.unprompted
        if markers.opener < 0 or not (is_chat or is_constrained):
            return Thinking()
        for token in reversed(prompt[-_TAIL_TOKENS:]):
            if token in (markers.opener, markers.closer):
                return replace(markers, phase=Phase.THINKING if token == markers.opener else Phase.ANSWERING)
            if self.tokenizer.decode([token]).strip():
                break
        return markers if is_chat else Thinking()

    def resume(self, text: str) -> Thinking:
        """For an answer that goes on with this text of the assistant's."""
        is_thinking = self.unprompted.opener >= 0 and text.rfind(_OPEN) > text.rfind(_CLOSE)
        return replace(self.unprompted, phase=Phase.THINKING if is_thinking else Phase.ANSWERING)


def choose_reasoning(parser: str, tokenizer: Tokenizer) -> Reasoning:
    opener, closer = tokenizer.token_id(_OPEN), tokenizer.token_id(_CLOSE)
    if parser != "none" and opener is not None and closer is not None:
        phase = Phase.THINKING if parser == "deepseek-r1" else Phase.UNDECIDED
        return Reasoning(tokenizer, Thinking(phase, opener, closer))
    if parser not in ("none", "auto"):
        raise ConfigError(
            f"--reasoning-parser {parser} needs the tokens {_OPEN} and {_CLOSE}, which this model lacks; drop it."
        )
    return Reasoning(tokenizer, Thinking())
