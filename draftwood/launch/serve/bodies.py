"""Reads and writes HTTP bodies so that none, however large, holds up the event loop.

A thread alone would not do, since Python's JSON codec keeps the interpreter's lock until it returns.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from draftwood.core.errors import RequestError
from draftwood.launch.protocol.anthropic import errors as anthropic
from draftwood.launch.protocol.json_objects import parse_object
from draftwood.launch.protocol.openai import errors as openai
from draftwood.launch.protocol.problems import Problem

MAX_BODY_BYTES = 32 << 20
MAX_BODY_VALUES = 1_200_000  # A context of 2**20 tokens, given as ids, fits.

_PIECE = 64 << 10
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


async def receive_body(scope: Scope, receive: Receive, send: Send) -> bytes | None:
    """`None` if the client has left, or has been answered that it is too large."""
    announced, parts, size = int(Headers(scope=scope).get("content-length", 0)), list[bytes](), 0
    message: Any = {"more_body": True}
    while max(announced, size) <= MAX_BODY_BYTES:
        if not message.get("more_body"):
            return b"".join(parts)
        if (message := await receive())["type"] != "http.request":
            return None
        parts.append(message.get("body", b""))
        size += len(parts[-1])
    parts.clear()
    problem = Problem(413, f"The request body is larger than the limit of {MAX_BODY_BYTES:,} bytes.")
    refusal = encode(error_for(scope, problem))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(refusal))]
    await send({"type": "http.response.start", "status": 413, "headers": headers})
    await send({"type": "http.response.body", "body": refusal, "more_body": True})
    while message.get("more_body"):  # Were the connection closed in mid-send, its client would miss the reply.
        message = await receive()
    await send({"type": "http.response.body", "body": b""})
    return None


def error_for(scope: Scope, problem: Problem) -> dict[str, Any]:
    """In the shape that its caller expects."""
    is_anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)
    return (anthropic if is_anthropic else openai).error_body(problem)


def read_json(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_BODY_VALUES and (count := count_values(body)) > MAX_BODY_VALUES:
        raise RequestError(
            f"The request body holds over {count - 1:,} JSON values, and the limit is {MAX_BODY_VALUES:,}."
        )
    try:
        return parse_object(body)
    except RequestError as error:
        raise RequestError(f"The request body {error}.") from None


def encode(value: Any) -> bytes:
    # A lone surrogate, which JSON can spell and UTF-8 cannot, goes back to its JSON escape.
    text = _ENCODER.encode(value)
    # Clients that split lines as Python does would cut an event at these.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace")


class Writer:
    """Of a response with the status 200. After each 64 KiB, the other requests have their turn."""

    def __init__(self, send: Send, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self._send, self._headers = send, list(headers)
        self._unsent, self._since_pause, self._has_begun = bytearray(), 0, False

    async def add(self, value: Any, before: bytes = b"", after: bytes = b"") -> None:
        self._unsent += before
        for piece in _pieces(value):
            self._unsent += piece
            self._since_pause += len(piece)
            if self._since_pause > _PIECE:
                self._since_pause = 0
                await self.flush()
                await asyncio.sleep(0)
        self._unsent += after

    async def flush(self, ending: bytes = b"", *, is_last: bool = False) -> None:
        body, self._unsent = bytes(self._unsent + ending), bytearray()
        if not self._has_begun:
            self._has_begun, length = True, [(b"content-length", b"%d" % len(body))] * is_last
            await self._send({"type": "http.response.start", "status": 200, "headers": self._headers + length})
        if body or is_last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


def _pieces(value: Any) -> Iterator[bytes]:
    """Its JSON, cut at the items of each iterator in it."""
    try:
        whole = encode(value)
    except TypeError:
        is_object = isinstance(value, dict)
        yield b"{" if is_object else b"["
        for index, item in enumerate(value):
            yield b"," * bool(index) + (encode(item) + b":" if is_object else b"")
            yield from _pieces(value[item] if is_object else item)
        whole = b"}" if is_object else b"]"
    yield whole


def count_values(body: bytes) -> int:
    """Each but the first follows a comma or an opening bracket outside a string."""
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    count, is_quoted = 1, np.False_
    for start in range(0, len(plain), 16 * _PIECE):
        codes = np.frombuffer(plain[start : start + 16 * _PIECE], np.uint8)
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ is_quoted
        count += int(np.count_nonzero(((codes == ord(",")) | (codes == ord("[")) | (codes == ord("{"))) & ~quoted))
        is_quoted = quoted[-1]
    return count
