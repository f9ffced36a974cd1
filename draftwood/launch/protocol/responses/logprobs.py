"""Picks the logprobs of a response's text from those of all its tokens, which include thinking and calls."""

import codecs
from collections import deque
from collections.abc import Iterable

from draftwood.core.requests.outputs import Logprob
from draftwood.text.template import THINKING_MARKERS

_, _END_OF_THOUGHT = THINKING_MARKERS


class TextLogprobs:
    def __init__(self) -> None:
        self._waiting: deque[Logprob] = deque()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._owed = 0  # Characters of the text that no token has spelled yet.
        self._has_begun = False

    def add(self, logprobs: Iterable[Logprob]) -> None:
        self._waiting += logprobs

    def take(self, text: str, *, follows_thought: bool) -> list[Logprob]:
        """Those of the next piece of text."""
        if self._waiting and not self._has_begun and (follows_thought or _END_OF_THOUGHT not in text):
            tokens = [each.token for each in self._waiting]
            for _ in range(tokens.index(_END_OF_THOUGHT) + 1 if _END_OF_THOUGHT in tokens else 0):
                self._waiting.popleft()
        self._has_begun, taken = True, []
        self._owed += len(text)
        while self._waiting and self._owed > 0:
            taken.append(self._waiting.popleft())
            self._owed -= len(self._decoder.decode(taken[-1].utf8))
        return taken
