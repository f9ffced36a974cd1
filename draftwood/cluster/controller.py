"""The head controller: an event loop that steps the workers, and answers callers in mid-step."""

import asyncio
import contextlib
import functools
import os
import socket
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Metric

from draftwood.cluster.budget import BudgetPolicy
from draftwood.cluster.capacity import size_cache
from draftwood.cluster.crew import Crew, Executor, Rank
from draftwood.cluster.grammars import GrammarStore
from draftwood.cluster.guide import Guide
from draftwood.cluster.intake import Intake
from draftwood.cluster.metrics import Metrics
from draftwood.cluster.outbox import Outbox, Ticket
from draftwood.cluster.pages import PagePool
from draftwood.cluster.scheduler import Entry, Scheduler
from draftwood.cluster.states import StatePool
from draftwood.config import PAGE_SIZE, EngineConfig
from draftwood.errors import DraftwoodError, EngineError, QueueFullError, RequestError
from draftwood.messages import Budget, Loaded, Notice
from draftwood.requests import Request
from draftwood.text.grammar.backends.base import Grammar
from draftwood.workers.blueprint import Blueprint
from draftwood.workers.channel import Address, Listener


class Controller:
    """Its public methods are what a client calls, directly or as those of a Ray actor."""

    _intake: Intake
    _grammars: GrammarStore
    _scheduler: Scheduler
    _workers: dict[Rank, Loaded]
    _context_length: int

    def __init__(self, blueprint: Blueprint, make_executor: Callable[[Blueprint], Executor]) -> None:
        self._blueprint, self._executor = blueprint, make_executor(blueprint)
        self._crew = Crew(blueprint.config.watchdog_timeout)
        self._outbox = Outbox(self._abort)
        self._metrics, self._is_ready = Metrics(), False
        self._clients: set[asyncio.Task[None]] = set()
        self._has_work = asyncio.Event()
        self._life: asyncio.Task[None] | None = None
        self._decode_timing = {"steps": 0, "seconds": 0.0, "pass_seconds": 0.0}

    async def start(self) -> list[str]:
        """Returns once the engine is ready, with the warnings that the user should see."""
        ready: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(ready))
        ends: list[asyncio.Future[Any]] = [ready, self._life]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        self._is_ready = True
        self._require_alive()
        return ready.result()

    async def loaded(self) -> float:
        """The share of its weights that the slowest rank has."""
        return min(self._crew.loaded.get(rank, 0.0) for rank in range(self._blueprint.config.tp_size))

    async def shutdown(self) -> None:
        if self._life:
            if not self._outbox.error:  # Otherwise it is already stopping its workers.
                self._life.cancel()
            await asyncio.wait([self._life])

    async def describe(self) -> EngineConfig:
        self._require_alive()
        return self._blueprint.config.without_secrets()

    async def invite(self, client: str) -> tuple[Address, bytes]:
        """Where a client connects to hear of its requests, and the secret that admits it."""
        self._require_alive()
        listener = Listener(self._executor.host)
        self._clients.add(task := asyncio.create_task(self._outbox.serve(client, listener)))
        task.add_done_callback(self._clients.discard)
        return listener.address, listener.secret

    async def submit(self, client: str, requests: Sequence[Request]) -> None:
        """Queue all of these, or none."""
        self._require_alive()
        arrival, choices = time.monotonic(), sum(request.params.n for request in requests)
        self._require_room(choices)  # Before the work of opening them, and again after.
        opened = await asyncio.to_thread(lambda: [self._intake.open(r, self._context_length) for r in requests])
        config, scheduler = self._blueprint.config, self._scheduler
        constraints = (answers[0].constraint for answers, _ in opened)
        if config.grammar_backend == "none" and (found := next(filter(None, constraints), None)):
            raise RequestError(
                "This engine takes no constraints: it was started with --grammar-backend none.", found.origin
            )
        self._require_room(choices)
        for request, (answers, seed) in zip(requests, opened, strict=True):
            entries = [scheduler.add(answer) for answer in answers]
            for entry in entries:
                self._metrics.arrived(entry, arrival)
            self._outbox.open(Ticket(client, request.id, request.stream, seed, entries))
            for entry in entries:
                if entry.answer.constraint and entry.id in scheduler.compiling:
                    self._grammars.request(entry.answer.constraint, entry.id, functools.partial(self._constrain, entry))
        self._has_work.set()

    async def abort(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._outbox.abort(request_id)

    async def set_speculation(self, changes: dict[str, Any]) -> None:
        self._require_alive()
        policy = self._scheduler.policy
        policy.enabled = changes.get("enabled", policy.enabled)
        policy.batch_threshold = changes.get("disable_batch_threshold", policy.batch_threshold)

    async def flush_cache(self) -> int:
        self._require_alive()
        return self._scheduler.pool.flush()

    async def metrics(self) -> list[Metric]:
        return self._metrics.collect(await self.stats())

    async def stats(self) -> dict[str, Any]:
        self._require_alive()
        scheduler, budget = self._scheduler, self._scheduler.decide_budget()
        me = {"role": "controller", "rank": None, "pid": os.getpid(), "node": socket.gethostname(), "device": "cpu"}
        processes: list[dict[str, Any]] = [me]
        for rank, worker in sorted(self._workers.items(), key=lambda item: (item[0] is None, item[0])):
            facts = ("pid", "node", "device", "kernels", "weight_bytes")
            role = "drafter" if rank is None else "verifier"
            processes.append(
                {"role": role, "rank": rank, "cache_bytes_per_token": worker.costs.token}
                | {"notes": list(self._notes[rank])}
                | {name: getattr(worker, name) for name in facts}
            )
        return {
            "running": len(scheduler.running),
            "queued": len(scheduler.waiting) + len(scheduler.compiling),
            "free_pages": scheduler.pool.free,
            "total_pages": scheduler.pool.total,
            "touched_pages": scheduler.pool.touched,
            "context_length": self._context_length,
            "preemptions": scheduler.preemptions,
            "node_budget": budget.nodes if isinstance(budget, Budget) else 0,
            "drafting": "on" if isinstance(budget, Budget) else budget,
            "grammars": self._grammars.stats(),
            "decode_timing": dict(self._decode_timing),
            "processes": [process | {"restarts": 0} for process in processes],
        }

    def _require_room(self, choices: int) -> None:
        config, scheduler = self._blueprint.config, self._scheduler
        if config.max_queued_requests is None:
            return
        places = config.max_running_requests + config.max_queued_requests
        if choices > places:
            raise RequestError(
                f"The prompts times n are {choices} choices, and the engine takes {places} at once.", "n"
            )
        if len(scheduler.running) + len(scheduler.waiting) + len(scheduler.compiling) + choices > places:
            raise QueueFullError(
                f"Over {config.max_queued_requests} requests would wait; try later, or raise --max-queued-requests."
            )

    def _refuse(self, entry: Entry, problem: str) -> None:
        self._metrics.ended(entry, "refused")
        self._outbox.refuse(entry, problem)

    def _constrain(self, entry: Entry, found: Grammar | str) -> None:
        if not isinstance(found, str):
            with entry.answer.taking_the_blame():
                entry.answer.constrain(found, self._grammars.lexicon)
        if problem := found if isinstance(found, str) else entry.answer.problem:
            self._refuse(entry, problem)
        else:
            self._scheduler.grammar_arrived(entry)
            self._has_work.set()

    def _abort(self, entry: Entry) -> None:
        self._metrics.ended(entry, "aborted")
        self._grammars.withdraw(entry.id)
        self._scheduler.abort(entry)

    def _require_alive(self) -> None:
        if self._outbox.error:
            raise self._outbox.error
        if not self._is_ready:
            raise EngineError("The engine is still loading; try again once it is ready.")

    async def _live(self, ready: asyncio.Future[list[str]]) -> None:
        """Whatever ends the engine, every caller hears the cause and the workers are stopped."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._crew.watch())
                ready.set_result(await self._load())
                async with contextlib.aclosing(self._grammars):
                    while True:
                        await self._step()
        except ExceptionGroup as errors:
            cause = errors.exceptions[0]
            if not isinstance(cause, DraftwoodError):
                cause = EngineError("The controller failed:\n" + "".join(traceback.format_exception(cause)))
            self._outbox.fail(cause)
        finally:
            self._outbox.fail(EngineError("The engine was shut down."))
            self._crew.close()
            await self._executor.stop()

    async def _load(self) -> list[str]:
        blueprint, config = self._blueprint, self._blueprint.config
        connections, self._intake = await asyncio.gather(self._executor.start(), asyncio.to_thread(Intake, blueprint))
        vocab_size = blueprint.target.architecture.vocab_size
        self._grammars = GrammarStore(config, self._intake.tokenizer, vocab_size, self._metrics.compiles.observe)
        await self._crew.attach(connections)
        self._workers = await self._crew.collect()
        size = size_cache(blueprint, self._workers.values())
        self._crew.broadcast(size)
        self._notes = {rank: ready.notes for rank, ready in (await self._crew.collect()).items()}

        pool = PagePool(size.num_pages, share_prefixes=not config.disable_radix_cache)
        states = StatePool(size.num_states, not config.disable_radix_cache) if size.num_states else None
        self._scheduler = Scheduler(
            pool, BudgetPolicy(blueprint), config.max_running_requests, blueprint.prefill_size, states
        )
        self._crew.on_drafter_lost = self._lose_drafter
        self._context_length = min(blueprint.context_length, size.num_pages * PAGE_SIZE)
        warnings = sorted({warning for worker in self._workers.values() for warning in worker.warnings})
        if self._context_length < blueprint.context_length:
            warnings.append(
                f"The cache holds {self._context_length} tokens, so that is the context length and not "
                f"{blueprint.context_length}. `draftwood plan` with the same settings says what would fit."
            )
        if states and states.free < config.max_running_requests:
            warnings.append(f"The cache holds {states.free} recurrent states, so no more requests run at once.")
        return warnings

    async def _step(self) -> None:
        scheduler = self._scheduler
        while not (scheduler.running or scheduler.waiting):
            self._has_work.clear()
            with self._metrics.idling():
                await self._has_work.wait()
        began = time.perf_counter()
        plan = scheduler.plan()
        self._metrics.planned(plan, scheduler.running)
        only_decodes = all(entry.decodes for entry in scheduler.running.values())
        outcome = await self._crew.run(plan, Guide(plan, scheduler.running, self._blueprint.config))
        deltas = scheduler.commit(plan, outcome)
        self._metrics.stepped(outcome, deltas)
        for entry, delta in deltas:
            if entry.answer.problem:
                self._refuse(entry, entry.answer.problem)
            else:
                self._outbox.deliver(entry, delta)
        if only_decodes:
            self._decode_timing["steps"] += 1
            self._decode_timing["seconds"] += time.perf_counter() - began
            self._decode_timing["pass_seconds"] += outcome.pass_seconds
        if self._metrics.status_is_due:
            self._outbox.notify(Notice(self._metrics.status(await self.stats()), is_status=True))

    def _lose_drafter(self, explanation: str) -> None:
        self._scheduler.policy.drafter_failure = "drafter lost"
        self._outbox.notify(Notice(f"{explanation} Requests go on without drafts."))
