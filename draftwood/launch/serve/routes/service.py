"""What every group of routes has of the engine."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp

from draftwood.cluster.head import Head
from draftwood.core.config import EngineConfig
from draftwood.core.errors import EngineError
from draftwood.core.requests import inputs
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.serve.bodies import read_json

_SMALL_BODY = 64 << 10

Handler = Callable[[Request], Awaitable[ASGIApp]]
Routes = list[tuple[str, list[str], Handler]]  # Each a path, its methods and its handler.


class _HasRequests(Protocol):
    def requests(self, tenant: str, /) -> list[inputs.Request]: ...


_Body = TypeVar("_Body")
_Call = TypeVar("_Call", bound=_HasRequests)


class Service:
    def __init__(
        self, dispatcher: Dispatcher, config: EngineConfig, find_replicas: Callable[[], Sequence[Head]]
    ) -> None:
        self.dispatcher, self.config, self._find_replicas = dispatcher, config, find_replicas
        self.model = config.served_model_name or config.model

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.dispatcher.head.call(method, *arguments))

    async def call_all(self, method: str, *arguments: Any) -> dict[str | None, Any]:
        """The answers by engine. Another replica's that is starting or ending is left out."""
        own = self.dispatcher.head
        answers = {own.name: await self.call(method, *arguments)}
        for head in await asyncio.to_thread(self._find_replicas):
            if head.name != own.name:
                with contextlib.suppress(EngineError):
                    answers[head.name] = await asyncio.wrap_future(head.call(method, *arguments))
        return answers

    async def parse(self, request: Request, reader: Callable[[dict[str, Any]], _Body]) -> _Body:
        """A large body is read on a thread."""
        if len(request.state.body) <= _SMALL_BODY:
            return reader(read_json(request.state.body))
        return await asyncio.to_thread(lambda: reader(read_json(request.state.body)))

    async def read(
        self, request: Request, reader: Callable[[dict[str, Any]], _Call]
    ) -> tuple[_Call, list[inputs.Request]]:
        """What the reader makes of the body, and that call's requests to the engine."""
        return await self.parse(request, lambda body: ((call := reader(body)), call.requests(request.state.tenant)))
