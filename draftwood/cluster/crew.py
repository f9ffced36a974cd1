"""The controller's side of its workers' sockets."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any, Protocol

from draftwood.cluster.guide import Guide
from draftwood.errors import ConfigError, EngineError
from draftwood.messages import Failure, Loading, Offer, StepOutcome, StepPlan, Trees
from draftwood.workers.channel import frame, read_message

Rank = int | None  # None is the drafter.


class Executor(Protocol):
    """Puts the workers somewhere. It is a transport: the same loops run behind every one."""

    host: str  # The address at which others reach the controller.

    async def start(self) -> dict[Rank, socket.socket]:
        """Start every worker, and return a connection to each."""

    async def stop(self) -> None:
        """End the workers. Their connections are closed by then."""


def title(rank: Rank) -> str:
    return "The drafter" if rank is None else f"Verifier rank {rank}"


class Crew:
    """Sends to all workers and listens to all. The loss of a rank fails `watch`; the loss of the drafter need not."""

    def __init__(self, timeout: float) -> None:
        self.on_drafter_lost: Callable[[str], None] | None = None
        self.loaded: dict[Rank, float] = {}  # The share of its weights that each rank has.
        self._timeout = timeout
        self._writers: dict[Rank, asyncio.StreamWriter] = {}
        self._readers: list[asyncio.Task[None]] = []
        self._inbox: asyncio.Queue[tuple[Rank, Any]] = asyncio.Queue()
        self._losses: list[tuple[Rank, Failure | None]] = []
        self._lost = asyncio.Event()

    async def attach(self, connections: dict[Rank, socket.socket]) -> None:
        # The drafter first, here and so in every broadcast: the ranks wait for it.
        for rank, connection in sorted(connections.items(), key=lambda item: item[0] is not None):
            reader, self._writers[rank] = await asyncio.open_connection(sock=connection)
            self._readers.append(asyncio.create_task(self._read(rank, reader)))

    def broadcast(self, message: Any, *, drafter: bool = True, ranks: bool = True) -> None:
        data = frame(message)
        for rank, writer in self._writers.items():
            if drafter if rank is None else ranks:
                writer.write(data)

    async def collect(self) -> dict[Rank, Any]:
        """One message from each worker. If one is lost, this waits for `watch` to raise."""
        return dict([await self._inbox.get() for _ in self._readers])

    async def run(self, plan: StepPlan, guide: Guide) -> StepOutcome:
        self.broadcast(plan)
        if plan.wants_masks and not plan.wants_trees:
            self.broadcast(guide.masks(None), drafter=False)
        try:
            async with asyncio.timeout(self._timeout):
                while True:
                    _, message = await self._inbox.get()
                    if (message.epoch, message.step) != (plan.epoch, plan.step):
                        continue
                    if isinstance(message, Offer):
                        self.broadcast(guide.prune(message), ranks=False)
                    elif isinstance(message, Trees):
                        self.broadcast(guide.masks(message.trees), drafter=False)
                    else:
                        return message
        except TimeoutError:
            raise EngineError(
                f"A step took more than {self._timeout:g} seconds. If the machine is merely slow, "
                "raise --watchdog-timeout or lower --chunked-prefill-size."
            ) from None

    async def watch(self) -> None:
        """Never returns: raises once a worker that the engine needs is lost."""
        await self._lost.wait()
        await asyncio.sleep(0.2)  # One loss brings on others, and the first to be noticed may not be the cause.
        for _, failure in self._losses:
            if failure and failure.is_config_error:
                raise ConfigError(failure.message)
        raise EngineError(" ".join(_explain(rank, failure) for rank, failure in self._losses))

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for writer in self._writers.values():
            writer.transport.abort()

    async def _read(self, rank: Rank, reader: asyncio.StreamReader) -> None:
        failure = None
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while failure is None:
                message = await read_message(reader)
                if isinstance(message, Failure):
                    failure = message
                elif isinstance(message, Loading):
                    self.loaded[rank] = message.share
                else:
                    self._inbox.put_nowait((rank, message))
        self._writers.pop(rank).transport.abort()
        if rank is None and self.on_drafter_lost:
            self.on_drafter_lost(_explain(rank, failure))
        else:
            self._losses.append((rank, failure))
            self._lost.set()


def _explain(rank: Rank, failure: Failure | None) -> str:
    if failure:
        return f"{title(rank)} failed: {failure.message}"
    return f"{title(rank)} ended without a word. It may have been killed, for instance for lack of memory."
