"""The routes of Anthropic's Messages API."""

import contextlib
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from draftwood.core.requests import inputs
from draftwood.launch.protocol.anthropic.answer import Answer
from draftwood.launch.protocol.anthropic.bodies import read_body, read_prompt
from draftwood.launch.protocol.anthropic.errors import error_body
from draftwood.launch.serve.routes.service import Routes, Service
from draftwood.launch.serve.transport import EventStream, LongJson, json_response


class MessageRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes: Routes = [
            ("/v1/messages", ["POST"], self._create),
            ("/v1/messages/count_tokens", ["POST"], self._count_tokens),
        ]

    async def _create(self, request: Request) -> LongJson | EventStream:
        call, requests = await self._service.read(request, read_body)
        answer = Answer(self._service.model, requests[0].params.max_tokens)
        requests = [replace(each, names=(answer.id,)) for each in requests]
        if call.stream:
            events = self._events(request, requests, answer)
            return EventStream(events, named=True, on_failure=lambda problem: [error_body(problem)])
        (result,) = await self._service.complete(request, requests)
        return LongJson(answer.whole(result))

    async def _events(
        self, origin: Request, requests: list[inputs.Request], answer: Answer
    ) -> AsyncGenerator[Iterable[Any], None]:
        async with contextlib.aclosing(self._service.run(origin, requests)) as deltas:
            async for _, delta in deltas:
                yield answer.events(delta)

    async def _count_tokens(self, request: Request) -> Response:
        _, (counted,) = await self._service.read(request, read_prompt)
        return json_response({"input_tokens": len(await self._service.call("tokenize", counted.prompt))})
