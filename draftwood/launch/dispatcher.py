"""A client's side of the controller: submits requests, and hands each event to whoever waits for it."""

import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from draftwood.cluster.head import Head
from draftwood.errors import DraftwoodError, EngineError, RequestError
from draftwood.messages import Failure, News, Notice, Refusal
from draftwood.requests import Delta, Request
from draftwood.workers.channel import connect

logger = logging.getLogger("draftwood")

_CONNECT_SECONDS = 30.0

Event = tuple[str, Delta] | DraftwoodError
Sink = Callable[[Event], object]


class Dispatcher:
    def __init__(self, head: Head) -> None:
        self._head, self._client = head, uuid.uuid4().hex
        self._sinks: dict[str, Sink] = {}
        self._error: DraftwoodError | None = None
        address, secret = head.call("invite", self._client).result()
        try:
            self._channel = connect(address, secret, _CONNECT_SECONDS)
            self._channel.receive()  # From here on, the controller knows this client.
        except OSError as error:
            raise EngineError(
                f"Cannot reach the controller at {address} ({error}); run on a node of its cluster."
            ) from None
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
        cause = "The controller is gone. It may have been killed, for instance for lack of memory; start a new engine."
        with contextlib.closing(self._channel), contextlib.suppress(OSError):
            while not isinstance(message := self._channel.receive(), Failure):
                self._hand_on(message)
            cause = message.message
        self.fail(EngineError(cause))

    def _hand_on(self, message: News | Notice | Refusal) -> None:
        if isinstance(message, Notice):
            logger.warning(message.message)
        elif isinstance(message, Refusal):
            if sink := self._sinks.pop(message.request_id, None):
                sink(RequestError(message.message))
        else:
            for request_id, delta in message.deltas:
                if sink := self._sinks.pop(request_id, None) if delta.result else self._sinks.get(request_id):
                    sink((request_id, delta))


def _pass_on_refusal(submission: Future[None], sink: Sink) -> None:
    if error := submission.exception():
        sink(error if isinstance(error, DraftwoodError) else EngineError(f"The request failed: {error!r}"))
