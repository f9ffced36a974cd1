"""The model's tokenizer and chat template."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from draftwood.core.errors import ConfigError, ContextLengthError, RequestError, first_line
from draftwood.core.requests.inputs import Chat
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.text.template import ChatTemplate
from draftwood.text.tiktoken import TiktokenCodec
from draftwood.text.tools.formats import FORMATS

_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"}
_PIECE = 1 << 16  # Characters. Tokenizing takes about 150 bytes for each, so a long text is first counted in pieces.
_TOKENS_PER_CUT = 16  # More than cutting a text can add.


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.files & _VOCABULARY_FILES)


def require_trust(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """Without its code, transformers would read Kimi's vocabulary with other splitting rules, and give other tokens."""
    if checkpoint.files & _VOCABULARY_FILES == {"tiktoken.model"} and not trust_remote_code:
        raise ConfigError(
            f"The tokenizer of {checkpoint.name} is code that came with it; read that, then pass --trust-remote-code."
        )


class Tokenizer:
    """Stands in for a checkpoint that has none, and so works on token ids alone."""

    end_tokens: tuple[int, ...] = ()
    special_tokens: frozenset[int] = frozenset()
    tool_format = "hermes"

    def encode(self, prompt: str | Chat, limit: int | None = None, *, with_special: bool = True) -> list[int]:
        """It may give up on a prompt that has more tokens than `limit`. `with_special` concerns a raw one."""
        raise RequestError("This model has no tokenizer; give the prompt as token ids, or set --tokenizer-path.")

    def decode(self, tokens: Sequence[int]) -> str:
        return ""

    def encode_fragment(self, text: str) -> list[int]:
        """Without the special tokens that open a prompt."""
        return []

    def token_id(self, token: str) -> int | None:
        return None

    def names(self, tokens: Sequence[int]) -> list[str]:
        """As its vocabulary has them."""
        return [""] * len(tokens)

    def spelling(self, token: int) -> bytes:
        """It may be part of a character."""
        return b""

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        """What each of the model's tokens adds to a text."""
        raise RequestError("This model has no tokenizer, which a constraint needs; set --tokenizer-path.")


