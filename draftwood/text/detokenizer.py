"""Turns tokens into text as they come, and ends the text at a stop string."""

import codecs
from collections.abc import Sequence

from draftwood.text.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back the bytes of a character until its last token has come."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skips_special: bool = True) -> None:
        self._skipped = tokenizer.special_tokens if skips_special else frozenset()
        self._tokenizer, self._decoder = tokenizer, _Decoder(errors="replace")
        self._decoder.decode(b"".join(map(tokenizer.spelling, prompt[-3:])))  # It may end inside a character.

    def push(self, token: int) -> str:
        return "" if token in self._skipped else self._decoder.decode(self._tokenizer.spelling(token))

    def flush(self) -> str:
        """What is left when the tokens end in the middle of a character."""
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Releases text only once it cannot be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, includes: bool = False) -> None:
        """If it `includes` the stop string, the text ends with that."""
        self._stops, self._includes = stops, includes
        self.found: str | None = None
        self._held = ""

    def push(self, text: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string ended it."""
        if not self._stops:
            return text, False
        seen, text = len(self._held), self._held + text
        if may_stop:
            starts = [text.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops]
            if found := [(start, stop) for start, stop in zip(starts, self._stops, strict=True) if start >= 0]:
                (start, self.found), self._held = min(found), ""
                return text[: start + len(self.found) * self._includes], True
        safe = next((at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        return self._held
