"""A connection to an engine that another process owns."""

import random
import threading
import weakref
from typing import Any, Self

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError, DraftwoodError, EngineError
from draftwood.launch.api.client import Client
from draftwood.launch.api.dispatcher import Dispatcher


class Handle(Client):
    """It connects when it is first used, and again after its engine was replaced. It can be pickled."""

    def __init__(self, name: str, address: str | None, config: EngineConfig) -> None:
        self.config, self._name, self._address = config, name, address
        self._lock = threading.Lock()
        self._current: Dispatcher | None = None

    @property
    def _dispatcher(self) -> Dispatcher:
        with self._lock:
            if self._current is None or self._current.error:
                try:
                    self._adopt(*_reach(self._name, self._address))
                except ConfigError as error:
                    raise EngineError(str(error)) from None
            assert self._current
            return self._current

    def close(self) -> None:
        """Hang up, which aborts this handle's requests. The engine runs on."""
        if self._current:
            self._current.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._name, self._address, self.config)

    def _adopt(self, dispatcher: Dispatcher, config: EngineConfig) -> None:
        self._current, self.config = dispatcher, config
        weakref.finalize(self, dispatcher.close)


def connect(name: str, *, ray_address: str | None = None) -> Handle:
    """A handle to the running engine with this name, or to one replica of the Serve application with it.

    If this process is not on a Ray cluster yet, it joins `ray_address`, else RAY_ADDRESS, else the private cluster
    that the engine started on this machine, else the one that `ray start` did.
    """
    if not (isinstance(name, str) and name):
        raise ConfigError(f"An engine's name is a string that is not empty, not {name!r}.")
    dispatcher, config = _reach(name, ray_address)
    handle = Handle(name, ray_address, config)
    handle._adopt(dispatcher, config)
    return handle


def _reach(name: str, address: str | None) -> tuple[Dispatcher, EngineConfig]:
    # Here, so that the local executor works where Ray is missing.
    from draftwood.cluster.ray_runtime import ray_cluster
    from draftwood.cluster.ray_runtime.ray_head import find_heads

    ray_cluster.join_for(name, address)
    heads = find_heads(name)
    problem: DraftwoodError = ConfigError(
        f"No engine named {name!r} runs on this Ray cluster; start one with --name, or check the name."
    )
    for head in sorted(heads, key=lambda head: (not head.is_alive(), random.random())):
        try:
            return Dispatcher(head), head.call("describe").result()
        except EngineError as error:  # Another replica may be ready.
            problem = error
    raise problem
