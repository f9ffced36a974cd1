"""What every route needs of HTTP: the key, bodies, errors, event streams, and noticing that a client has left."""

import asyncio
import contextlib
import hmac
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from draftwood.errors import EngineError, GenerationError, QueueFullError, RequestError
from draftwood.launch.json_lines import parse_object
from draftwood.launch.openai_format import error_body

logger = logging.getLogger("draftwood")

MAX_BODY_BYTES = 32 << 20

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # For nginx, which would hold the events back.
]


@dataclass(frozen=True, slots=True)
class EventStream:
    """Each list of events goes out in one write. The status waits for the first, so a refusal is still an error."""

    events: AsyncGenerator[list[Any], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[Any], ending: bytes = b"") -> None:
            if body := b"".join(b"data: %s\n\n" % _encode(event) for event in events) + ending:
                await send({"type": "http.response.body", "body": body, "more_body": not ending})

        async with contextlib.aclosing(self.events):
            first = await anext(self.events)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await write(first)
            last = []
            try:
                async for events in self.events:
                    await write(events)
            except Exception as error:
                last = [_explain(error)[1]]
            await write(last, b"data: [DONE]\n\n")


class Endpoint:
    """Runs a handler until it has answered or its client has left, which cancels it and so aborts its requests."""

    def __init__(self, handler: Callable[[Request], Awaitable[Response | EventStream]], key: str | None) -> None:
        self._handler, self._key = handler, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self._authorize(request)
            if (body := await _read_body(receive)) is None:
                return
        except HTTPException as error:
            await http_error(request, error)(scope, receive, send)
            return
        request.state.body = body
        answering = asyncio.create_task(self._answer(request, receive, send))
        leaving = asyncio.ensure_future(receive())  # All that can still come is the disconnect.
        try:
            ends: list[asyncio.Future[Any]] = [answering, leaving]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, request: Request, receive: Receive, send: Send) -> None:
        has_begun = False

        async def sending(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await (await self._handler(request))(request.scope, receive, sending)
        except Exception as error:
            if not has_begun:  # Otherwise the connection itself has failed.
                await http_error(request, error)(request.scope, receive, send)

    def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            problem = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})


async def read_json(request: Request) -> dict[str, Any]:
    body: bytes = request.state.body
    try:
        return parse_object(body.decode(json.detect_encoding(body)))
    except UnicodeError:
        raise RequestError("The request body is not valid UTF-8.") from None
    except RequestError as error:
        raise RequestError(f"The request body {error}.") from None


def json_response(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def http_error(_: Request, error: Exception) -> Response:
    status, body = _explain(error)
    headers = {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None)
    return json_response(body, status, headers)


def _explain(error: Exception) -> tuple[int, dict[str, Any]]:
    match error:
        case RequestError():
            return 400, error_body(str(error), error.field)
        case HTTPException(status_code=401):
            return 401, error_body(error.detail, code="invalid_api_key")
        case HTTPException():
            return error.status_code, error_body(error.detail)
        case QueueFullError():
            return 429, error_body(str(error), kind="rate_limit_error", code="queue_full")
        case GenerationError():
            return 500, error_body(str(error), kind="server_error")
        case EngineError():
            return 503, error_body(str(error), kind="server_error")
    logger.error("A request failed.", exc_info=error)
    return 500, error_body(f"The server failed with {type(error).__name__}; see its log.", kind="server_error")


async def _read_body(receive: Receive) -> bytes | None:
    """`None` if the client has left. One that is too large is read to its end, or its sender would miss the reply."""
    parts, size = [], 0
    while (message := await receive())["type"] == "http.request":
        size += len(part := message.get("body", b""))
        parts += [part] if size <= MAX_BODY_BYTES else []
        if not message.get("more_body"):
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, f"The request body has {size:,} bytes, and the limit is {MAX_BODY_BYTES:,}.")
            return b"".join(parts)
    return None


def _encode(value: Any) -> bytes:
    # A lone surrogate, which JSON can spell and UTF-8 cannot, goes back to its JSON escape.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    # Clients that split lines as Python does would cut an event at these.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace")
