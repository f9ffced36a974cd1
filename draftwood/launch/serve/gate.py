"""What runs in Serve's proxy, in front of the replicas.

Serve alone would pass a body of any size on to a replica, list its applications to anyone, and answer 404 while it
drains, which no client retries.
"""

import os

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.core.errors import EngineError
from draftwood.launch.serve.bodies import receive_body
from draftwood.launch.serve.transport import http_error

_ROUTES = (
    "generate", "health", "stats", "metrics", "speculation", "flush_cache", "abort_request", "tokenize", "detokenize",
    "server_info", "get_server_info", "model_info", "get_model_info", "version", "openapi.json",
)  # fmt: skip
_PREFIX, _SHOWS_ROUTES = "DRAFTWOOD_ROUTE_PREFIX", "DRAFTWOOD_SHOW_ROUTES"


def variables(prefix: str, *, hides_routes: bool) -> dict[str, str]:
    """For the environment of Serve's controller, which its proxies inherit."""
    callback = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware"}
    return callback | {_PREFIX: prefix, _SHOWS_ROUTES: str(int(not hides_routes))}


def middleware() -> list[Middleware]:
    return [Middleware(Gate, os.environ.get(_PREFIX, "/"), os.environ.get(_SHOWS_ROUTES) == "1")]


class Gate:
    def __init__(self, app: ASGIApp, prefix: str, shows_routes: bool) -> None:
        self._app, self._shows_routes = app, shows_routes
        self._paths = tuple(f"{prefix.rstrip('/')}/{name}" for name in ("v1/", *_ROUTES))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        path = scope.get("path", "").removeprefix(root)
        if path == "/-/routes" and not self._shows_routes:  # Load balancers probe it, so it keeps its status.
            scope = {**scope, "path": f"{root}/-/healthz"}
        if scope["type"] != "http" or not path.startswith(self._paths):  # Other applications share the proxy.
            await self._app(scope, receive, send)
        elif (body := await receive_body(scope, receive, send)) is not None:
            await self._pass_on(scope, [{"type": "http.request", "body": body}], receive, send)

    async def _pass_on(self, scope: Scope, unread: list[Message], receive: Receive, send: Send) -> None:
        is_gone = False

        async def receiving() -> Message:
            return unread.pop() if unread else await receive()

        async def sending(message: Message) -> None:
            nonlocal is_gone
            if message.get("status") in (404, 503):  # A replica's own errors are JSON.
                is_gone = (b"content-type", b"application/json") not in map(tuple, message["headers"])
            if not is_gone:
                await send(message)

        await self._app(scope, receiving, sending)
        if is_gone:
            await http_error(scope, EngineError("The server is starting or shutting down; try again."))(
                scope, receive, send
            )
