"""Logs, counts and traces each HTTP request once it has ended."""

import asyncio
import contextlib
import json
import logging
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.cluster.head import Head
from draftwood.core.errors import EngineError
from draftwood.launch.serve.observability.record import CLIENT_LEFT, ID_HEADER, RequestRecord
from draftwood.launch.serve.observability.spans import Spans

logger = logging.getLogger("draftwood.requests")

_CLOSING_SECONDS = 30.0  # For the engine's account of a request that was aborted.
_COUNT_SECONDS = 1.0
_BARE = re.compile(r"[\w./:-]+", re.ASCII)


def log_request(method: str, route: str, status: int, facts: Mapping[str, Any]) -> None:
    """Probes and scrapes would drown the rest."""
    pairs = (f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}" for name, value in facts.items())
    level = logging.DEBUG if method != "POST" and status < 400 else logging.INFO
    logger.log(level, f"{method} {route} {status} {' '.join(pairs)}")


class ResponseCounts:
    """Passes them to the controller in batches, so that a flood of refusals does not become one of calls."""

    def __init__(self, head: Head) -> None:
        self._head, self._unsent = head, Counter[tuple[str, int]]()

    def add(self, route: str, status: int) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_later(_COUNT_SECONDS, self._send)
        self._unsent[route, status] += 1

    async def flush(self) -> None:
        if sent := self._send():
            await asyncio.wrap_future(sent)

    def _send(self) -> Any:
        counts, self._unsent = self._unsent, Counter()
        with contextlib.suppress(EngineError):
            return self._head.call("count_responses", counts) if counts else None


class RequestLog:
    """ASGI middleware. With `echoes_id`, it returns the request's id, as Serve's proxy does by itself."""

    def __init__(self, app: ASGIApp, counts: ResponseCounts, spans: Spans | None, echoes_id: bool) -> None:
        self._app, self._counts, self._spans, self._echoes_id = app, counts, spans, echoes_id
        self._writing: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record, status, began = RequestRecord.of(scope), 0, time.monotonic()

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._echoes_id:
                    MutableHeaders(scope=message)[ID_HEADER] = record.id
            elif status >= 400 or not message.get("more_body"):
                record.status = record.status or status
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:  # In a task of its own, since Serve cancels this one when the client leaves.
            route, status = getattr(scope.get("endpoint"), "route", "other"), record.status or CLIENT_LEFT
            self._counts.add(route, status)
            task = asyncio.create_task(self._write(scope, route, status, time.monotonic() - began))
            self._writing.add(task)
            task.add_done_callback(self._writing.discard)

    async def _write(self, scope: Scope, route: str, status: int, seconds: float) -> None:
        record = RequestRecord.of(scope)
        if waiting := [asyncio.wrap_future(closing) for closing in record.closings if not closing.done()]:
            await asyncio.wait(waiting, timeout=_CLOSING_SECONDS)
        counts, timings = record.usage()
        ids = {"id": record.id} | ({"response_id": record.response_id} if record.response_id else {})
        times = (timings.to_dict() if timings else {}) | {"total_ms": round(1000 * seconds, 1)}
        log_request(scope["method"], route, status, ids | counts | times)
        if self._spans and scope["method"] == "POST":
            self._spans.add(Headers(scope=scope), route, status, record, seconds)
