"""The Ray executor. Ray places, starts and ends the processes, and carries nothing of a step."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from draftwood.cluster.executor.connection import Rank
from draftwood.cluster.ray_runtime.actors import START_SECONDS, actor_options, did_not_start
from draftwood.cluster.ray_runtime.placement import Placement
from draftwood.core.interpreter import exit_on_sigterm
from draftwood.core.messages.lifecycle import Hello
from draftwood.models.loading.hub_token import HubToken
from draftwood.workers.distributed.channel import Address, Channel, Listener, connect
from draftwood.workers.distributed.nccl_settings import connect_with
from draftwood.workers.distributed.rendezvous import RENDEZVOUS_SECONDS, Host, Rendezvous, Topology, join
from draftwood.workers.main import run_worker
from draftwood.workers.resolved_config import ResolvedConfig


class WorkerActor:
    def __init__(self, resolved: ResolvedConfig, rank: Rank, links_gpus: bool, nccl_setting: str | None) -> None:
        self._resolved, self._rank, self._links_gpus, self._nccl_setting = resolved, rank, links_gpus, nccl_setting
        os.environ.update(resolved.nccl_settings)
        resolved.hub_token.install()
        self._host = Host(ray.util.get_node_ip_address()) if rank == 0 else None

    def rendezvous(self) -> Rendezvous | None:
        return self._host.rendezvous if self._host else None

    def run(self, controller: Address, secret: bytes, rendezvous: Rendezvous, has_drafter: bool) -> None:
        channel = connect(controller, secret, RENDEZVOUS_SECONDS)
        channel.send(Hello(self._rank))
        config = self._resolved.config
        # Ray shows each actor its own GPU as device 0.
        device = torch.device("cuda:0" if self._resolved.device == "cuda" else "cpu")
        link_device = device if self._links_gpus else torch.device("cpu")
        may_split = self._resolved.can_split_cache and config.dcp_size != 1
        topology = Topology(config.tp_size, has_drafter, device, link_device, config.watchdog_timeout, may_split)
        if self._host:
            connect_peers = functools.partial(self._host.connect_peers, topology)
        else:
            connect_peers = functools.partial(join, rendezvous, self._rank, ray.util.get_node_ip_address(), topology)
        nccl_device = link_device if self._rank is None else device  # A drafter of n-grams is shown no GPU.
        connect_peers = functools.partial(connect_with, self._nccl_setting, nccl_device, connect_peers)
        run_worker(self._resolved, self._rank, channel, connect_peers)


class RayExecutor:
    """Lives in the controller, which thus owns the workers: Ray ends them if it dies."""

    def __init__(self, group: Any, placement: Placement, token: HubToken) -> None:
        exit_on_sigterm()
        token.install()  # The controller downloads the tokenizer.
        self._group, self._placement = group, placement
        self._actors: dict[Rank, Any] = {}
        self._rendezvous: Rendezvous | None = None
        self._caller = ThreadPoolExecutor(1, "draftwood-ray")
        self.host: str = ray.util.get_node_ip_address()

    async def start(
        self, resolved: ResolvedConfig, ranks: Sequence[Rank], nccl_setting: str | None
    ) -> dict[Rank, socket.socket]:
        def create() -> None:
            for rank in ranks:
                actor = ray.remote(WorkerActor).options(**actor_options(self._group, self._placement.workers[rank]))
                self._actors[rank] = actor.remote(resolved, rank, self._placement.links_gpus, nccl_setting)

        await self._in_turn(create)
        try:
            # Waiting for all of them here finds one that cannot start, before the others wait for it.
            async with asyncio.timeout(START_SECONDS):
                offered = await asyncio.gather(*(self._actors[rank].rendezvous.remote() for rank in ranks))
            self._rendezvous = offered[0] or self._rendezvous
            return await self._connect(ranks)
        except (RayError, OSError) as error:
            raise did_not_start("A worker", error) from None

    async def stop(self, ranks: Sequence[Rank]) -> None:
        def kill() -> None:
            for rank in ranks:
                if actor := self._actors.pop(rank, None):
                    ray.kill(actor)

        await self._in_turn(kill)

    async def _in_turn(self, work: Callable[[], None]) -> None:
        """Off the controller's loop, since these calls block for a minute when Ray's head is going down."""
        await asyncio.shield(asyncio.wrap_future(self._caller.submit(work)))

    async def _connect(self, ranks: Sequence[Rank]) -> dict[Rank, socket.socket]:
        listener, channels = Listener(self.host), dict[Rank, Channel]()

        def note_end(rank: Rank, run: Future[None]) -> None:
            """A worker whose node is lost closes no socket, but Ray hears of it."""
            if run.exception():
                channels[rank].hang_up() if rank in channels else listener.close()

        with contextlib.closing(listener):
            for rank in ranks:
                run = self._actors[rank].run.remote(listener.address, listener.secret, self._rendezvous, None in ranks)
                run.future().add_done_callback(functools.partial(note_end, rank))
            for _ in ranks:
                channels.update([await asyncio.to_thread(_greet, listener)])
        return {rank: channel.socket for rank, channel in channels.items()}


def _greet(listener: Listener) -> tuple[Rank, Channel]:
    channel = listener.accept(RENDEZVOUS_SECONDS)
    return channel.receive().rank, channel
