"""An engine that this process starts and owns."""

import atexit
import contextlib
import logging
from concurrent.futures import wait
from typing import Any, Self

from draftwood.cluster.startup import open_head
from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError, EngineError
from draftwood.drafters.base import DrafterSpec
from draftwood.launch.api.client import Client
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.api.handle import Handle

logger = logging.getLogger("draftwood")

_PROGRESS_SECONDS = 10.0


class Engine(Client):
    """A running model. The keywords are the fields of `EngineConfig`. Pickling it gives a handle."""

    _drafter: DrafterSpec | None = None  # For our own tools.
    _group: Any = None  # The placement group that Serve gave a replica.

    def __init__(self, model: Any = None, **settings: Any) -> None:
        self.config = EngineConfig.from_keywords(settings if model is None else {"model": model, **settings})
        logger.setLevel(self.config.log_level.upper())
        with contextlib.ExitStack() as resources:
            self._head, resolved = resources.enter_context(open_head(self.config, self._drafter, self._group))
            where = f"at TP={self.config.tp_size} on {resolved.device}"
            drafts = (
                f"with {resolved.drafter.name} drafts" if resolved.drafter and not self._drafter else "without drafts"
            )
            logger.info(f"Loading {self.config.model} {where}, {drafts}.")
            started = self._head.call("start")
            while wait([started], _PROGRESS_SECONDS).not_done:
                if progress := self._head.call("waiting_for").result():
                    logger.info(progress)
            for warning in started.result():
                logger.warning(warning)
            if note := self._head.call("cache_note").result():
                logger.info(note)
            self._own_dispatcher = Dispatcher(self._head)
            self._resources = resources.pop_all()
        atexit.register(self.shutdown)

    @property
    def _dispatcher(self) -> Dispatcher:
        return self._own_dispatcher

    def shutdown(self) -> None:
        """End the engine's processes. Unfinished requests fail with `EngineError`."""
        atexit.unregister(self.shutdown)
        self._dispatcher.fail(EngineError("The engine was shut down."))
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._head.name is None:
            raise ConfigError("Other processes cannot reach an engine with --executor local; use --executor ray.")
        return Handle, (self._head.name, self.config.ray_address, self.config.without_secrets())
