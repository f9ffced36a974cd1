"""What runs in Serve's proxy, in front of the replicas.

Serve alone would pass a body of any size on to a replica, and show none to the router. It would list its applications
to anyone, hold `/health` while no replica runs, answer 404 while it drains, and cut off the streams of a lost replica.
"""

import asyncio
import contextlib
import os

from ray.exceptions import RayError
from ray.util.metrics import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwood.core.errors import EngineError
from draftwood.core.interpreter import exit_on_sigterm
from draftwood.launch.api.logs import log_to_stderr
from draftwood.launch.serve import autoscaling
from draftwood.launch.serve.bodies import receive_body
from draftwood.launch.serve.observability.record import ID_HEADER, request_id
from draftwood.launch.serve.observability.request_log import log_request
from draftwood.launch.serve.readiness import Readiness, readiness
from draftwood.launch.serve.relay import Relay
from draftwood.launch.serve.routing.hints import read_hint
from draftwood.launch.serve.routing.router import HINT
from draftwood.launch.serve.transport import http_error, json_response

_ROUTES = (
    "generate", "health", "stats", "metrics", "speculation", "flush_cache", "abort_request", "tokenize", "detokenize",
    "server_info", "get_server_info", "model_info", "get_model_info", "version", "openapi.json",
)  # fmt: skip
_PREFIX, _SHOWS_ROUTES = "DRAFTWOOD_ROUTE_PREFIX", "DRAFTWOOD_SHOW_ROUTES"
_READINESS_SECONDS, _PARTING_SECONDS = 3.0, 5.0


def variables(prefix: str, *, hides_routes: bool) -> dict[str, str]:
    """For the environment of Serve's controller, which its proxies inherit."""
    return {
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware",
        "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": f"{autoscaling.__name__}.install",
        _PREFIX: prefix,
        _SHOWS_ROUTES: str(int(not hides_routes)),
    }


def middleware() -> list[Middleware]:
    log_to_stderr(is_stamped=True, is_alone=True)
    return [Middleware(Gate, os.environ.get(_PREFIX, "/"), os.environ.get(_SHOWS_ROUTES) == "1")]


class Gate:
    def __init__(self, app: ASGIApp, prefix: str, shows_routes: bool) -> None:
        self._app, self._prefix, self._shows_routes = app, prefix.rstrip("/"), shows_routes
        self._paths = tuple(f"{self._prefix}/{name}" for name in ("v1/", *_ROUTES))
        self._asking: asyncio.Future[Readiness] | None = None  # Probes that come together share an answer.
        self._known: Readiness | None = None  # The last answer, if it was ready or asleep.
        self._relays: set[Relay] = set()
        self._failures = Counter("draftwood_http_responses", "Answers to HTTP requests.", ("engine", "route", "status"))
        loop = asyncio.get_running_loop()
        exit_on_sigterm(lambda: asyncio.run_coroutine_threadsafe(self._fail_all(), loop).result(_PARTING_SECONDS))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        path = scope.get("path", "").removeprefix(root)
        if path == "/-/routes" and not self._shows_routes:  # Load balancers probe it, so it keeps its status.
            scope = {**scope, "path": f"{root}/-/healthz"}
        if scope["type"] != "http" or not path.startswith(self._paths):  # Other applications share the proxy.
            await self._app(scope, receive, send)
        elif path == f"{self._prefix}/health" and (answer := await self._health_without_replicas(scope)):
            await answer(scope, receive, send)
        else:
            await self._pass_on(scope, receive, send)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def refusing(message: Message) -> None:
            if status := message.get("status"):
                self._note_failure(scope, status, 0.0)
            await send(message)

        MutableHeaders(scope=scope)[ID_HEADER] = request_id(scope)
        if (body := await receive_body(scope, receive, refusing)) is not None:
            scope[HINT] = tuple(read_hint(Headers(scope=scope), body))
            self._relays.add(relay := Relay(scope, body, receive, send, self._note_failure))
            try:
                await relay.run(self._app)
            finally:
                self._relays.discard(relay)

    def _note_failure(self, scope: Scope, status: int, seconds: float) -> None:
        """Of a request that no replica will account for."""
        facts = {"id": Headers(scope=scope)[ID_HEADER], "total_ms": round(1000 * seconds, 1)}
        log_request(scope["method"], "proxy", status, facts)
        self._failures.inc(tags={"engine": "proxy", "route": "proxy", "status": str(status)})

    async def _fail_all(self) -> None:
        await asyncio.gather(*(relay.give_up() for relay in self._relays))
        await asyncio.sleep(0.05)  # For the transports to write.

    async def _health_without_replicas(self, scope: Scope) -> Response | None:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.ensure_future(self._ask())
        # Replicas go on serving without Serve's controller, but to pass a probe on unasked might wake one.
        found, seconds = self._known or Readiness(), _READINESS_SECONDS if self._known else None
        with contextlib.suppress(RayError, TimeoutError):
            found = await asyncio.wait_for(asyncio.shield(self._asking), seconds)
        if found.waits_for:
            return http_error(scope, EngineError(f"The server is not ready. {found.waits_for}"))
        return json_response({"status": "ok", "replicas": 0}) if found.is_asleep else None

    async def _ask(self) -> Readiness:
        """An answer that comes too late for its probe still counts for the next."""
        found = await asyncio.to_thread(readiness)
        self._known = None if found.waits_for else found
        return found
