"""Takes requests in, gets their grammars compiled, and ends those that fail or are aborted."""

import asyncio
import functools
import time
from collections import abc

from draftwood.cluster.grammar.store import GrammarStore
from draftwood.cluster.observability.clock import RequestClock
from draftwood.cluster.observability.metrics import Metrics
from draftwood.cluster.requests.input_processor import InputProcessor
from draftwood.cluster.requests.outbox import OpenRequest, Outbox
from draftwood.cluster.requests.prompt_reports import first_report, scored_tokens
from draftwood.cluster.requests.sequence import NOT_A_NUMBER, Sequence
from draftwood.cluster.scheduling.entry import Entry
from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.cluster.scheduling.waiting import WaitingQueue
from draftwood.core.config import EngineConfig
from draftwood.core.errors import QueueFullError, RequestError, blaming_prompt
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
        self._held = WaitingQueue()  # Outside the queue, until it has room.
        self._released: list[Entry] = []  # Those from there that are in the queue.

    @property
    def queued(self) -> int:
        return self._scheduler.queued + len(self._held)

    async def submit(self, client: str, requests: abc.Sequence[Request], waits: bool) -> None:
        """Takes all of these, or none. With `waits`, a full queue holds them back and does not refuse them."""
        arrival, choices = time.monotonic(), sum(request.params.n for request in requests)
        is_held = waits and self._config.max_queued_requests is not None
        self._require_room(0 if is_held else choices)  # Before the work of tokenizing them, and again after.
        opened = await asyncio.to_thread(self._open_all, requests, choices)
        self._require_room(0 if is_held else choices)
        for request, (sequences, seed, report) in zip(requests, opened, strict=True):
            entries, clock = [*map(self._scheduler.entry_for, sequences)], RequestClock(arrival)
            for entry in entries:
                self._metrics.arrived(entry, clock)
                entry.take_turn(entry.id)
                self._held.add(entry)
            self.outbox.open(
                OpenRequest(client, request.id, request.stream, seed, entries, clock, request.tenant, request.names)
            )
            if report:
                self.outbox.report(client, report)
            for entry in () if is_held else entries:
                if entry in self._held:  # Unless its request has ended already.
                    self._release(entry)
        self.release_held()
        self.arrived.set()

    def release_held(self) -> None:
        """Into half of the queue at most, which leaves the rest to the callers who would be refused."""
        if not self._held:
            return
        scheduler, most = self._scheduler, self._config.max_queued_requests or 0
        slots = self._config.max_running_requests - len(scheduler.running)
        self._released = [
            each for each in self._released if each in scheduler.waiting or each.id in scheduler.compiling
        ]
        while self._held and scheduler.queued < slots + most:
            entry = self._held.first()
            if sum(each.priority <= entry.priority for each in self._released) >= slots + max(most // 2, 1):
                return
            self._released.append(entry)
            self._release(entry)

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
        """A prediction that several prompts share is tokenized once."""
        encode = functools.cache(lambda text: self._inputs.encode_prediction(text, choices, self.context_length))
        opened = []
        for index, request in enumerate(requests):
            with blaming_prompt(index, len(requests)):
                opened.append(self._open(request, encode(request.params.prediction)))
        return opened

    def _open(self, request: Request, prediction: bytes) -> _Opened:
        sequences, seed = self._inputs.open(request, self.context_length, prediction)
        if self._config.grammar_backend == "none" and (constraint := sequences[0].constraint):
            problem = "This engine takes no constraints: it was started with --grammar-backend none."
            raise RequestError(problem, constraint.origin)
        return sequences, seed, first_report(request, sequences[0].tokens, self._inputs.tokenizer)

    def _require_room(self, choices: int) -> None:
        if (most := self._config.max_queued_requests) is None or not choices:
            return
        if choices > (places := self._config.max_running_requests + most):
            raise RequestError(
                f"The prompts times n are {choices} choices, and the engine takes {places} at once.", "n"
            )
        if len(self._scheduler.running) + self._scheduler.queued + choices > places:
            raise QueueFullError(f"Over {most} requests would wait; try later, or raise --max-queued-requests.")

    def _release(self, entry: Entry) -> None:
        self._held.discard(entry)
        self._scheduler.add(entry)
        if constraint := entry.sequence.constraint:
            self.grammars.request(constraint, entry.id, functools.partial(self._constrain, entry))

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
        self._held.discard(entry)
        self._scheduler.abort(entry)
        if self._held:  # An idle loop would not release the next.
            self.arrived.set()
