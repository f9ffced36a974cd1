"""Takes requests in, gets their grammars compiled, and ends those that fail or are aborted."""

import asyncio
import functools
import time
from collections import abc

from draftwood.cluster.grammar.store import GrammarStore
from draftwood.cluster.observability.metrics import Metrics
from draftwood.cluster.requests.input_processor import InputProcessor
from draftwood.cluster.requests.outbox import OpenRequest, Outbox
from draftwood.cluster.requests.prompt_reports import first_report, scored_tokens
from draftwood.cluster.requests.sequence import NOT_A_NUMBER, Sequence
from draftwood.cluster.scheduling.entry import Entry
from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.core.config import EngineConfig
from draftwood.core.errors import QueueFullError, RequestError
from draftwood.core.messages.client import PromptReport
from draftwood.core.messages.step import PromptScores
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Delta
from draftwood.text.grammar.backends.base import Grammar

_Opened = tuple[list[Sequence], int, PromptReport | None]  # With the seed that they use.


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

    async def submit(self, client: str, requests: abc.Sequence[Request]) -> None:
        """Queues all of these, or none."""
        arrival, choices = time.monotonic(), sum(request.params.n for request in requests)
        self._require_room(choices)  # Before the work of tokenizing them, and again after.
        opened = await asyncio.to_thread(self._open_all, requests, choices)
        constraints = (sequences[0].constraint for sequences, *_ in opened)
        if self._config.grammar_backend == "none" and (found := next(filter(None, constraints), None)):
            problem = "This engine takes no constraints: it was started with --grammar-backend none."
            raise RequestError(problem, found.origin)
        self._require_room(choices)
        for request, (sequences, seed, report) in zip(requests, opened, strict=True):
            entries = [self._scheduler.add(sequence) for sequence in sequences]
            for entry in entries:
                self._metrics.arrived(entry, arrival)
            self.outbox.open(
                OpenRequest(client, request.id, request.stream, seed, entries, request.tenant, request.names)
            )
            if report:
                self.outbox.report(client, report)
            for entry in entries:
                if entry.sequence.constraint and entry.id in self._scheduler.compiling:
                    self.grammars.request(
                        entry.sequence.constraint, entry.id, functools.partial(self._constrain, entry)
                    )
        self.arrived.set()

    def deliver(self, entry: Entry, delta: Delta) -> None:
        if trouble := entry.sequence.fault or entry.sequence.problem:
            self.refuse(entry, trouble, is_fault=entry.sequence.fault is not None)
            return
        if delta.finish_reason and not delta.token_ids:  # The metrics of a step count only what has tokens.
            self._metrics.ended(entry, delta.finish_reason)
        self.outbox.deliver(entry, delta)

    def deliver_scores(self, entry: Entry, scores: PromptScores) -> None:
        if scored := scored_tokens(scores, self._inputs.tokenizer):
            self.outbox.deliver_scores(entry, scored)
        else:
            self.refuse(entry, NOT_A_NUMBER, is_fault=True)

    def refuse(self, entry: Entry, problem: str, *, is_fault: bool = False) -> None:
        self._metrics.ended(entry, "failed" if is_fault else "refused")
        self.outbox.refuse(entry, problem, is_fault=is_fault)

    def _open_all(self, requests: abc.Sequence[Request], choices: int) -> list[_Opened]:
        """The prompts of a call share a prediction, which is tokenized once."""
        encode = functools.cache(lambda text: self._inputs.encode_prediction(text, choices, self.context_length))
        return [self._open(request, encode(request.params.prediction)) for request in requests]

    def _open(self, request: Request, prediction: bytes) -> _Opened:
        sequences, seed = self._inputs.open(request, self.context_length, prediction)
        return sequences, seed, first_report(request, sequences[0].tokens, self._inputs.tokenizer)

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
