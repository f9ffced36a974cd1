"""The Ray executor. Ray places, starts and ends the processes, and carries nothing of a step."""

import asyncio
import contextlib
import functools
import os
import socket
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from draftwood.cluster.crew import Rank
from draftwood.cluster.placement import Placement
from draftwood.cluster.ray_actors import START_SECONDS, did_not_start, seated
from draftwood.messages import Hello
from draftwood.workers.blueprint import Blueprint
from draftwood.workers.channel import Address, Listener, connect
from draftwood.workers.main import run_worker
from draftwood.workers.wiring import MEETING_SECONDS, Host, Meeting, Topology, join


class WorkerActor:
    def __init__(self, blueprint: Blueprint, rank: Rank, links_gpus: bool) -> None:
        self._blueprint, self._rank, self._links_gpus = blueprint, rank, links_gpus
        os.environ.update(blueprint.nccl_settings)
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
            actor = ray.remote(WorkerActor).options(**seated(self._group, seat))
            self._actors[rank] = actor.remote(self._blueprint, rank, self._placement.links_gpus)
        try:
            # Waiting for all of them here finds one that cannot start, before the others wait for it.
            async with asyncio.timeout(START_SECONDS):
                meetings = await asyncio.gather(*(actor.meeting.remote() for actor in self._actors.values()))
            with contextlib.closing(Listener(self.host)) as listener:
                for actor in self._actors.values():
                    actor.run.remote(listener.address, listener.secret, meetings[0])
                return dict([await asyncio.to_thread(_greet, listener) for _ in self._actors])
        except (RayError, OSError) as error:
            raise did_not_start("A worker", error) from None

    async def stop(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)


def _greet(listener: Listener) -> tuple[Rank, socket.socket]:
    channel = listener.accept(MEETING_SECONDS)
    return channel.receive().rank, channel.socket
