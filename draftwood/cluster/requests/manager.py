"""Takes requests in, gets their grammars compiled, and ends those that fail or are aborted."""

import asyncio
import functools
import time
from collections.abc import Sequence

from draftwood.cluster.grammar.store import GrammarStore
from draftwood.cluster.observability.metrics import Metrics
from draftwood.cluster.requests.input_processor import InputProcessor
from draftwood.cluster.requests.outbox import OpenRequest, Outbox
from draftwood.cluster.scheduling.entry import Entry
from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.core.config import EngineConfig
from draftwood.core.errors import QueueFullError, RequestError
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Delta
from draftwood.text.grammar.backends.base import Grammar


class RequestManager:
    def __init__(
        self,
        config: EngineConfig,
        inputs: InputProcessor,
        scheduler: Scheduler,
        grammars: GrammarStore,
        metrics: Metrics,
        outbox: Outbox,
        context_length: int,
    ) -> None:
        self._config, self._inputs, self._scheduler, self._metrics = config, inputs, scheduler, metrics
        self.grammars, self.context_length = grammars, context_length
        self.outbox, self.arrived = outbox, asyncio.Event()

    async def submit(self, client: str, requests: Sequence[Request]) -> None:
        """Queues all of these, or none."""
        arrival, choices = time.monotonic(), sum(request.params.n for request in requests)
        self._require_room(choices)  # Before the work of tokenizing them, and again after.
        opened = await asyncio.to_thread(lambda: [self._inputs.open(r, self.context_length) for r in requests])
        constraints = (sequences[0].constraint for sequences, _ in opened)
        if self._config.grammar_backend == "none" and (found := next(filter(None, constraints), None)):
            problem = "This engine takes no constraints: it was started with --grammar-backend none."
            raise RequestError(problem, found.origin)
        self._require_room(choices)
        for request, (sequences, seed) in zip(requests, opened, strict=True):
            entries = [self._scheduler.add(sequence) for sequence in sequences]
            for entry in entries:
                self._metrics.arrived(entry, arrival)
            self.outbox.open(
                OpenRequest(client, request.id, request.stream, seed, entries, request.tenant, request.names)
            )
            for entry in entries:
                if entry.sequence.constraint and entry.id in self._scheduler.compiling:
                    self.grammars.request(
                        entry.sequence.constraint, entry.id, functools.partial(self._constrain, entry)
                    )
        self.arrived.set()

    def deliver(self, entry: Entry, delta: Delta) -> None:
        if trouble := entry.sequence.fault or entry.sequence.problem:
            self.refuse(entry, trouble, is_fault=entry.sequence.fault is not None)
        else:
            self.outbox.deliver(entry, delta)

    def refuse(self, entry: Entry, problem: str, *, is_fault: bool = False) -> None:
        self._metrics.ended(entry, "failed" if is_fault else "refused")
        self.outbox.refuse(entry, problem, is_fault=is_fault)

    def _require_room(self, choices: int) -> None:
        if (most := self._config.max_queued_requests) is None:
            return
        if choices > (places := self._config.max_running_requests + most):
            raise RequestError(
                f"The prompts times n are {choices} choices, and the engine takes {places} at once.", "n"
            )
        if len(self._scheduler.running) + self._scheduler.queued + choices > places:
            raise QueueFullError(f"Over {most} requests would wait; try later, or raise --max-queued-requests.")

    def _constrain(self, entry: Entry, found: Grammar | str) -> None:
        if not isinstance(found, str):
            with entry.sequence.catching_grammar_errors():
                entry.sequence.constrain(found, self.grammars.lexicon)
        if problem := found if isinstance(found, str) else entry.sequence.problem:
            self.refuse(entry, problem)
        else:
            self._scheduler.grammar_arrived(entry)
            self.arrived.set()

    def abort(self, entry: Entry) -> None:
        self._metrics.ended(entry, "aborted")
        self.grammars.withdraw(entry.id)
        self._scheduler.abort(entry)
