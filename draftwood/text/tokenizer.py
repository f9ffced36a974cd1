"""The model's tokenizer and chat template."""

import functools
from collections.abc import Mapping, Sequence

from draftwood.errors import ConfigError, RequestError, first_line
from draftwood.models.checkpoint import Checkpoint
from draftwood.requests import Chat
from draftwood.text.conversation import plain_messages, rename_calls, spell_out_tools
from draftwood.text.tiktoken import TiktokenCodec
from draftwood.text.tools.formats import FORMATS, choose_format

_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"}
# Keywords of `apply_chat_template` itself, which would change what it returns.
_RESERVED = {"conversation", "chat_template", "tokenize", "return_dict", "return_tensors", "truncation", "padding"}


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

    def encode(self, prompt: str | Chat) -> list[int]:
        raise RequestError("This model has no tokenizer; give the prompt as token ids, or set --tokenizer-path.")

    def decode(self, tokens: Sequence[int]) -> str:
        return ""

    def encode_fragment(self, text: str) -> list[int]:
        """Without the special tokens that open a prompt."""
        return []

    def token_id(self, token: str) -> int | None:
        return None

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        """What each of the model's tokens adds to a text."""
        raise RequestError("This model has no tokenizer, which a constraint needs; set --tokenizer-path.")


class PretrainedTokenizer(Tokenizer):
    def __init__(
        self, checkpoint: Checkpoint, chat_template: str | None, trust_remote_code: bool, tool_parser: str = "auto"
    ) -> None:
        from transformers import AutoTokenizer, TokenizersBackend  # Takes seconds, and only the controller needs it.

        try:
            self._inner = AutoTokenizer.from_pretrained(checkpoint.small_files(), trust_remote_code=trust_remote_code)
        except Exception as error:  # Each tokenizer class fails in its own way.
            remedy = "pass --trust-remote-code" if "trust_remote_code" in str(error) else "set --tokenizer-path"
            cause = first_line(error)
            raise ConfigError(f"Cannot load the tokenizer of {checkpoint.name} ({cause}); {remedy}.") from None
        self._decode = functools.partial(self._inner.decode, clean_up_tokenization_spaces=False)
        if type(self._inner)._decode is TokenizersBackend._decode:  # Its wrappers cost more than the decoding.
            self._decode = functools.partial(self._inner.backend_tokenizer.decode, skip_special_tokens=False)
        self._tiktoken = TiktokenCodec(self._inner) if TiktokenCodec.fits(self._inner) else None
        self._inner.chat_template = chat_template or self._inner.chat_template
        self.end_tokens = () if self._inner.eos_token_id is None else (self._inner.eos_token_id,)
        marked = {token for token, added in self._inner.added_tokens_decoder.items() if added.special}
        marked |= self._tiktoken.reserved if self._tiktoken else set()
        self._template = str(self._inner.chat_template or "")  # It may be several, by name.
        self.tool_format, self._knows_tools = choose_format(tool_parser, self._template)
        # The parser and the grammars have to see the markers of a call as text.
        markers = map(self.token_id, FORMATS[self.tool_format].markers)
        self.special_tokens = frozenset({*marked, *self._inner.all_special_ids}).difference(markers)

    def encode(self, prompt: str | Chat) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode ({error.reason}); check its encoding.") from None
        # A template writes its own special tokens.
        return self._encode(text, with_special=isinstance(prompt, str))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tiktoken.decode(tokens) if self._tiktoken else self._decode(tokens)

    def encode_fragment(self, text: str) -> list[int]:
        return self._encode(text, with_special=False)

    def token_id(self, token: str) -> int | None:
        found = self._inner.convert_tokens_to_ids(token)
        return found if found is not None and self._inner.convert_ids_to_tokens(found) == token else None

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        tokens = self._tiktoken.token_bytes(vocab_size) if self._tiktoken else self._spellings(vocab_size)
        tokens += [b""] * (vocab_size - len(tokens))
        return [b"" if index in self.special_tokens else tokens[index] for index in range(vocab_size)]

    def _encode(self, text: str, *, with_special: bool) -> list[int]:
        if self._tiktoken:
            return self._tiktoken.encode(text)
        return self._inner.encode(text, add_special_tokens=with_special, verbose=False)

    def _spellings(self, vocab_size: int) -> list[bytes]:
        from xgrammar import TokenizerInfo  # It knows how each kind of tokenizer spells bytes.

        try:
            return TokenizerInfo.from_huggingface(self._inner, vocab_size=vocab_size, stop_token_ids=[0]).decoded_vocab
        except (ValueError, RuntimeError) as error:
            raise RequestError(f"Constraints do not work with this model's tokenizer: {error}") from None

    def _render(self, chat: Chat) -> str:
        if not self._inner.chat_template:
            raise RequestError("This model has no chat template; send a plain prompt, or set --chat-template.")
        if not isinstance(chat.template_kwargs, Mapping) or _RESERVED & chat.template_kwargs.keys():
            problem = f"chat_template_kwargs must be a mapping without {', '.join(sorted(_RESERVED))}."
            raise RequestError(problem, "chat_template_kwargs")
        messages, tools = plain_messages(chat.messages, self._template), chat.tools.definitions if chat.tools else ()
        keywords = {"add_generation_prompt": True, **chat.template_kwargs}
        if (form := FORMATS[self.tool_format]).ids_name_function:
            rename_calls(messages, form)
        if not self._knows_tools:
            messages = spell_out_tools(messages, tools, form)
        elif tools:
            keywords["tools"] = list(tools)
        try:
            return self._inner.apply_chat_template(messages, tokenize=False, **keywords)
        except Exception as error:  # A template is code, and can raise anything.
            raise RequestError(f"The chat template refused these messages: {error}") from None
