"""Starts the workers, and replaces those that are lost. All that they hold can be rebuilt from the tokens."""

import asyncio
import dataclasses
import socket
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from draftwood.cluster.executor.connection import Rank, WorkerConnection
from draftwood.cluster.executor.worker_group import WorkerGroup
from draftwood.cluster.scheduling.splitting import choose_split, size_for
from draftwood.core.errors import ConfigError, DraftwoodError, EngineError, first_line
from draftwood.core.messages.lifecycle import Allocate, Barrier, Loaded, Ready, Retap, Split
from draftwood.core.messages.step import StepPlan
from draftwood.drafters.base import DrafterSpec
from draftwood.workers.distributed.channel import frame
from draftwood.workers.resolved_config import ResolvedConfig

_T = TypeVar("_T")

HEALTHY_SECONDS = 60.0  # After this long without a failure, the count of restarts is reset.


class Executor(Protocol):
    """Puts the workers somewhere. It is a transport: the same loops run behind every one."""

    host: str  # The address at which others reach the controller.

    async def start(
        self, resolved: ResolvedConfig, ranks: Sequence[Rank], nccl_setting: str | None
    ) -> dict[Rank, socket.socket]:
        """Start all the ranks, the drafter, or both, and return a connection to each.

        `nccl_setting` is the NAME=VALUE that a failed probe has asked for, if one has.
        """

    async def stop(self, ranks: Sequence[Rank]) -> None:
        """End these workers, if they are there. Their connections are closed by then."""


class WorkerLostError(Exception):
    def __init__(self, error: DraftwoodError, safer_setting: str | None = None) -> None:
        super().__init__(str(error))
        self.error, self.safer_setting = error, safer_setting


class _RestartLimit:
    def __init__(self, limit: int) -> None:
        self._limit, self.failures, self._ready = limit, 0, time.monotonic()

    def note_ready(self) -> None:
        self._ready = time.monotonic()

    def allows_another(self) -> bool:
        self.failures = 1 if time.monotonic() - self._ready > HEALTHY_SECONDS else self.failures + 1
        self._ready = float("inf")
        return self.failures <= self._limit


@dataclass
class _Swap:
    spec: DrafterSpec
    adopt: Callable[[], None]
    done: asyncio.Future[None]
    has_begun: bool = False


