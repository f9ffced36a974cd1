"""Turns tokens into text as they come, and ends the text at a stop string."""

from collections.abc import Sequence

from draftwood.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
_INCOMPLETE = "\ufffd"


class Detokenizer:
    """A token's text can depend on the one before (a leading space) and on the one after (half a character).

    So a short window is decoded each time, and only the growth of its finished text is new.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, starts_afresh: bool = False) -> None:
        """An answer may finish a character that its prompt began, unless it `starts_afresh`."""
        self._tokenizer = tokenizer
        self._start_window(prompt)
        if starts_afresh:
            self._given = len(tokenizer.decode(self._window))
        self._incomplete = ""

    def push(self, token: int) -> str:
        if token in self._tokenizer.special_tokens:
            return ""
        self._window.append(token)
        fresh = self._tokenizer.decode(self._window)[self._given :]
        finished = fresh.rstrip(_INCOMPLETE)
        self._given += len(finished)
        self._incomplete = fresh[len(finished) :]
        if not self._incomplete and len(self._window) > 4 * _CONTEXT_TOKENS:
            self._start_window(self._window)
        return finished

    def flush(self) -> str:
        """What is left when the tokens end in the middle of a character."""
        return self._incomplete

    def _start_window(self, tokens: Sequence[int]) -> None:
        """Keep the last few, cut between characters: some decoders void a run of byte tokens that starts inside one."""
        for size in range(_CONTEXT_TOKENS, 16 * _CONTEXT_TOKENS):
            self._window = list(tokens[-size:])
            text = self._tokenizer.decode(self._window)
            if size >= len(tokens) or not text.startswith(_INCOMPLETE):
                break
        self._given = len(text.rstrip(_INCOMPLETE))


class StopStrings:
    """Releases text only once it cannot be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def push(self, text: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string ended it."""
        if not self._stops:
            return text, False
        seen, text = len(self._held), self._held + text
        if may_stop:
            starts = [text.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self._held = ""
                return text[: min(found)], True
        safe = next((at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        return self._held