class PretrainedTokenizer(Tokenizer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | None,
        trust_remote_code: bool,
        tool_parser: str = "auto",
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        from transformers import AutoTokenizer  # Takes seconds, and only the controller needs it.

        try:
            self._inner = AutoTokenizer.from_pretrained(checkpoint.small_files(), trust_remote_code=trust_remote_code)
        except Exception as error:  # Each tokenizer class fails in its own way.
            remedy = "pass --trust-remote-code" if "trust_remote_code" in str(error) else "set --tokenizer-path"
            cause = first_line(error)
            raise ConfigError(f"Cannot load the tokenizer of {checkpoint.name} ({cause}); {remedy}.") from None
        decoder = getattr(getattr(self._inner, "backend_tokenizer", None), "decoder", None)
        self._is_byte_level = "ByteLevel" in repr(decoder) or hasattr(self._inner, "byte_decoder")
        self._tiktoken = TiktokenCodec(self._inner) if TiktokenCodec.fits(self._inner) else None
        self._spelling = self._tiktoken.spelling if self._tiktoken else functools.cache(self._spell)
        self._last_token = max([len(self._inner) - 1, *self._inner.added_tokens_decoder])
        self._lead = self.encode_fragment("a")  # Put before a token, since some decoders drop a text's first space.
        self._lead_text = self.decode(self._lead)
        self._inner.chat_template = chat_template or self._inner.chat_template
        self.end_tokens = () if self._inner.eos_token_id is None else (self._inner.eos_token_id,)
        marked = {token for token, added in self._inner.added_tokens_decoder.items() if added.special}
        marked |= self._tiktoken.reserved if self._tiktoken else set()
        marked |= {*self._inner.all_special_ids}
        special = {self.decode([token]): token for token in marked}
        self._template = ChatTemplate(self._inner, special, tool_parser, template_defaults or {})
        self.tool_format, self._markers = self._template.tool_format, self._template.markers
        self._marker_ids = frozenset(self._markers.ids.values())
        form = FORMATS[self.tool_format]
        self.end_tokens += tuple(token for token in map(self.token_id, form.end_markers) if token is not None)
        # The parser and the grammars have to see the markers of a call as text.
        self.special_tokens = frozenset(marked).difference(map(self.token_id, form.markers))

    def encode(self, prompt: str | Chat, limit: int | None = None, *, with_special: bool = True) -> list[int]:
        if isinstance(prompt, str):
            return self._encode(self._checked(prompt, limit), with_special=with_special)
        disguised = self._template.render(prompt)  # A template writes its own special tokens.
        texts, markers = self._markers.split(disguised)
        text = self._checked(self._markers.reveal(disguised), limit)
        if not any(map(self._markers.pattern.search, texts)):
            tokens = self._encode(text, with_special=False)
            if [token for token in tokens if token in self._marker_ids] == markers:  # A normalizer can make more.
                return tokens
        if hasattr(self._inner, "backend_tokenizer"):
            twin, originals = self._twin
            return [originals.get(token, token) for token in twin.encode_batch_fast([disguised])[0].ids]
        tokens = self._encode_as_text(texts[0])
        for marker, following in zip(markers, texts[1:], strict=True):
            tokens += [marker, *self._encode_as_text(following)]
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        if self._tiktoken:
            return self._tiktoken.decode(tokens)
        return self._inner.decode(list(tokens), clean_up_tokenization_spaces=False)

    def encode_fragment(self, text: str) -> list[int]:
        return self._encode(text, with_special=False)

    def token_id(self, token: str) -> int | None:
        found = self._inner.convert_tokens_to_ids(token)
        return found if found is not None and self._inner.convert_ids_to_tokens(found) == token else None

    def names(self, tokens: Sequence[int]) -> list[str]:
        return self._inner.convert_ids_to_tokens(list(tokens))

    def spelling(self, token: int) -> bytes:
        return self._spelling(token)

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        return [b"" if token in self.special_tokens else self.spelling(token) for token in range(vocab_size)]

    def _spell(self, token: int) -> bytes:
        if token > self._last_token:  # A model's table may be padded.
            return b""
        piece = self._inner.convert_ids_to_tokens(token) or ""
        if self._is_byte_level and {*piece} <= _byte_values().keys():
            return bytes(map(_byte_values().__getitem__, piece))
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):  # As SentencePiece spells a byte.
            return bytes.fromhex(byte[1])
        return self.decode([*self._lead, token]).removeprefix(self._lead_text).encode()

    def _checked(self, text: str, limit: int | None) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode ({error.reason}); check its encoding.") from None
        if limit is not None and len(text) > max(limit, _PIECE):
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = (len(self._encode(piece, with_special=False)) - _TOKENS_PER_CUT for piece in pieces)
            if any(count > limit for count in itertools.accumulate(counts)):
                raise ContextLengthError.of(limit, f"more than {limit}")
        return text

    @functools.cached_property
    def _twin(self) -> tuple[Any, dict[Any, int]]:
        """A tokenizer that knows the markers by their aliases alone, and the ids that its added tokens stand for."""
        from tokenizers import AddedToken
        from tokenizers import Tokenizer as Backend

        backend = self._inner.backend_tokenizer
        twin = Backend(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        names = {index: self._markers.aliases.get(token.content, token.content) for index, token in added.items()}
        flags = "single_word", "lstrip", "rstrip", "normalized"
        twin.add_tokens([AddedToken(names[i], **{flag: getattr(t, flag) for flag in flags}) for i, t in added.items()])
        originals = {twin.token_to_id(name): index for index, name in names.items()}
        return twin, originals

    def _encode_as_text(self, text: str) -> list[int]:
        """Cut inside each marker, so that no piece holds one."""
        cuts = [0, *(found.start() + 1 for found in self._markers.pattern.finditer(text)), len(text)]
        return [token for start, end in itertools.pairwise(cuts) for token in self.encode_fragment(text[start:end])]

    def _encode(self, text: str, *, with_special: bool) -> list[int]:
        if self._tiktoken:
            return self._tiktoken.encode(text)
        return self._inner.encode(text, add_special_tokens=with_special, verbose=False)


@functools.cache
def _byte_values() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
