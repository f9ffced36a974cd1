"""A worker's connections, and how separate processes set them up."""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from draftwood.kernels.group import Group, TorchGroup
from draftwood.messages import Hello
from draftwood.workers.channel import Address, Channel, Listener, connect, listen
from draftwood.workers.link import Link, process_link

# Every process has started before any of them waits, so this covers a slow machine and nothing else.
MEETING_SECONDS = 120.0
# Link threads can be abandoned, and an NCCL timeout would end the whole process.
_LINK_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Wiring:
    group: Group = field(default_factory=Group)
    ranks: Sequence[Channel] = ()  # From rank 0 to each other rank, or from another rank to rank 0.
    link: Link | None = None

    def close(self) -> None:
        for channel in self.ranks:
            channel.close()
        if self.link:
            self.link.close()


@dataclass(frozen=True)
class Meeting:
    """Where the other workers find rank 0."""

    address: Address
    group_port: int
    link_port: int
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Topology:
    tp_size: int
    has_drafter: bool
    group_device: torch.device
    link_device: torch.device  # The CPU if the drafter shares rank 0's GPU, which NCCL refuses.
    timeout: float


class Host:
    """Rank 0's side of the meeting."""

    def __init__(self, host: str) -> None:
        secret = secrets.token_bytes(32)
        self._host, self._listener = host, Listener(host, secret)
        self._group_store, self._link_store = _serve_store(host), _serve_store(host)
        self.meeting = Meeting(self._listener.address, self._group_store.port, self._link_store.port, secret)

    def wire(self, topology: Topology) -> Wiring:
        guests = {}
        with contextlib.closing(self._listener):
            for _ in range(topology.tp_size - 1 + topology.has_drafter):
                channel = self._listener.accept(MEETING_SECONDS)
                guests[channel.receive().rank] = channel
        link = _link(guests.pop(None), self._link_store, 0, self._host, topology) if topology.has_drafter else None
        return Wiring(_group(self._group_store, 0, self._host, topology), list(guests.values()), link)


def join(meeting: Meeting, rank: int | None, host: str, topology: Topology) -> Wiring:
    """The side of another rank, or of the drafter."""
    channel = connect(meeting.address, meeting.secret, MEETING_SECONDS)
    channel.send(Hello(rank))
    port = meeting.link_port if rank is None else meeting.group_port
    store = dist.TCPStore(meeting.address[0], port, timeout=timedelta(seconds=MEETING_SECONDS))
    if rank is None:
        return Wiring(link=_link(channel, store, 1, host, topology))
    return Wiring(_group(store, rank, host, topology), [channel])


def _serve_store(host: str) -> Any:
    listening = listen(host)  # Left to itself, a store listens on every interface.
    port, timeout = listening.getsockname()[1], timedelta(seconds=MEETING_SECONDS)
    return dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listening.detach())


def _group(store: Any, rank: int, host: str, topology: Topology) -> Group:
    if topology.tp_size == 1:
        return Group()
    timeout = timedelta(seconds=max(topology.timeout, MEETING_SECONDS))
    return TorchGroup(_backend(store, rank, topology.tp_size, host, topology.group_device, timeout))


def _link(channel: Channel, store: Any, side: int, host: str, topology: Topology) -> Link:
    device = topology.link_device
    groups = [_backend(dist.PrefixStore(way, store), side, 2, host, device, _LINK_TIMEOUT) for way in ("down", "up")]
    for group in groups:  # NCCL connects on first use, which must not fall inside a step's deadline.
        (group.recv if side else group.send)([torch.zeros(1, device=device)], 1 - side, 0).wait()
    return process_link(channel, groups[side], groups[1 - side], device)


def _backend(store: Any, rank: int, size: int, host: str, device: torch.device, timeout: timedelta) -> Any:
    """A standalone process group: the default one is global, and cannot be left and joined again."""
    backend: Any = getattr(dist, "ProcessGroupNCCL" if device.type == "cuda" else "ProcessGroupGloo")
    if device.type == "cuda":
        options = backend.Options()
    else:
        options = backend._Options()
        options._devices = [backend.create_device(hostname=host)]
    options._timeout = timeout
    return backend(store, rank, size, options)
