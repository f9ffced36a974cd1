"""The routes of OpenAI's completions and chat completions, and SGLang's `/generate`."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace
from typing import Any

from starlette.requests import Request

from draftwood.core.requests import inputs
from draftwood.launch.protocol.openai.bodies import CHAT, COMPLETIONS, read_body, response_body
from draftwood.launch.protocol.openai.stream import Chunks
from draftwood.launch.protocol.sglang import bodies as sglang
from draftwood.launch.serve.routes.service import Routes, Service
from draftwood.launch.serve.transport import EventStream, LongJson


class CompletionRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes: Routes = [
            (CHAT, ["POST"], lambda request: self._openai(CHAT, request)),
            (COMPLETIONS, ["POST"], lambda request: self._openai(COMPLETIONS, request)),
            ("/generate", ["POST", "PUT"], self._generate),
        ]

    async def _openai(self, url: str, request: Request) -> LongJson | EventStream:
        call, requests = await self._service.read(request, lambda body: read_body(url, body, {}))
        identifier, model = call.identifier(uuid.uuid4().hex), self._service.model
        requests = [replace(each, names=(identifier, *call.names)) for each in requests]
        if not call.stream:
            return LongJson(response_body(identifier, model, call, await self._service.complete(request, requests)))
        return EventStream(self._events(request, requests, Chunks(identifier, model, call, requests[0].params.n)))

    async def _generate(self, request: Request) -> LongJson | EventStream:
        with sglang.in_its_words():
            call, requests = await self._service.read(request, sglang.read_body)
            ids, requests = sglang.name_answers(call, requests)
            if not call.stream:
                return LongJson(sglang.response_body(call, ids, await self._service.complete(request, requests)))
        return EventStream(self._events(request, requests, sglang.Chunks(ids, requests[0].params.n)))

    async def _events(
        self, origin: Request, requests: Sequence[inputs.Request], chunks: Chunks | sglang.Chunks
    ) -> AsyncGenerator[Iterable[Any], None]:
        async with contextlib.aclosing(self._service.run(origin, requests)) as deltas:
            async for prompt, delta in deltas:
                yield chunks.of(prompt, delta)
            yield chunks.last()
