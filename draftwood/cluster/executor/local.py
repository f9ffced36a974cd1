"""The local executor: the controller and the workers on threads of the caller's process."""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from draftwood.cluster.controller import Controller
from draftwood.cluster.executor.connection import Rank
from draftwood.core.errors import EngineError
from draftwood.workers.distributed.channel import Channel
from draftwood.workers.distributed.connections import Connections
from draftwood.workers.distributed.link import memory_link
from draftwood.workers.main import run_worker
from draftwood.workers.resolved_config import ResolvedConfig

_JOIN_SECONDS = 30.0  # A thread cannot be killed, so it gets time to finish its pass.


class LocalExecutor:
    host = "127.0.0.1"

    def __init__(self) -> None:
        self._leader = Connections()
        self._workers: dict[Rank, tuple[threading.Thread, socket.socket]] = {}

    async def start(
        self, resolved: ResolvedConfig, ranks: Sequence[Rank], nccl_setting: str | None
    ) -> dict[Rank, socket.socket]:
        """One rank and a link in memory need no NCCL, so the caller's environment stays as it is."""
        all_connections = _connect_workers(resolved) if 0 in ranks else {}
        self._leader = all_connections.get(0, self._leader)
        if None in ranks:
            rank_end, drafter_end = memory_link()
            self._leader.relink(rank_end)
            all_connections[None] = Connections(link=drafter_end)
        for rank, connections in all_connections.items():
            ours, theirs = socket.socketpair()
            arguments = (resolved, rank, Channel(theirs), lambda connections=connections: connections)
            self._workers[rank] = (
                threading.Thread(target=run_worker, args=arguments, name="draftwood", daemon=True),
                ours,
            )
            self._workers[rank][0].start()
        return {rank: self._workers[rank][1] for rank in ranks}

    async def stop(self, ranks: Sequence[Rank]) -> None:
        await asyncio.sleep(0)  # Lets the transports close their own sockets first.
        workers = [self._workers.pop(rank) for rank in ranks if rank in self._workers]
        for _, connection in workers:
            connection.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        while any(thread.is_alive() for thread, _ in workers) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)


def _connect_workers(resolved: ResolvedConfig) -> dict[Rank, Connections]:
    return {0: Connections()}


class LocalHead:
    """A controller on an event loop of its own."""

    name: str | None = None

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._controller = Controller(resolved, LocalExecutor)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="draftwood-controller", daemon=True)
        self._thread.start()
        self._open = True
        self._lock = threading.RLock()  # Collecting an abandoned stream aborts it, which can happen inside `call`.

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        with self._lock:
            if not self._open:
                raise EngineError("The engine was shut down.")
            return asyncio.run_coroutine_threadsafe(getattr(self._controller, method)(*arguments), self._loop)

    def close(self) -> None:
        with self._lock:
            self._open = False
        asyncio.run_coroutine_threadsafe(self._drain(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drain(self) -> None:
        await self._controller.shutdown()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
