"""The bodies of vLLM's `/tokenize` and `/detokenize`."""

from dataclasses import dataclass
from typing import Annotated, Any

from draftwood.core.errors import RequestError
from draftwood.core.requests.chats import CHAT_FIELDS, read_chats
from draftwood.core.requests.inputs import Chat
from draftwood.core.requests.sampling import TokenIds
from draftwood.core.requests.validation import Model, Switch, Text, expecting


class _Tokenize(Model):
    model: Any = None
    prompt: Text | None = None
    messages: Any = None
    add_special_tokens: Switch | None = None
    return_token_strs: Switch = False


class _Detokenize(Model):
    model: Any = None
    tokens: Annotated[TokenIds, expecting("a list of token ids")]


@dataclass(frozen=True, slots=True)
class Tokenizing:
    prompt: str | Chat
    adds_special_tokens: bool
    returns_strings: bool


def read_tokenize(given: dict[str, Any]) -> Tokenizing:
    given = {name: value for name, value in given.items() if value is not None}
    body, is_chat = _Tokenize.read(given), "messages" in given
    if is_chat == ("prompt" in given):
        raise RequestError("The request needs either prompt or messages.", "prompt")
    _refuse_others(given, {*_Tokenize.model_fields, *CHAT_FIELDS * is_chat})
    if body.prompt is not None:
        return Tokenizing(body.prompt, body.add_special_tokens is not False, body.return_token_strs)
    if body.add_special_tokens:
        raise RequestError("add_special_tokens is for a prompt; a chat template writes its own.", "add_special_tokens")
    return Tokenizing(read_chats([body.messages], given)[0], False, body.return_token_strs)


def read_detokenize(given: dict[str, Any]) -> tuple[int, ...]:
    _refuse_others(given, {*_Detokenize.model_fields})
    return _Detokenize.read(given).tokens


def _refuse_others(given: dict[str, Any], known: set[str]) -> None:
    for name in given.keys() - known:
        raise RequestError(f"Unsupported field {name:.80}.", name[:80])
