"""A client's side of the controller: submits requests, and hands each event to whoever waits for it."""

import asyncio
import contextlib
import copy
import logging
import queue
import threading
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from draftwood.cluster.head import Head
from draftwood.core.errors import DraftwoodError, EngineError, GenerationError, RequestError, blaming_prompt
from draftwood.core.messages.client import Closed, Deltas, Notice, PromptReport, Refusal
from draftwood.core.messages.lifecycle import Failure
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Delta, Echo, Logprob, PromptLogprobs, Result, ScoredTokens
from draftwood.core.version import __version__
from draftwood.workers.distributed.channel import connect

logger = logging.getLogger("draftwood")
status_logger = logging.getLogger("draftwood.status")

_CONNECT_SECONDS = 30.0

Event = tuple[str, Delta] | PromptReport | Refusal | DraftwoodError
Sink = Callable[[Event], object]
Closings = list[Future[Closed | None]]  # `None` for a request that the engine never took, or was lost with.


class Dispatcher:
    def __init__(self, head: Head) -> None:
        self.head, self._client = head, uuid.uuid4().hex
        self._sinks: dict[str, Sink] = {}
        self._closings: dict[str, Future[Closed | None]] = {}
        self.error: DraftwoodError | None = None
        self._their_version = head.call("version").result()
        if self._their_version != __version__:
            raise _other_version(self._their_version)
        address, secret = head.call("invite", self._client).result()
        try:
            self._channel = connect(address, secret, _CONNECT_SECONDS)
            self._channel.receive()  # From here on, the controller knows this client.
        except OSError as error:
            raise EngineError(
                f"Cannot reach the controller at {address} ({error}); run on a node of its cluster."
            ) from None
        except ValueError:
            raise _other_version(self._their_version) from None
        threading.Thread(target=self._pump, name="draftwood-events", daemon=True).start()

    def run(self, requests: Sequence[Request], *, waits: bool = False) -> Generator[tuple[int, Delta], None, None]:
        """The deltas, each with its request's place. Leaving the loop aborts what is unfinished.

        With `waits`, a full queue delays the requests, where it would refuse them.
        """
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        progress = _Progress(requests)
        with self._submitted(requests, inbox.put, waits, None):
            while progress.unfinished:
                if news := progress.take(inbox.get()):
                    yield news

    async def arun(
        self, requests: Sequence[Request], *, waits: bool = False, closings: Closings | None = None
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """`closings` gets a future for each request, which is settled however that ends."""
        loop, inbox, progress = asyncio.get_running_loop(), asyncio.Queue[Event](), _Progress(requests)

        def sink(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, event)

        with self._submitted(requests, sink, waits, closings):
            while progress.unfinished:
                if news := progress.take(await inbox.get()):
                    yield news

    def complete(self, requests: Sequence[Request], *, waits: bool = False) -> list[Result]:
        return _results(dict(self.run(requests, waits=waits)))

    async def acomplete(
        self, requests: Sequence[Request], *, waits: bool = False, closings: Closings | None = None
    ) -> list[Result]:
        return _results({place: delta async for place, delta in self.arun(requests, waits=waits, closings=closings)})

    def close(self) -> None:
        """Hang up. The controller aborts this client's requests."""
        self.fail(EngineError("The handle was closed."))
        self._channel.hang_up()

    @contextlib.contextmanager
    def _submitted(
        self, requests: Sequence[Request], sink: Sink, waits: bool, closings: Closings | None
    ) -> Iterator[None]:
        """The sink gets the requests' deltas or an error, on another thread. Leaving aborts what is unfinished."""
        self._sinks.update({request.id: sink for request in requests})
        submission: Future[None] | None = None
        if closings is not None:
            closings += [self._closings.setdefault(request.id, Future()) for request in requests]

        def pass_on_refusal(done: Future[None]) -> None:
            if error := done.exception():
                self._give_up(request.id for request in requests)
                sink(error if isinstance(error, DraftwoodError) else EngineError(f"The request failed: {error!r}"))

        try:
            if self.error:
                raise copy.copy(self.error)
            submission = self.head.call("submit", self._client, requests, waits)
            submission.add_done_callback(pass_on_refusal)
            yield
        finally:
            unfinished = [request.id for request in requests if self._sinks.pop(request.id, None)]
            if submission is None:
                self._give_up(unfinished)
            elif unfinished:  # Not before the submission has landed, or it would find nothing.
                submission.add_done_callback(lambda _: self._abort(unfinished))

    def fail(self, error: DraftwoodError) -> None:
        self.error = self.error or error
        for sink in set(self._sinks.copy().values()):
            sink(self.error)
        self._give_up(self._closings.copy())

    def _give_up(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if closing := self._closings.pop(request_id, None):
                closing.set_result(None)

    def _abort(self, request_ids: list[str]) -> None:
        with contextlib.suppress(EngineError):
            self.head.call("abort", request_ids)

    def _pump(self) -> None:
        error = EngineError(
            "The controller is gone. It may have been killed, for instance for lack of memory; start a new engine. "
            "It also hangs up on a process that has long stopped reading."
        )
        try:
            with contextlib.closing(self._channel), contextlib.suppress(OSError):
                while not isinstance(message := self._channel.receive(), Failure):
                    self._hand_on(message)
                error = EngineError(message.message)
        except Exception:  # Whatever it could not read, nobody else would wake its callers.
            error = _other_version(self._their_version)
        self.fail(error)

    def _hand_on(self, message: Closed | Deltas | Notice | PromptReport | Refusal) -> None:
        if isinstance(message, Notice):
            (status_logger.info if message.is_status else logger.warning)(message.message)
        elif isinstance(message, Closed):
            if closing := self._closings.pop(message.request_id, None):
                closing.set_result(message)
        elif isinstance(message, PromptReport):
            if sink := self._sinks.get(message.request_id):
                sink(message)
        elif isinstance(message, Refusal):
            if sink := self._sinks.pop(message.request_id, None):
                sink(message)
        else:
            for request_id, delta in message.deltas:
                if sink := self._sinks.pop(request_id, None) if delta.result else self._sinks.get(request_id):
                    sink((request_id, delta))


@dataclass
class _Prompt:
    """What has been reported of one."""

    echo: Echo | None
    parts: list[ScoredTokens] = field(default_factory=list)
    begun: set[int] = field(default_factory=set)  # Choices that have had a delta.

    def add_to(self, delta: Delta) -> Delta:
        if delta.index in self.begun and not delta.result:
            return delta
        logprobs = PromptLogprobs(tuple(self.parts)) if self.parts else None
        if delta.result:
            delta = replace(delta, result=replace(delta.result, prompt_logprobs=logprobs, echo=self.echo))
        if delta.index not in self.begun:
            self.begun.add(delta.index)
            delta = replace(delta, prompt_logprobs=logprobs, echo=self.echo)
        return delta


class _Progress:
    """Of some requests. Logprobs come a step at a time, and it puts them into the results."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.unfinished = {request.id: place for place, request in enumerate(requests)}
        self._count = len(requests)
        self._logprobs: dict[tuple[str, int], list[Logprob]] = {}
        self._prompts: dict[str, _Prompt] = {}

    def take(self, event: Event) -> tuple[int, Delta] | None:
        if isinstance(event, DraftwoodError):
            raise copy.copy(event)  # Many callers may get the same error.
        if isinstance(event, Refusal):
            with blaming_prompt(self.unfinished[event.request_id], self._count):
                raise GenerationError(event.message) if event.is_fault else RequestError(event.message, event.field)
        if isinstance(event, PromptReport):
            self._prompts.setdefault(event.request_id, _Prompt(event.echo)).parts += filter(None, [event.scored])
            return None
        request_id, delta = event
        if prompt := self._prompts.get(request_id):
            delta = prompt.add_to(delta)
        if delta.logprobs:
            self._logprobs.setdefault((request_id, delta.index), []).extend(delta.logprobs)
        if (result := delta.result) is None:
            return self.unfinished[request_id], delta
        choices = [
            replace(each, logprobs=self._logprobs.pop((request_id, each.index), None)) for each in result.choices
        ]
        return self.unfinished.pop(request_id), replace(delta, result=replace(result, choices=choices))


def _other_version(theirs: str) -> EngineError:
    return EngineError(
        f"This process has Draftwood {__version__}, and cannot read the messages of the engine, which has {theirs}; "
        "install the same build in both places."
    )


def _results(last_deltas: dict[int, Delta]) -> list[Result]:
    return [delta.result for _, delta in sorted(last_deltas.items()) if delta.result]
