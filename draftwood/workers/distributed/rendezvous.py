"""How separate processes set up their connections, and how a new drafter joins them later."""

import contextlib
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from draftwood.core.errors import ConfigError, ProbeError, last_line
from draftwood.core.messages.lifecycle import Hello
from draftwood.kernels.group import Group, TorchGroup
from draftwood.workers.distributed.channel import Address, Channel, Listener, connect
from draftwood.workers.distributed.connections import Connections
from draftwood.workers.distributed.link import Link, ProcessLink
from draftwood.workers.distributed.store import RemoteStore, serve_store
from draftwood.workers.distributed.torch_internals import process_group

# Every process has started before any of them waits, so this covers a slow machine and nothing else.
RENDEZVOUS_SECONDS = 120.0
# Link threads can be abandoned, and an NCCL timeout would end the whole process.
_LINK_TIMEOUT = timedelta(days=7)
PROBE_SECONDS = 60.0
_PROBE_SIZE = 1 << 16
_LINKED = "linked"
_REMEDIES = {
    "cpu": "Check that the nodes can reach each other on all TCP ports.",
    "cuda": "Peer-to-peer copies over PCIe are the usual cause: have IOMMU and ACS switched off for the GPUs, and "
    "unset NCCL_P2P_LEVEL and NCCL_P2P_DISABLE if you have set them, so that the engine can try safer values. Between "
    "nodes, set NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows what NCCL tries.",
}


@dataclass(frozen=True)
class Rendezvous:
    """Where the other workers find rank 0."""

    address: Address
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Topology:
    tp_size: int
    has_drafter: bool  # One that starts with the ranks. Another may join at any time.
    group_device: torch.device
    link_device: torch.device  # The CPU if the drafter shares rank 0's GPU, which NCCL refuses.
    timeout: float
    may_split: bool = False  # A split cache connects every pair of ranks, where an all-reduce needs only a ring.


class Host:
    """Rank 0's side of the rendezvous."""

    def __init__(self, host: str) -> None:
        self._host, self._listener = host, Listener(host)
        self.rendezvous = Rendezvous(self._listener.address, self._listener.secret)
        self._first_calls: dict[Hello, Channel] = {}

    def connect_peers(self, topology: Topology) -> Connections:
        store = _new_store()
        guests: dict[int | None, tuple[Channel, Channel]] = {}
        while len(guests) < topology.tp_size - 1 + topology.has_drafter:
            rank, channel, calls = self._next_guest(RENDEZVOUS_SECONDS)
            guests[rank] = channel, calls
            if rank is not None:
                serve_store(store, calls)
        connections = Connections(ranks=[channel for rank, (channel, _) in guests.items() if rank is not None])
        connections.group = _group(store, 0, self._host, topology)  # First, so that the other ranks can start to load.
        if topology.has_drafter:
            self._welcome(connections, *guests[None], topology)
        threading.Thread(target=self._await_drafters, args=(connections, topology), daemon=True).start()
        return connections

    def _next_guest(self, timeout: float | None) -> tuple[int | None, Channel, Channel]:
        """A guest calls twice, the second time for the store."""
        while True:
            channel = self._listener.accept(timeout)
            with contextlib.suppress(OSError):
                if (first := self._first_calls.pop(hello := channel.receive(), None)) is not None:
                    return hello.rank, first, channel
                self._first_calls[hello] = channel
                channel.send(hello)

    def _await_drafters(self, connections: Connections, topology: Topology) -> None:
        """Beside the steps, and each on a thread of its own, since one may die halfway."""

        def welcome(channel: Channel, calls: Channel) -> None:
            with contextlib.suppress(OSError, RuntimeError, ConfigError):  # The drafter reports it.
                self._welcome(connections, channel, calls, topology)

        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=welcome, args=self._next_guest(None)[1:], daemon=True).start()

    def _welcome(self, connections: Connections, channel: Channel, calls: Channel, topology: Topology) -> None:
        serve_store(store := _new_store(), calls)
        connections.relink(_link(channel, store, 0, self._host, topology))
        store.set(_LINKED, "")


