"""A client's side of the controller: submits requests, and hands each event to whoever waits for it."""

import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from draftwood.cluster.head import Head
from draftwood.errors import DraftwoodError, EngineError
from draftwood.requests import Delta, Request

logger = logging.getLogger("draftwood")

News = tuple[str, Delta] | DraftwoodError
Sink = Callable[[News], object]


class Dispatcher:
    def __init__(self, head: Head) -> None:
        self._head, self._client = head, uuid.uuid4().hex
        self._sinks: dict[str, Sink] = {}
        self._error: DraftwoodError | None = None
        threading.Thread(target=self._pump, name="draftwood-events", daemon=True).start()

    @contextlib.contextmanager
    def submitted(self, requests: Sequence[Request], sink: Sink) -> Iterator[None]:
        """The sink gets the requests' deltas or an error, on another thread. Leaving aborts what is unfinished."""
        self._sinks.update({request.id: sink for request in requests})
        submission: Future[None] | None = None
        try:
            if self._error:
                raise self._error
            submission = self._head.call("submit", self._client, requests)
            submission.add_done_callback(lambda done: _pass_on_refusal(done, sink))
            yield
        finally:
            unfinished = [request.id for request in requests if self._sinks.pop(request.id, None)]
            if submission and unfinished:  # Not before the submission has landed, or it would find nothing.
                submission.add_done_callback(lambda _: self._abort(unfinished))

    def fail(self, error: DraftwoodError) -> None:
        self._error = self._error or error
        for sink in set(self._sinks.copy().values()):
            sink(self._error)

    def _abort(self, request_ids: list[str]) -> None:
        with contextlib.suppress(EngineError):
            self._head.call("abort", request_ids)

    def _pump(self) -> None:
        try:
            while True:
                for event in self._head.call("fetch", self._client).result():
                    if isinstance(event, str):
                        logger.warning(event)
                    elif sink := self._sinks.pop(event[0], None) if event[1].result else self._sinks.get(event[0]):
                        sink(event)
        except DraftwoodError as error:
            self.fail(error)


def _pass_on_refusal(submission: Future[None], sink: Sink) -> None:
    if error := submission.exception():
        sink(error if isinstance(error, DraftwoodError) else EngineError(f"The request failed: {error!r}"))
