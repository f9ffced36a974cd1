"""All routes, as an ASGI application."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from draftwood.core.config import EngineConfig
from draftwood.core.version import __version__
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.serve.observability.request_log import RequestLog
from draftwood.launch.serve.observability.spans import Spans
from draftwood.launch.serve.routes.completions import CompletionRoutes
from draftwood.launch.serve.routes.control import ControlRoutes
from draftwood.launch.serve.routes.information import InformationRoutes
from draftwood.launch.serve.routes.messages import MessageRoutes
from draftwood.launch.serve.routes.responses import ResponseRoutes
from draftwood.launch.serve.routes.service import Replicas, Routes, Service
from draftwood.launch.serve.transport import Endpoint, http_error, json_response

_QUEUED_PER_RUNNING = 8


def with_bounded_queue(config: EngineConfig) -> EngineConfig:
    queued = config.max_queued_requests or _QUEUED_PER_RUNNING * config.max_running_requests
    return replace(config, max_queued_requests=queued)


class Api:
    def __init__(self, dispatcher: Dispatcher, config: EngineConfig, replicas: Replicas | None = None) -> None:
        """There are `replicas` behind Serve's proxy."""
        service = Service(dispatcher, config, replicas or Replicas())
        self._spans = Spans(config.otlp_traces_endpoint, service.model) if config.otlp_traces_endpoint else None
        control = ControlRoutes(service)
        guarded: Routes = [
            *CompletionRoutes(service).routes,
            *MessageRoutes(service).routes,
            *ResponseRoutes(service).routes,
            *InformationRoutes(service).routes,
            *control.routes,
            ("/openapi.json", ["GET"], self._openapi),
        ]
        self._routes = [
            *(
                Route(path, Endpoint(path, handler, config.api_keys), methods=methods)
                for path, methods, handler in guarded
            ),
            Route("/health", Endpoint("/health", control.health, ()), methods=["GET"]),
        ]
        handlers: dict[Any, Any] = {404: _no_such_route, HTTPException: _refuse}
        middleware = [Middleware(RequestLog, service.counts, self._spans, replicas is None), *_cors(config.origins)]
        self.app = Starlette(routes=self._routes, exception_handlers=handlers, middleware=middleware)

    def close(self) -> None:
        """Sends the last spans, for a process that will not exit in good order."""
        if self._spans:
            self._spans.close()

    async def _openapi(self, _: Request) -> Response:
        """Clients read it to find out which routes there are. The bodies are those of each route's origin."""
        paths: dict[str, dict[str, Any]] = {}
        for route in self._routes:
            names = re.findall(r"{(\w+)}", route.path_format)
            parameters = [{"name": n, "in": "path", "required": True, "schema": {"type": "string"}} for n in names]
            operation = {"parameters": parameters, "responses": {"200": {"description": "Success"}}}
            methods = sorted({*(route.methods or ())} - {"HEAD"})
            paths.setdefault(route.path_format, {}).update({method.lower(): operation for method in methods})
        return json_response(
            {"openapi": "3.1.0", "info": {"title": "Draftwood", "version": __version__}, "paths": paths}
        )


def _cors(origins: Sequence[str]) -> list[Middleware]:
    settings: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"]}
    settings["expose_headers"] = ["Retry-After", "X-Request-Id"]
    return [Middleware(CORSMiddleware, allow_origins=origins, **settings)] if origins else []


def _refuse(request: Request, error: Exception) -> Response:
    return http_error(request.scope, error)


def _no_such_route(request: Request, _: Exception) -> Response:
    problem = f"There is no route {request.scope['path']:.200}; /openapi.json lists them."
    return http_error(request.scope, HTTPException(404, problem))