def join(rendezvous: Rendezvous, rank: int | None, host: str, topology: Topology) -> Connections:
    """The side of another rank, or of the drafter."""
    hello = Hello(rank, uuid.uuid4().hex)

    def call() -> Channel:
        channel = connect(rendezvous.address, rendezvous.secret, RENDEZVOUS_SECONDS)
        channel.send(hello)
        return channel

    channel = call()
    channel.receive()  # So that the two calls are heard in their order.
    store = RemoteStore(call())
    if rank is not None:
        return Connections(_group(store, rank, host, topology), [channel], store=store)
    link = _link(channel, store, 1, host, topology)
    store.wait([_LINKED])  # From here on, a step that begins uses this link.
    return Connections(link=link, store=store)


def _new_store() -> Any:
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=RENDEZVOUS_SECONDS))
    return store


def _group(store: Any, rank: int, host: str, topology: Topology) -> Group:
    if topology.tp_size == 1:
        return Group()
    device, timeout = topology.group_device, timedelta(seconds=max(topology.timeout, RENDEZVOUS_SECONDS))
    group = TorchGroup(process_group(store, rank, topology.tp_size, host, device, timeout), device)
    # A broken setup should show now, and NCCL should take its buffers before free memory is measured.
    _await_peers(store, rank, group.size, device)
    probe(
        "The ranks' first all-reduce",
        device,
        lambda: group.all_reduce(torch.ones(_PROBE_SIZE, device=device)),
        group.size,
    )

    def exchange() -> Tensor:
        peers = torch.arange(group.size, device=device).float()[:, None].expand(-1, _PROBE_SIZE)
        return group.all_to_all(rank * group.size + peers) - (peers * group.size + rank)

    if topology.may_split:
        probe("The ranks' first all-to-all", device, exchange, 0)
    return group


def _link(channel: Channel, store: Any, side: int, host: str, topology: Topology) -> Link:
    device = topology.link_device
    groups = [
        process_group(dist.PrefixStore(way, store), side, 2, host, device, _LINK_TIMEOUT) for way in ("down", "up")
    ]

    def greet() -> Tensor:
        greetings = [torch.full([_PROBE_SIZE], float(side == sender), device=device) for sender in range(2)]
        for sender, group in enumerate(groups):
            (group.send if side == sender else group.recv)([greetings[sender]], 1 - side, 0).wait()
        return torch.cat(greetings)

    _await_peers(store, side, 2, device)
    probe("The drafter's link", device, greet, 1)  # NCCL connects on first use, which must not fall inside a step.
    return ProcessLink(channel, groups[side], groups[1 - side], device)


def _await_peers(store: Any, rank: int, size: int, device: torch.device) -> None:
    """A probe's time must not run while a peer is busy with something else, such as creating its CUDA context."""
    torch.zeros(1, device=device).item()
    store.set(f"arrived/{rank}", "")
    store.wait([f"arrived/{peer}" for peer in range(size)])


def probe(name: str, device: torch.device, exchange: Callable[[], Tensor], expected: float) -> None:
    """On many PCIe machines NCCL's first exchange hangs or is garbled, and no timeout of its own says why."""
    outcome: Future[bool] = Future()

    def run() -> None:
        try:
            outcome.set_result(bool((exchange() == expected).all()))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="draftwood-probe", daemon=True).start()
    try:
        problem = None if outcome.result(PROBE_SECONDS) else "gave wrong values"
    except TimeoutError:
        problem = f"did not finish in {PROBE_SECONDS:g} seconds"
    except dist.DistBackendError as error:  # NCCL's own, whose cause comes last.
        problem = f"failed ({last_line(error)})"
    if problem:
        raise (ProbeError if device.type == "cuda" else ConfigError)(f"{name} {problem}.\n{_REMEDIES[device.type]}")
