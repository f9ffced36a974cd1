"""What every group of routes has of the engine."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp, Scope

from draftwood.cluster.head import Head
from draftwood.core.config import EngineConfig
from draftwood.core.errors import EngineError
from draftwood.core.requests import inputs
from draftwood.core.requests.outputs import Delta, Result
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.serve.bodies import read_json
from draftwood.launch.serve.observability.record import RequestRecord
from draftwood.launch.serve.observability.request_log import ResponseCounts
from draftwood.launch.serve.routes.response_store import Responses, ResponseStore

logger = logging.getLogger("draftwood")

_SMALL_BODY = 64 << 10

Handler = Callable[[Request], Awaitable[ASGIApp]]
Routes = list[tuple[str, list[str], Handler]]  # Each a path, its methods and its handler.


class _HasRequests(Protocol):
    def requests(self, tenant: str, /) -> list[inputs.Request]: ...


_Body = TypeVar("_Body")
_Call = TypeVar("_Call", bound=_HasRequests)


@dataclass(frozen=True)
class Replicas:
    """What a replica has of the others. The defaults are those of a server that is alone."""

    find_heads: Callable[[], Sequence[Head]] = tuple
    responses: Responses = field(default_factory=ResponseStore)
    tag: str = ""  # It begins this replica's response ids, which routes their conversations back here.
    note_prompt: Callable[[Scope], None] = lambda _: None


class Service:
    def __init__(self, dispatcher: Dispatcher, config: EngineConfig, replicas: Replicas) -> None:
        self.dispatcher, self.config, self.replicas = dispatcher, config, replicas
        self.model, self.counts = config.served_model_name or config.model, ResponseCounts(dispatcher.head)

    def run(self, origin: Request, requests: Sequence[inputs.Request]) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each request's first name is its response's id."""
        return self.dispatcher.arun(self._followed(origin, requests), closings=RequestRecord.of(origin.scope).closings)

    async def complete(self, origin: Request, requests: Sequence[inputs.Request]) -> list[Result]:
        closings = RequestRecord.of(origin.scope).closings
        return await self.dispatcher.acomplete(self._followed(origin, requests), closings=closings)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.dispatcher.head.call(method, *arguments))

    async def call_all(self, method: str, *arguments: Any, seconds: float | None = None) -> dict[str | None, Any]:
        """The answers by engine. Another replica's is left out if that is starting or ending, or takes longer."""
        own = self.dispatcher.head
        answers = {own.name: await self.call(method, *arguments)}
        for head in await asyncio.to_thread(self.replicas.find_heads):
            if head.name != own.name:
                try:
                    answer = asyncio.wrap_future(head.call(method, *arguments))
                    answers[head.name] = await asyncio.wait_for(answer, seconds)
                except EngineError:
                    pass
                except TimeoutError:
                    logger.warning(f"The replica {head.name} gave no {method} within {seconds:g} s, and is left out.")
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

    def _followed(self, origin: Request, requests: Sequence[inputs.Request]) -> list[inputs.Request]:
        record = RequestRecord.of(origin.scope)
        record.response_id = requests[0].names[0]
        self.replicas.note_prompt(origin.scope)
        return [replace(each, names=(*each.names, record.id)) for each in requests]
