"""Passes one request through Serve's proxy. Where that fails, the caller gets a 503 in its API's shape."""

import time
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.core.errors import EngineError
from draftwood.launch.protocol.problems import Problem
from draftwood.launch.protocol.responses.request import RESPONSES
from draftwood.launch.protocol.responses.response import error_event
from draftwood.launch.serve.bodies import encode, error_for
from draftwood.launch.serve.observability.record import ID_HEADER
from draftwood.launch.serve.transport import http_error

_UNAVAILABLE = "The server is starting or shutting down; try again."
_LOST = "The replica that had this request was stopped or lost; try again."


class Relay:
    def __init__(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, note: Callable[[Scope, int, float], None]
    ) -> None:
        """`note` is told of a failure, with its status and its seconds."""
        self._scope, self._receive, self._send, self._note = scope, receive, send, note
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._kind: str | None = None  # The content type, once the answer has begun.
        self._is_refused = self._is_over = False
        self._events, self._is_between_events, self._began = 0, True, time.monotonic()

    async def run(self, proxy: ASGIApp) -> None:
        await proxy(self._scope, self._receiving, self._sending)
        await self.give_up()

    async def give_up(self) -> None:
        """Unless it has been answered, or its caller has left."""
        if self._is_over:
            return
        self._is_over = True
        self._note(self._scope, 503, time.monotonic() - self._began)
        if self._kind is None:
            answer = http_error(self._scope, EngineError(_UNAVAILABLE if self._is_refused else _LOST))
            answer.headers[ID_HEADER] = Headers(scope=self._scope)[ID_HEADER]
            await answer(self._scope, self._receive, self._send)
        elif self._kind.startswith("text/event-stream") and self._is_between_events:
            await self._send({"type": "http.response.body", "body": self._last_events()})
        # Half an object cannot be mended. The connection is cut, which clients retry too.

    async def _receiving(self) -> Message:
        message = self._unread.pop() if self._unread else await self._receive()
        self._is_over |= message["type"] == "http.disconnect"
        return message

    async def _sending(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=[*map(tuple, message["headers"])]).get("content-type", "")
            self._is_refused = message["status"] in (404, 503) and kind != "application/json"  # A replica's are JSON.
            self._kind = None if self._is_refused else kind
        elif body := message.get("body"):
            self._events, self._is_between_events = self._events + body.count(b"\n\n"), body.endswith(b"\n\n")
        if not (self._is_refused or self._is_over):
            self._is_over = message["type"] == "http.response.body" and not message.get("more_body")
            await self._send(message)

    def _last_events(self) -> bytes:
        problem = Problem(503, _LOST)
        event: dict[str, Any] = error_for(self._scope, problem)
        if self._scope["path"].endswith(RESPONSES):
            event |= error_event(problem) | {"sequence_number": self._events}
        if event.get("type") == "error":
            return b"event: error\ndata: %s\n\n" % encode(event)
        return b"data: %s\n\ndata: [DONE]\n\n" % encode(event)
