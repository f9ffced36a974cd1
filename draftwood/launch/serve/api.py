"""The routes, as an ASGI application."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from draftwood.cluster.head import Head
from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError, EngineError, RequestError, blaming
from draftwood.core.version import __version__
from draftwood.launch.api.client import speculation_changes
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.api.prometheus import expose
from draftwood.launch.protocol.openai.bodies import CHAT, COMPLETIONS, Call, read_body, response_body
from draftwood.launch.protocol.openai.stream import Chunks
from draftwood.launch.protocol.sglang import bodies as sglang
from draftwood.launch.serve.bodies import read_json
from draftwood.launch.serve.transport import Endpoint, EventStream, LongJson, http_error, json_response

_SMALL_BODY = 64 << 10
_QUEUED_PER_RUNNING = 8
_SWITCHES = ("enabled", "disable_batch_threshold", "fixed_budget")


def with_bounded_queue(config: EngineConfig) -> EngineConfig:
    queued = config.max_queued_requests or _QUEUED_PER_RUNNING * config.max_running_requests
    return replace(config, max_queued_requests=queued)


class Api:
    def __init__(
        self, dispatcher: Dispatcher, config: EngineConfig, find_replicas: Callable[[], Sequence[Head]] = tuple
    ) -> None:
        """A request reaches any one replica, so those that concern all go on to the engines of `find_replicas`."""
        self._dispatcher, self._config, self._find_replicas = dispatcher, config, find_replicas
        self._model, self._created = config.served_model_name or config.model, int(time.time())
        guarded = [
            (CHAT, ["POST"], lambda request: self._openai(CHAT, request)),
            (COMPLETIONS, ["POST"], lambda request: self._openai(COMPLETIONS, request)),
            ("/v1/models", ["GET"], self._models),
            ("/v1/models/{name:path}", ["GET"], self._models),
            ("/generate", ["POST", "PUT"], self._generate),
            ("/flush_cache", ["GET", "POST"], self._flush_cache),
            ("/get_server_info", ["GET"], self._server_info),
            ("/metrics", ["GET"], self._metrics),
            ("/stats", ["GET"], self._stats),
            ("/speculation", ["POST"], self._speculation),
        ]
        routes = [
            Route(path, Endpoint(handler, config.api_keys), methods=methods) for path, methods, handler in guarded
        ]
        routes.append(Route("/health", Endpoint(self._health, ()), methods=["GET"]))
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: http_error})

    async def _openai(self, url: str, request: Request) -> LongJson | EventStream:
        call, requests = await _read(request, lambda body: read_body(url, body, {}))
        identifier = call.identifier(uuid.uuid4().hex)
        if not call.stream:
            return LongJson(response_body(identifier, self._model, call, await self._dispatcher.acomplete(requests)))
        return EventStream(self._events(requests, Chunks(identifier, self._model, call, requests[0].params.n)))

    async def _generate(self, request: Request) -> LongJson | EventStream:
        with sglang.in_its_words():
            call, requests = await _read(request, sglang.read_body)
            if not call.stream:
                return LongJson(sglang.response_body(call, await self._dispatcher.acomplete(requests)))
        return EventStream(self._events(requests, sglang.Chunks(requests[0].params.n)))

    async def _events(self, requests: Any, chunks: Chunks | sglang.Chunks) -> AsyncGenerator[Iterable[Any], None]:
        async with contextlib.aclosing(self._dispatcher.arun(requests)) as deltas:
            async for prompt, delta in deltas:
                yield chunks.of(prompt, delta)
            yield chunks.last()

    async def _models(self, request: Request) -> Response:
        card = {"id": self._model, "object": "model", "created": self._created, "owned_by": "draftwood"}
        card["max_model_len"] = (await self._call("stats"))["context_length"]
        if request.path_params.get("name", self._model) != self._model:
            raise HTTPException(404, f"This server's one model is {self._model}.")
        return json_response(card if request.path_params else {"object": "list", "data": [card]})

    async def _health(self, _: Request) -> Response:
        await self._call("health")
        return json_response({"status": "ok"})

    async def _stats(self, _: Request) -> Response:
        return json_response(await self._call("stats"))

    async def _server_info(self, _: Request) -> Response:
        stats = await self._call("stats")
        names = {"model_path": self._config.model, "served_model_name": self._model, "version": __version__}
        return json_response(
            asdict(self._config.without_secrets()) | names | {"context_length": stats["context_length"], "stats": stats}
        )

    async def _metrics(self, _: Request) -> Response:
        return Response(expose(await self._call_all("metrics")), media_type=CONTENT_TYPE_LATEST)

    async def _flush_cache(self, _: Request) -> Response:
        return json_response({"flushed_pages": sum((await self._call_all("flush_cache")).values())})

    async def _speculation(self, request: Request) -> Response:
        changes: dict[str, Any] = {}
        for name, value in (await asyncio.to_thread(read_json, request.state.body)).items():
            with blaming(name):
                if name not in _SWITCHES:
                    raise RequestError(f"Unsupported field {name}; the fields are {', '.join(_SWITCHES)}.")
                try:
                    changes |= speculation_changes(**{name: value})
                except ConfigError as error:
                    raise RequestError(str(error)) from None
        await self._call_all("set_speculation", changes)
        return await self._stats(request)

    async def _call(self, method: str) -> Any:
        return await asyncio.wrap_future(self._dispatcher.head.call(method))

    async def _call_all(self, method: str, *arguments: Any) -> dict[str | None, Any]:
        """The answers by engine. Another replica's that is starting or ending is left out."""
        own = self._dispatcher.head
        answers = {own.name: await asyncio.wrap_future(own.call(method, *arguments))}
        for head in await asyncio.to_thread(self._find_replicas):
            if head.name != own.name:
                with contextlib.suppress(EngineError):
                    answers[head.name] = await asyncio.wrap_future(head.call(method, *arguments))
        return answers


async def _read(request: Request, read: Callable[[dict[str, Any]], Call]) -> tuple[Call, list[Any]]:
    def work() -> tuple[Call, list[Any]]:
        call = read(read_json(request.state.body))
        return call, call.requests(request.state.tenant)

    return work() if len(request.state.body) <= _SMALL_BODY else await asyncio.to_thread(work)
