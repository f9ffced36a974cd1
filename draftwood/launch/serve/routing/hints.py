"""What the router needs of an HTTP body. It is read as raw JSON, which takes no tokenizer and builds few objects."""

import re

import msgspec
from starlette.datastructures import Headers

from draftwood.launch.protocol.responses.response import ID_PREFIX
from draftwood.launch.serve.routing.router import Hint, digests_of, tag_of

_MOST_BYTES, _MOST_COMMAS = 8 << 20, 200_000  # The proxy has other streams to pass on.
_ATTRIBUTION = re.compile(rb'x-anthropic-billing-header:[^"\\]*')  # Claude Code's differs in each request.
_NOTHING = msgspec.Raw()


class _Body(msgspec.Struct):
    """The fields of every protocol that make up a prompt."""

    cache_salt: msgspec.Raw = _NOTHING
    previous_response_id: str | None = None
    tools: msgspec.Raw = _NOTHING
    system: msgspec.Raw = _NOTHING
    instructions: msgspec.Raw = _NOTHING
    messages: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    prompt: msgspec.Raw = _NOTHING
    text: msgspec.Raw = _NOTHING
    input_ids: msgspec.Raw = _NOTHING


def read_hint(headers: Headers, body: bytes) -> Hint:
    if len(body) > _MOST_BYTES:
        return Hint()
    try:
        given = msgspec.json.decode(body, type=_Body)
    except (msgspec.DecodeError, ValueError, RecursionError):  # The replica will say what is wrong with it.
        return Hint()
    if given.previous_response_id:
        return Hint(tag=given.previous_response_id.removeprefix(ID_PREFIX)[: len(tag_of(""))])
    scope = ascii([headers.get("authorization"), headers.get("x-api-key"), bytes(given.cache_salt)]).encode()
    if not (turns := _first(given.messages, given.input)):
        # A raw prompt's last block will not be the same once it has grown.
        return Hint(digests_of(scope, [_first(given.prompt, given.text, given.input_ids)])[:-1])
    is_list = turns.startswith(b"[") and turns.count(b",") <= _MOST_COMMAS
    messages = map(bytes, msgspec.json.decode(turns, type=list[msgspec.Raw])) if is_list else [turns]
    system = _ATTRIBUTION.sub(b"", _first(given.system, given.instructions))
    return Hint(digests_of(scope, [bytes(given.tools), system, *messages]))


def _first(*fields: msgspec.Raw) -> bytes:
    return next((value for value in map(bytes, fields) if value not in (b"", b"null")), b"")
