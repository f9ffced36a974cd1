"""The shapes of logprobs in a response: OpenAI's two, and vLLM's for a prompt."""

import codecs
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from draftwood.core.requests.outputs import Logprob, PromptLogprobs
from draftwood.launch.protocol.long_lists import mapped

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def value_of(item: Logprob) -> float | None:
    """`None` for the first token of a prompt's logprobs."""
    return None if item.rank == 0 else max(item.logprob, _LEAST_LOGPROB)


def chat_logprobs(logprobs: Sequence[Logprob]) -> dict[str, Any]:
    def entry(item: Logprob) -> dict[str, Any]:
        return {"token": item.token, "logprob": value_of(item), "bytes": list(item.utf8)}

    return {"content": mapped(lambda item: entry(item) | {"top_logprobs": [*map(entry, item.top)]}, logprobs)}


class Offsets:
    """Where each token of one answer begins. One that goes on with a character has that character's offset."""

    def __init__(self, lead: int = 0) -> None:
        """The text lacks so many of the tokens' first characters."""
        self._decoder, self._characters = codecs.getincrementaldecoder("utf-8")("replace"), -lead

    def of(self, logprobs: Iterable[Logprob]) -> Iterator[int]:
        for item in logprobs:
            yield max(self._characters, 0)
            self._characters += len(self._decoder.decode(item.utf8))


def completion_logprobs(logprobs: Sequence[Logprob], offsets: Offsets) -> dict[str, Any]:
    return {
        "tokens": [*map(_name, logprobs)],
        "token_logprobs": [*map(value_of, logprobs)],
        "top_logprobs": mapped(_alternatives, logprobs),
        "text_offset": [*offsets.of(logprobs)],
    }


def echoed_logprobs(prompt: PromptLogprobs, count: int, answer: Sequence[Logprob], offsets: Offsets) -> dict[str, Any]:
    """As `completion_logprobs`, from the prompt on and with `count` alternatives. Each list is made as it is sent."""

    def entries(alternatives: int = 0) -> Iterator[Logprob]:
        return itertools.chain(prompt.entries(alternatives), answer)

    return {
        "tokens": map(_name, entries()),
        "token_logprobs": map(value_of, entries()),
        "top_logprobs": map(_alternatives, entries(count)),
        "text_offset": offsets.of(entries()),
    }


def prompt_logprobs(prompt: PromptLogprobs, count: int) -> Iterator[dict[str, Any] | None]:
    """For each position, its token and the `count` likeliest, by id."""

    def entry(item: Logprob) -> dict[str, Any]:
        return {"logprob": value_of(item), "rank": item.rank, "decoded_token": item.token}

    for item in prompt.entries(count):
        yield {str(each.token_id): entry(each) for each in (item, *item.top)} if item.rank else None


def _name(item: Logprob) -> str:
    """OpenAI's for a part of a character. As U+FFFD, such alternatives would all have one key."""
    return item.token if item.token.encode() == item.utf8 else "bytes:" + "".join(rf"\x{b:02x}" for b in item.utf8)


def _alternatives(item: Logprob) -> dict[str, float | None] | None:
    """Of tokens that are spelled alike, the likeliest counts. A harness takes the largest value for the greedy one."""
    if item.rank == 0:
        return None
    found: dict[str, float | None] = {}
    for other in item.top:
        found.setdefault(_name(other), value_of(other))
    return found
