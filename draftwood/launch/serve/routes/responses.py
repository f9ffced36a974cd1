"""The routes of OpenAI's Responses API."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace

from starlette import responses as http
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp

from draftwood.core.errors import RequestError
from draftwood.core.requests import inputs
from draftwood.launch.protocol.openai.errors import error_body
from draftwood.launch.protocol.problems import problem_of
from draftwood.launch.protocol.responses.output_items import Event
from draftwood.launch.protocol.responses.request import (
    LOGPROBS,
    RESPONSES,
    ResponseRequest,
    in_its_words,
    read_request,
)
from draftwood.launch.protocol.responses.response import ID_PREFIX, Response
from draftwood.launch.serve.bodies import read_json
from draftwood.launch.serve.routes.response_store import GoneError, Recall, not_found
from draftwood.launch.serve.routes.service import Routes, Service
from draftwood.launch.serve.transport import EventStream, LongJson, json_response

_ID_DIGITS = 32


class ResponseRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._store = service, service.replicas.responses
        self.routes: Routes = [
            (RESPONSES, ["POST"], self._create),
            (RESPONSES + "/{id}", ["GET"], self._retrieve),
            (RESPONSES + "/{id}", ["DELETE"], self._delete),
        ]

    async def _create(self, request: Request) -> ASGIApp:
        tenant = request.state.tenant
        try:  # On a thread whatever its size, since a short body can name a long conversation.
            asked, requests = await asyncio.to_thread(self._read, request.state.body, tenant)
        except GoneError as error:
            code = "previous_response_not_found" if error.field == "previous_response_id" else None
            return json_response(error_body(replace(problem_of(error), code=code)), 400)
        digits = (self._service.replicas.tag + secrets.token_hex(_ID_DIGITS))[:_ID_DIGITS]
        response = Response(ID_PREFIX + digits, self._service.model, asked)
        requests = [replace(each, names=(response.id, *asked.call.names)) for each in requests]
        if asked.call.stream:
            events = self._events(request, asked, requests, response)
            return EventStream(events, named=True, on_failure=response.failure_events)
        with in_its_words():
            (result,) = await self._service.complete(request, requests)
        response.complete(result)
        await self._keep(tenant, asked, response)
        return LongJson(response.body())

    def _read(self, body: bytes, tenant: str) -> tuple[ResponseRequest, list[inputs.Request]]:
        with in_its_words():
            asked = read_request(read_json(body), Recall(self._store, tenant), {})
            return asked, asked.call.requests(tenant)

    async def _events(
        self, origin: Request, asked: ResponseRequest, requests: Sequence[inputs.Request], response: Response
    ) -> AsyncGenerator[Iterable[Event], None]:
        with in_its_words():
            async with contextlib.aclosing(self._service.run(origin, requests)) as deltas:
                async for _, delta in deltas:
                    yield response.events_of(delta)
        await self._keep(origin.state.tenant, asked, response)  # First, since a client may name it once it has ended.
        yield response.last_events()

    async def _keep(self, tenant: str, asked: ResponseRequest, response: Response) -> None:
        if asked.settings["store"]:
            await asyncio.to_thread(self._store.put, tenant, asked.items, response.body())

    async def _retrieve(self, request: Request) -> ASGIApp:
        query = request.query_params
        if query.get("stream", "false") != "false":
            raise RequestError("A stored response cannot be streamed again; ask without stream.", "stream")
        if LOGPROBS in (*query.getlist("include"), *query.getlist("include[]")):
            raise RequestError("Logprobs are not stored; take them from the response when it is made.", "include")
        if (body := await asyncio.to_thread(self._store.body, request.state.tenant, request.path_params["id"])) is None:
            raise _not_found(request)
        return http.Response(body, media_type="application/json")

    async def _delete(self, request: Request) -> ASGIApp:
        if not await asyncio.to_thread(
            self._store.delete, request.state.tenant, response_id := request.path_params["id"]
        ):
            raise _not_found(request)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _not_found(request: Request) -> HTTPException:
    return HTTPException(404, not_found("Response", request.path_params["id"]))
