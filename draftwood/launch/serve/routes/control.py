"""The routes that act on the engines. A request reaches any one replica, which passes it on to all."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from draftwood.core.errors import ConfigError, RequestError, blaming
from draftwood.core.requests.validation import Model, Switch, Text
from draftwood.launch.api.client import speculation_changes
from draftwood.launch.api.prompts import build_requests
from draftwood.launch.serve.routes.service import Routes, Service
from draftwood.launch.serve.transport import json_response

_SWITCHES = ("enabled", "disable_batch_threshold", "fixed_budget")


class _Abort(Model):
    rid: Text | None = None
    abort_all: Switch = False


class _Swap(Model):
    draft_model_path: Text | None = None
    algorithm: Text | None = None


class ControlRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes: Routes = [
            ("/flush_cache", ["GET", "POST"], self._flush_cache),
            ("/speculation", ["POST"], self._speculation),
            ("/abort_request", ["POST"], self._abort),
            ("/health_generate", ["GET"], self._health_generate),
        ]

    async def health(self, _: Request) -> Response:
        await self._service.call("health")
        return json_response({"status": "ok"})

    async def _health_generate(self, request: Request) -> Response:
        await self._service.call("health")  # A request would wait for a restart.
        probe = build_requests([[0]], {"max_tokens": 1}, chat=False, stream=False, tenant=request.state.tenant)
        await self._service.dispatcher.acomplete(probe)
        return json_response({"status": "ok"})

    async def _flush_cache(self, _: Request) -> Response:
        return json_response({"flushed_pages": sum((await self._service.call_all("flush_cache")).values())})

    async def _speculation(self, request: Request) -> Response:
        changes, swap = await self._service.parse(request, lambda body: (_read_switches(body), _Swap.read(body)))
        if swap.draft_model_path is not None or swap.algorithm is not None:
            try:
                await self._service.call_all("swap_drafter", swap.draft_model_path, swap.algorithm or "auto", False)
            except ConfigError as error:
                raise RequestError(str(error), "draft_model_path" if swap.draft_model_path else "algorithm") from None
        await self._service.call_all("set_speculation", changes)
        return json_response(await self._service.call("stats"))

    async def _abort(self, request: Request) -> Response:
        body = await self._service.parse(request, _Abort.read)
        if not (body.rid or body.abort_all):
            raise RequestError("The request needs rid, or abort_all to be true.", "rid")
        counts = await self._service.call_all("abort_named", request.state.tenant, None if body.abort_all else body.rid)
        return json_response({"aborted": sum(counts.values())})


def _read_switches(body: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, value in body.items():
        if name in _Swap.model_fields:
            continue
        with blaming(name):
            if name not in _SWITCHES:
                known = ", ".join([*_SWITCHES, *_Swap.model_fields])
                raise RequestError(f"Unsupported field {name}; the fields are {known}.")
            try:
                changes |= speculation_changes(**{name: value})
            except ConfigError as error:
                raise RequestError(str(error)) from None
    return changes
