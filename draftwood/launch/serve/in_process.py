"""`draftwood serve --executor local`: the same routes in one process, without Ray."""

import contextlib
import logging
import signal
import socket
from dataclasses import asdict
from typing import Any

import uvicorn

import draftwood
from draftwood.core.config import EngineConfig
from draftwood.core.interpreter import freeze_gc, shorten_gil_turns
from draftwood.launch.serve.address import announcement
from draftwood.launch.serve.api import Api, with_bounded_queue

logger = logging.getLogger("draftwood")

# As in Ray Serve. With uvicorn's 5, it closes connections just as httpx, which keeps them for 5 too, reuses them.
_KEEP_ALIVE_SECONDS = 90


def serve_in_process(config: EngineConfig, listener: socket.socket, tls: dict[str, Any]) -> int:
    with listener, draftwood.Engine(**asdict(with_bounded_queue(config))) as engine:
        freeze_gc()
        shorten_gil_turns()
        logger.info(announcement(config, *listener.getsockname()[:2], has_tls=bool(tls)))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):  # Uvicorn raises the signal again once it has drained.
            server_for(engine, **tls).run([listener])
    return 0


def server_for(engine: "draftwood.Engine", **tls: Any) -> uvicorn.Server:
    app, seconds = Api(engine._dispatcher, engine.config).app, round(engine.config.watchdog_timeout)
    timeouts: dict[str, Any] = {"timeout_graceful_shutdown": seconds, "timeout_keep_alive": _KEEP_ALIVE_SECONDS}
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", **timeouts, **tls))
