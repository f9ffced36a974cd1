"""Sockets, process groups and the link, between threads that stand in for the processes."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from draftwood import ConfigError, Delta, EngineError, Logprob
from draftwood.core.messages.client import Deltas
from draftwood.core.messages.step import Progress, Proposal, Trees
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.shared_memory import SharedMemoryGroup, share_memory
from draftwood.workers.distributed import rendezvous
from draftwood.workers.distributed.channel import Listener, connect
from draftwood.workers.distributed.rendezvous import Host, Topology, join, probe

CPU, LOOPBACK = torch.device("cpu"), "127.0.0.1"


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def all_connections(threads):
    """Three ranks, then the drafter."""
    host, topology = Host(LOOPBACK), Topology(3, True, CPU, CPU, timeout=60, may_split=True)
    guests = [threads.submit(join, host.rendezvous, rank, LOOPBACK, topology) for rank in (1, 2, None)]
    all_connections = [host.connect_peers(topology), *(guest.result() for guest in guests)]
    yield all_connections
    for connections in all_connections:
        connections.close()


def test_only_those_who_know_the_secret_are_admitted(threads):
    listener = Listener(LOOPBACK)
    accepted = threads.submit(listener.accept, 30)
    with pytest.raises(ConnectionError):
        connect(listener.address, b"wrong", 30)
    with socket.create_connection(listener.address) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 8)
    with socket.create_connection(listener.address):  # One who says nothing holds up nobody.
        channel = connect(listener.address, listener.secret, 5)
    delta = Delta(0, [5], [("é", "model")], [Logprob(5, "é", -0.5, (Logprob(6, "e", -1.0),))], None)
    for message in Trees(1, 2, b"drafts"), Deltas((("id", delta),)):
        channel.send(message)
        assert accepted.result().receive() == message
    channel.close()
    with pytest.raises(ConnectionError):
        accepted.result().receive()
    listener.close()


def test_parcels_of_any_size_cross_the_link_in_order(all_connections):
    rank, drafter = all_connections[0].link, all_connections[3].link
    payloads = [b"", b"a" * 200_000, b"bc", *(bytes([n]) * 100_000 for n in range(99)), b"d"]
    hidden = [torch.randn(count, 3, 64).bfloat16() for count in (900, 2, 0)]
    for step, payload in enumerate(payloads):
        drafter.send(Proposal(0, step, 0.0), payload)
    for each in hidden:
        rank.send(Progress(0, 7, b"", b""), each)
        assert torch.equal(drafter.receive(30)[1], each)
    assert [rank.receive(30) for _ in payloads] == [(Proposal(0, step, 0.0), p) for step, p in enumerate(payloads)]
    assert rank.receive(0.01) is None
    drafter.close()
    assert rank.receive() is None


@pytest.mark.parametrize("backends", [["auto"] * 3, ["auto", "reference", "auto"]], ids=["shared", "gloo"])
def test_collectives(all_connections, threads, backends):
    values = torch.randn(3, 200_001)  # Several rounds of the shared slots.

    def run(rank):
        group = share_memory(all_connections[rank].group, choose_kernels(CPU, torch.float32, 1, backends[rank]), 60)
        for _ in range(50):
            assert group.all_reduce(torch.full((7,), rank + 1.0)).tolist() == [6] * 7
        waits = [group.start_all_reduce(torch.full((7,), rank + n)) for n in (0.0, 1.0, 2.0)]
        assert group.slowest([rank, -rank, float("inf") if rank == 1 else 0.5]) == [2, 0, float("inf")]
        assert [wait().tolist() for wait in reversed(waits)] == [[9] * 7, [6] * 7, [3] * 7]
        return group, group.all_reduce(values[rank].clone()), group.all_gather(values[rank])

    groups, sums, gathered = zip(*threads.map(run, range(3)), strict=True)
    shared = "reference" not in backends and bool(library.supported_targets())
    assert [isinstance(group, SharedMemoryGroup) for group in groups] == [shared] * 3
    assert not list(Path("/dev/shm").glob("draftwood-*"))
    torch.testing.assert_close(sums[0], values.sum(dim=0))
    assert all(torch.equal(total, sums[0]) for total in sums)
    assert all(torch.equal(whole, values) for whole in gathered)


@pytest.mark.skipif(not library.supported_targets(), reason="needs x86-64 Linux with AVX2")
def test_a_collective_that_nobody_joins_ends(all_connections, threads):
    kernels = choose_kernels(CPU, torch.float32, 1, "auto")
    groups = list(threads.map(lambda connections: share_memory(connections.group, kernels, 0.05), all_connections[:3]))
    with pytest.raises(EngineError, match="did not reach a collective"):
        groups[0].all_reduce(torch.ones(3))


@pytest.mark.parametrize(("problem", "hangs"), [("did not finish in 0.1 seconds", True), ("gave wrong values", False)])
def test_a_first_exchange_that_hangs_or_is_garbled_gets_the_remedy(monkeypatch, problem, hangs):
    monkeypatch.setattr("draftwood.workers.distributed.rendezvous.PROBE_SECONDS", 0.1 if hangs else 60)
    never = threading.Event()
    with pytest.raises(ConfigError, match=f"{problem}.\n.*IOMMU"):
        probe("It", torch.device("cuda"), lambda: (hangs and never.wait()) or torch.zeros(3), 8)
    never.set()


def test_no_probe_runs_while_a_peer_is_busy_with_another(threads, monkeypatch):
    """The drafter takes longer to build its end of the link than any probe may last."""
    monkeypatch.setattr(rendezvous, "PROBE_SECONDS", 2)
    build = rendezvous._link
    monkeypatch.setattr(rendezvous, "_link", lambda *call: time.sleep(3 * call[2]) or build(*call))
    host, topology = Host(LOOPBACK), Topology(2, True, CPU, CPU, timeout=60)
    guests = [threads.submit(join, host.rendezvous, rank, LOOPBACK, topology) for rank in (1, None)]
    all_connections = [host.connect_peers(topology), *(guest.result() for guest in guests)]
    assert all_connections[0].link and all_connections[1].group.size == 2
    for connections in all_connections:
        connections.close()
