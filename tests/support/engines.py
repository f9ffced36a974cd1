import contextlib
import itertools
import logging
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

import draftwood
from draftwood.cluster import startup
from draftwood.cluster.executor import local, supervisor
from draftwood.cluster.speculation.budget import BudgetPolicy, DraftDecision
from draftwood.core.messages.lifecycle import Split
from draftwood.core.messages.step import Budget
from draftwood.kernels.group import Group
from draftwood.launch.cli.main import main
from draftwood.workers.distributed.channel import Channel
from draftwood.workers.distributed.connections import Connections


def start(model, *, drafter=None, edit=lambda resolved: resolved, **settings):
    """An engine for exact tests: float32, a fixed budget, no drafts or merged n-grams unless asked, and local at TP=1.

    tests/engine/test_defaults.py runs the product's own defaults.
    """
    defaults = {"dtype": "float32", "device": "cpu", "executor": "ray" if settings.get("tp_size", 1) > 1 else "local"}
    if "speculative_draft_model_path" not in settings:
        defaults["speculative_algorithm"] = "NONE"
    defaults["disable_ngram_merge"] = True
    resolve = startup.resolve

    def edited(*arguments):
        resolved = edit(resolve(*arguments))
        return replace(resolved, drafter=drafter) if drafter else resolved

    with mock.patch.object(startup, "resolve", edited):
        return draftwood.Engine(model=model, **defaults | {"speculative_fixed_budget": True} | settings)


class _ThreadGroup(Group):
    def __init__(self, rank, offers, barrier):
        self.rank, self.size, self._offers, self._barrier = rank, len(offers), offers, barrier

    def all_gather(self, tensor):
        self._offers[self.rank] = tensor
        self._barrier.wait(60)
        gathered = torch.stack(self._offers)
        self._barrier.wait(60)
        return gathered

    def all_reduce(self, tensor):
        return self.all_gather(tensor).sum(dim=0)


def on_threads(size, work):
    """The results of `work`, which takes a group, on each of so many ranks."""
    offers, barrier = [None] * size, threading.Barrier(size)
    with ThreadPoolExecutor(size) as ranks:
        return [*ranks.map(work, (_ThreadGroup(rank, offers, barrier) for rank in range(size)))]


def start_on_threads(model, tp_size, edit=lambda resolved: resolved, dcp_size=None, **settings):
    """Several ranks in this process, which saves the ten seconds that their own take to start."""

    def all_connections(resolved):
        wired, offers, barrier = wire(resolved), [None] * tp_size, threading.Barrier(tp_size)
        pairs = [[*map(Channel, socket.socketpair())] for _ in range(1, tp_size)]
        wired[0] = replace(wired[0], group=_ThreadGroup(0, offers, barrier), ranks=[near for near, _ in pairs])
        return wired | {n: Connections(_ThreadGroup(n, offers, barrier), [far]) for n, (_, far) in enumerate(pairs, 1)}

    def sharded(resolved):
        return replace(
            edit(resolved), config=replace(resolved.config, executor="ray", tp_size=tp_size, dcp_size=dcp_size)
        )

    wire = local._connect_workers
    with mock.patch.object(local, "_connect_workers", all_connections):
        return start(model, edit=sharded, **settings)


def split_among_one():
    """A lone rank then takes the way of a split cache, and its drafter that of a pool."""
    return mock.patch.object(supervisor, "choose_split", lambda *_: Split(True))


@contextlib.contextmanager
def random_budgets():
    """In place of the measured policy, which follows the clock: no drafts, a few rows' or all, at any price."""
    rng = random.Random(0)

    def decide(policy, load):
        nodes = rng.randint(1, policy._row_nodes)
        costs = rng.choice([(), ((1, 0.01), (nodes + 1, 0.02 * nodes))])
        decision = DraftDecision(Budget(nodes, policy._row_nodes, 0.02, costs, 1e-3, policy._modes[0].uses_model))
        return rng.choice([None, decision, decision, decision._replace(rows=1)])

    with mock.patch.object(BudgetPolicy, "decide", decide):
        yield


def run_command(*arguments):
    """The `draftwood` command in this process. Gives its status."""
    logging.getLogger("draftwood").setLevel(logging.NOTSET)  # An earlier engine has set its own.
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return main(list(map(str, arguments)))
    except SystemExit as exit:
        return exit.code
    finally:
        logging.getLogger("draftwood").handlers.clear()
        signal.signal(signal.SIGTERM, handler)


def step_clock():
    """Each step of training takes one second, so that its result does not depend on the machine's speed."""
    return mock.patch("draftwood.drafters.training.distillation.time", mock.Mock(monotonic=itertools.count().__next__))


def tokens_of(results):
    return [result.token_ids for result in results]


def accepted(results):
    return sum(result.speculation.accepted for result in results)


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def assert_drains(engine):
    """Nothing runs or waits, and every page is back."""
    stats = {}
    wait_until(lambda: stats.update(engine.stats()) or stats["running"] == stats["queued"] == 0)
    assert stats["free_pages"] == stats["total_pages"]


def processes_of(stats):
    """By rank, with the drafter as "drafter" and the controller as "controller"."""
    return {process["role"] if process["rank"] is None else process["rank"]: process for process in stats["processes"]}