class Supervisor:
    # Workers that start later get the same.
    split: Split
    size: Allocate

    def __init__(
        self, resolved: ResolvedConfig, executor: Executor, worker_group: WorkerGroup, warn: Callable[[str], None]
    ) -> None:
        self._resolved, self._executor, self._worker_group, self._warn = resolved, executor, worker_group, warn
        self._ranks: list[Rank] = [*range(resolved.config.tp_size)]
        self._connections: dict[Rank, WorkerConnection] = {}
        self._rank_restarts, self._drafter_restarts = (_RestartLimit(resolved.config.max_restarts) for _ in range(2))
        self._has_given_up_drafter = False
        self._drafter = resolved.drafter  # The ranks keep the first one's limits, and take over only another's taps.
        self._swap: _Swap | None = None
        self._swap_is_wanted = asyncio.Event()
        self._nccl_setting: str | None = None  # For every worker that starts from now on.
        self._nccl_fallbacks: tuple[str, ...] = ()  # Why, if there is one.
        self.workers: dict[Rank, Loaded] = {}
        self.reports: dict[Rank, Ready] = {}
        self.restarts: Counter[Rank] = Counter()
        self.restarting: str | None = None  # The cause, while the ranks restart.

    @property
    def waiting_for(self) -> str:
        """While the workers start."""
        if not self._connections.keys() >= {*self._ranks}:
            return "Starting the workers' processes."
        if downloads := {
            each.download.partition(": ")[0]: each.download for each in self._connections.values() if each.download
        }:
            return " ".join(downloads.values())  # One for each checkpoint and node.
        if (share := min(self._connections[rank].share for rank in self._ranks)) < 1:
            return f"Loaded {share:.0%} of the weights."
        return "Warming up, and making the cache."

    @property
    def drafter_trouble(self) -> str | None:
        if self._swap:
            return "drafter swapping"
        if (connection := self._worker_group.drafter) is None or connection.ended.done():
            return "drafter lost" if self._has_given_up_drafter else "drafter restarting"
        return "drafter late" if connection.is_late else None

    async def start(self) -> Allocate:
        """A worker that is lost now is not replaced: it would most likely fail in the same way."""
        try:
            await self._launch(self._resolved, [*self._ranks, *[None] * (self._drafter is not None)], is_first=True)
        except WorkerLostError as loss:
            raise loss.error from None
        if None in self._connections:
            self._worker_group.add_drafter(self._connections[None], None)
        self._rank_restarts.note_ready()
        self._drafter_restarts.note_ready()
        return self.size

    async def run(self, serve: Coroutine[Any, Any, None], recap: Callable[[], StepPlan]) -> str:
        """Until a rank is lost, and then give the cause. `recap` gives a new drafter the running requests."""
        try:
            await _unless_lost(
                self._worker_group.ranks, serve, self._worker_group.send_heartbeats(), self._supervise_drafter(recap)
            )
        except WorkerLostError as loss:
            return str(loss)
        raise AssertionError("the loops do not end")

    def swap_drafter(self, spec: DrafterSpec, adopt: Callable[[], None]) -> asyncio.Future[None]:
        """One at a time. `adopt` is called before the new drafter's first step. If it fails, the old one comes back."""
        assert self._swap is None
        self._swap = _Swap(spec, adopt, asyncio.get_running_loop().create_future())
        self._swap_is_wanted.set()
        return self._swap.done

    def excuse(self, restarts: int) -> None:
        """Takes restarts that one bad request caused out of the count, the coming one included."""
        self._rank_restarts.failures = max(self._rank_restarts.failures - restarts, -1)

    async def restart(self, cause: str) -> None:
        """Restarts the ranks. A drafter joins them later, so that the streams need not wait for it."""
        while self._rank_restarts.allows_another():
            self.restarting = cause
            self._warn(f"{cause} Restarting the ranks; requests will go on.")
            await self.stop()
            # A GPU frees its memory a little later.
            await asyncio.sleep(min(max(self._rank_restarts.failures - 3, 0), 2))
            try:
                self.restarts.update(self._ranks)
                await self._launch(self._resolved, self._ranks)
                await _unless_lost(self._worker_group.ranks, self._worker_group.warm_up())
            except (WorkerLostError, EngineError) as error:
                cause = str(error)
            else:
                self._rank_restarts.note_ready()
                self.restarting = None
                return
        raise EngineError(
            f"{cause} The ranks have had all the restarts that --max-restarts allows; start a new engine."
        )

    async def stop(self, ranks: Sequence[Rank] | None = None) -> None:
        ranks = ranks or [*self._ranks, None]
        for rank in ranks:
            if connection := self._connections.pop(rank, None):
                connection.end("was stopped.")
        if 0 in ranks:
            self._worker_group.lose_ranks()
        self._worker_group.drafter = None
        await self._executor.stop(ranks)

    async def _supervise_drafter(self, recap: Callable[[], StepPlan]) -> None:
        while True:
            if self._swap:
                await self._carry_out(self._swap, recap)
            elif self._drafter is None or self._has_given_up_drafter:
                await self._swap_is_wanted.wait()
            elif cause := await self._keep_drafter(self._drafter, recap):
                await asyncio.sleep(0.3)  # It also ends when rank 0 does, and this task is then cancelled.
                self._has_given_up_drafter = not self._drafter_restarts.allows_another()
                until = "until it is replaced"
                if self._has_given_up_drafter:
                    until = "from now on: it has had all its restarts"
                self._warn(f"{cause} Requests go on without drafts {until}.")
                await self.stop([None])

    async def _keep_drafter(self, spec: DrafterSpec, recap: Callable[[], StepPlan]) -> str | None:
        """Until a swap is wanted, or until it is lost, and then give the cause."""
        try:
            if self._worker_group.drafter is None:
                self.restarts[None] += 1
                await self._launch(dataclasses.replace(self._resolved, drafter=spec), [None])
                self._add_drafter(recap)
            await _unless_lost([self._connections[None]], self._swap_is_wanted.wait())
        except (WorkerLostError, EngineError) as error:
            return str(error)
        return None

    async def _carry_out(self, swap: _Swap, recap: Callable[[], StepPlan]) -> None:
        if problem := await self._start_in_place(swap):
            swap.done.set_exception(ConfigError(f"{problem} The previous drafter is started again."))
        else:
            self._retap(swap.spec.taps)
            self._drafter, self._has_given_up_drafter, self._drafter_restarts.failures = swap.spec, False, 0
            swap.adopt()
            self._add_drafter(recap)
            swap.done.set_result(None)
        self._swap = None
        self._swap_is_wanted.clear()

    async def _start_in_place(self, swap: _Swap) -> str | None:
        """Gives the reason if it fails. The old drafter ends first, since a GPU has room for one."""
        if swap.has_begun:  # It may have been the cause, so it gets no second try.
            return "The ranks were lost while the new drafter was loading."
        await self._worker_group.finish_drafting()
        await self.stop([None])
        swap.has_begun = True
        try:
            await self._launch(dataclasses.replace(self._resolved, drafter=swap.spec), [None])
        except (WorkerLostError, EngineError) as error:
            await asyncio.sleep(0.3)  # As above.
            await self.stop([None])
            return str(error)
        return None

    def _retap(self, taps: tuple[int, ...]) -> None:
        """A GPU's are part of its graphs, and stay."""
        resolved = self._resolved
        if resolved.drafter and resolved.device == "cpu" and taps != resolved.drafter.taps:
            self._resolved = dataclasses.replace(resolved, drafter=dataclasses.replace(resolved.drafter, taps=taps))
            self._connections[0].write(frame(Retap(taps)))

    def _add_drafter(self, recap: Callable[[], StepPlan]) -> None:
        self._worker_group.add_drafter(self._connections[None], recap())
        self._drafter_restarts.note_ready()

    async def _launch(self, resolved: ResolvedConfig, ranks: list[Rank], *, is_first: bool = False) -> None:
        """After a failed probe it starts over with a safer setting, for as long as the workers know of one."""
        while True:
            try:
                return await self._launch_once(resolved, ranks, is_first)
            except WorkerLostError as loss:
                # Both ends of a link need the same setting, so a drafter cannot change it alone.
                if loss.safer_setting in (None, self._nccl_setting) or 0 not in ranks:
                    raise
                self._nccl_setting = loss.safer_setting
                self._nccl_fallbacks = (
                    f"{first_line(loss)} The workers are started again with {loss.safer_setting}, which is slower. "
                    "Peer-to-peer copies over PCIe usually need IOMMU and ACS switched off.",
                )
                self._warn(*self._nccl_fallbacks)
                await self.stop()

    async def _launch_once(self, resolved: ResolvedConfig, ranks: list[Rank], is_first: bool) -> None:
        for rank, sock in (await self._executor.start(resolved, ranks, self._nccl_setting)).items():
            self._connections[rank] = await WorkerConnection.open(rank, sock, self._worker_group.handle)
        connections = [self._connections[rank] for rank in ranks]

        def tell(message: Barrier | Split | Allocate) -> None:
            for connection in connections:
                connection.write(frame(message))

        async def survey() -> dict[Rank, Loaded]:
            while isinstance((heard := [await connection.inbox.get() for connection in connections])[0], Barrier):
                tell(Barrier())
            return dict(zip(ranks, heard, strict=True))

        async def load() -> None:
            loaded = await survey()
            if is_first:
                self.split = choose_split(self._resolved, loaded)
            tell(self.split)
            self.workers |= await survey()
            if is_first:
                self.size = size_for(self._resolved, self.workers, self.split.is_split)
            tell(self.size)
            for connection in connections:
                report = await connection.inbox.get()
                self.reports[connection.rank] = replace(report, fallbacks=report.fallbacks + self._nccl_fallbacks)

        await _unless_lost(connections, load())
        if 0 in ranks:
            self._worker_group.ranks = connections[: len(self._ranks)]


async def _unless_lost(connections: Sequence[WorkerConnection], *work: Coroutine[Any, Any, _T]) -> _T:
    """The result of the first piece of work to end. The others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        ends: list[asyncio.Future[Any]] = [*tasks, *(connection.ended for connection in connections)]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if done := next((task for task in tasks if task.done()), None):
            return done.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.sleep(0.2)  # One loss brings on others, and the first to be noticed may not be the cause.
    failures = [connection.ended.result() for connection in connections if connection.ended.done()]
    if mistake := next((failure for failure in failures if failure.is_config_error), None):
        raise WorkerLostError(ConfigError(mistake.message), mistake.safer_setting)
    raise WorkerLostError(EngineError(" ".join(failure.message for failure in failures)))
