"""What every route needs of HTTP: the key, errors, event streams, and noticing that a client has left."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.launch.protocol.openai.errors import error_body
from draftwood.launch.protocol.problems import Problem, problem_of
from draftwood.launch.serve.bodies import Writer, encode, error_for, receive_body
from draftwood.launch.serve.keys import tenant_of
from draftwood.launch.serve.observability.record import RequestRecord

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # For nginx, which would hold the events back.
]


@dataclass(frozen=True, slots=True)
class EventStream:
    """The events of one step go out in one write. The status waits for the first, so a refusal is still an error."""

    events: AsyncGenerator[Iterable[Any], None]
    named: bool = False  # Each event is named by its `type`, and no [DONE] follows the last.
    on_failure: Callable[[Problem], Iterable[Any]] = lambda problem: [error_body(problem)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send, _STREAM_HEADERS)

        async def write(events: Iterable[Any]) -> None:
            for event in events:
                name = b"event: %s\n" % event["type"].encode() if self.named else b""
                await writer.add(event, name + b"data: ", b"\n\n")
            await writer.flush()

        async with contextlib.aclosing(self.events):
            await write(await anext(self.events))
            try:
                async for events in self.events:
                    await write(events)
            except Exception as error:
                RequestRecord.of(scope).status = (problem := problem_of(error)).status
                await write(self.on_failure(problem))
            await writer.flush(b"" if self.named else b"data: [DONE]\n\n", is_last=True)


@dataclass(frozen=True, slots=True)
class LongJson:
    value: Any

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send, [(b"content-type", b"application/json")])
        await writer.add(self.value)
        await writer.flush(is_last=True)


class Endpoint:
    """Runs a handler until it has answered or its client has left, which cancels it and so aborts its requests."""

    def __init__(self, route: str, handler: Callable[[Request], Awaitable[ASGIApp]], keys: Sequence[str]) -> None:
        self.route, self._handler, self._keys = route, handler, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if (tenant := tenant_of(request.headers, self._keys)) is None:
            problem = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`, or as `x-api-key`."
            await http_error(scope, HTTPException(401, problem, {"WWW-Authenticate": "Bearer"}))(scope, receive, send)
            return
        if (body := await receive_body(scope, receive, send)) is None:
            return
        request.state.body, request.state.tenant = body, tenant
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
                await http_error(request.scope, error)(request.scope, receive, send)


def json_response(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def http_error(scope: Scope, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        problem = Problem(error.status_code, error.detail, code="invalid_api_key" if error.status_code == 401 else None)
    else:
        problem = problem_of(error)
    headers = {"Retry-After": "1"} if problem.status == 429 else getattr(error, "headers", None)
    return json_response(error_for(scope, problem), problem.status, headers)
