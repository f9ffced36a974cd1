"""The Ray executor. Ray places, starts and ends the processes, and carries nothing of a step."""

import asyncio
import contextlib
import functools
import socket
from concurrent.futures import Future
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from draftwood.cluster.controller import Controller
from draftwood.cluster.crew import Rank
from draftwood.cluster.placement import Placement, Seat, place
from draftwood.errors import ConfigError, DraftwoodError, EngineError
from draftwood.messages import Hello
from draftwood.workers.blueprint import Blueprint
from draftwood.workers.channel import Address, Listener, connect
from draftwood.workers.main import run_worker
from draftwood.workers.wiring import MEETING_SECONDS, Host, Meeting, Topology, join

NAMESPACE = "draftwood"
_PLACEMENT_SECONDS = 30.0
_START_SECONDS = 240.0  # For a process to import torch. Ray would retry one that cannot for ever.
_SHUTDOWN_SECONDS = 5.0


class WorkerActor:
    def __init__(self, blueprint: Blueprint, rank: Rank, links_gpus: bool) -> None:
        self._blueprint, self._rank, self._links_gpus = blueprint, rank, links_gpus
        self._host = Host(ray.util.get_node_ip_address()) if rank == 0 else None

    def meeting(self) -> Meeting | None:
        return self._host.meeting if self._host else None

    def run(self, controller: Address, secret: bytes, meeting: Meeting) -> None:
        channel = connect(controller, secret, MEETING_SECONDS)
        channel.send(Hello(self._rank))
        config = self._blueprint.config
        # Ray shows each actor its own GPU as device 0.
        device = torch.device("cuda:0" if self._blueprint.device == "cuda" else "cpu")
        link_device = device if self._links_gpus else torch.device("cpu")
        topology = Topology(
            config.tp_size, self._blueprint.drafter is not None, device, link_device, config.watchdog_timeout
        )
        if self._host:
            wire = functools.partial(self._host.wire, topology)
        else:
            wire = functools.partial(join, meeting, self._rank, ray.util.get_node_ip_address(), topology)
        run_worker(self._blueprint, self._rank, channel, wire)


class RayExecutor:
    """Lives in the controller, which thus owns the workers: Ray ends them if it dies."""

    def __init__(self, group: Any, placement: Placement, blueprint: Blueprint) -> None:
        self._group, self._placement, self._blueprint = group, placement, blueprint
        self._actors: dict[Rank, Any] = {}
        self.host: str = ray.util.get_node_ip_address()

    async def start(self) -> dict[Rank, socket.socket]:
        for rank, seat in self._placement.workers.items():
            actor = ray.remote(WorkerActor).options(**_seated(self._group, seat))
            self._actors[rank] = actor.remote(self._blueprint, rank, self._placement.links_gpus)
        try:
            # Waiting for all of them here finds one that cannot start, before the others wait for it.
            async with asyncio.timeout(_START_SECONDS):
                meetings = await asyncio.gather(*(actor.meeting.remote() for actor in self._actors.values()))
            with contextlib.closing(Listener(self.host)) as listener:
                for actor in self._actors.values():
                    actor.run.remote(listener.address, listener.secret, meetings[0])
                return dict([await asyncio.to_thread(_greet, listener) for _ in self._actors])
        except (RayError, OSError) as error:
            raise _did_not_start("A worker", error) from None

    async def stop(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)


class RayHead:
    """A controller actor, in a placement group that holds its workers too."""

    def __init__(self, blueprint: Blueprint) -> None:
        name = blueprint.config.name
        placement = place(blueprint, int(ray.available_resources().get("GPU", 0)))
        self._group = placement_group(placement.bundles, strategy="PACK")
        try:
            if not self._group.wait(_PLACEMENT_SECONDS):
                free = {kind: ray.available_resources().get(kind, 0) for kind in ("CPU", "GPU")}
                raise ConfigError(
                    f"The Ray cluster has no room for {placement.bundles}; it has {free} free. "
                    "Stop what holds the rest, add a node, or lower --tp-size."
                )
            options = _seated(self._group, placement.controller) | {"name": name, "namespace": NAMESPACE}
            executor = functools.partial(RayExecutor, self._group, placement)
            try:
                self._actor = ray.remote(Controller).options(**options).remote(blueprint, executor)
            except ValueError as error:
                raise ConfigError(f"Cannot name the engine {name!r}; choose another --name. {error}") from None
            try:
                ray.get(self._actor.__ray_ready__.remote(), timeout=_START_SECONDS)
            except RayError as error:
                raise _did_not_start("The controller", error) from None
        except BaseException:
            remove_placement_group(self._group)
            raise
        self._open = True

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if not self._open:
            raise EngineError("The engine was shut down.")
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()

        def settle(done: Future[Any]) -> None:
            if (error := done.exception()) is None:
                result.set_result(done.result())
            elif isinstance(error, RayTaskError) and isinstance(error.cause, DraftwoodError):
                result.set_exception(error.cause)
            elif isinstance(error, RayTaskError):
                result.set_exception(EngineError(f"The controller could not {method}: {error.cause!r}"))
            else:
                result.set_exception(EngineError(f"The controller is gone ({_last_line(error)}); start a new engine."))

        getattr(self._actor, method).remote(*arguments).future().add_done_callback(settle)
        return result

    def close(self) -> None:
        with contextlib.suppress(EngineError, TimeoutError):
            self.call("shutdown").result(_SHUTDOWN_SECONDS)
        self._open = False
        ray.kill(self._actor)
        remove_placement_group(self._group)


def _seated(group: Any, seat: Seat) -> dict[str, Any]:
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=seat.bundle)
    return {"num_cpus": seat.cpus, "num_gpus": seat.gpus, "scheduling_strategy": strategy}


def _greet(listener: Listener) -> tuple[Rank, socket.socket]:
    channel = listener.accept(MEETING_SECONDS)
    return channel.receive().rank, channel.socket


def _did_not_start(who: str, error: Exception) -> EngineError:
    return EngineError(
        f"{who} did not start ({_last_line(error)}). Every node needs Draftwood installed, free memory, "
        "and a route to the others."
    )


def _last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__
