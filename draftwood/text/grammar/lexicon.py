"""A vocabulary with its tokenizer, for turning forced bytes into the tokens that the model would choose."""

import functools

from draftwood.text.grammar.vocabulary import Vocabulary
from draftwood.text.tokenizer import Tokenizer

_FRAGMENTS_KEPT = 4096


class Lexicon(Vocabulary):
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        super().__init__(tokenizer.token_bytes(vocab_size))
        self._tokenizer = tokenizer
        self.text_tokens = self.mask_of(index for index, token in enumerate(self.tokens) if token)
        self.tokenize = functools.lru_cache(_FRAGMENTS_KEPT)(self._tokenize)
        self.overrunning = functools.cache(self._overrunning)

    def _overrunning(self, held: bytes, marker: bytes) -> list[int]:
        """The tokens that, after `held`, complete the marker and go on beyond it."""
        return [index for index, token in enumerate(self.tokens) if marker in held + token[:-1]]

    def _tokenize(self, before: bytes, text: bytes) -> tuple[int, ...]:
        """The tokenizer's split of `text` where it follows `before`, if that has a boundary between the two.

        Otherwise the model has already left the usual split. A new line is then the likeliest to keep a tokenizer from
        adding a space, or joining the two.
        """
        for context in before, b"", b"\n":
            tokens = self._tokenizer.encode_fragment((context + text).decode(errors="ignore"))
            spelled, start = b"", len(tokens)
            while start and len(spelled) < len(text) and tokens[start - 1] < self.size:
                start -= 1
                spelled = self.tokens[tokens[start]] + spelled
            if spelled == text:
                return tuple(tokens[start:])
        return tuple(self.spell(text) or ())
