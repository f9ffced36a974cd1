"""Open requests, and the sockets on which their clients hear of them."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from draftwood.cluster.observability.clock import RequestClock
from draftwood.cluster.scheduling.entry import Entry
from draftwood.core.errors import DraftwoodError
from draftwood.core.messages.client import Closed, Deltas, Notice, PromptReport, Refusal
from draftwood.core.messages.lifecycle import Failure, Ready
from draftwood.core.requests.outputs import Delta, Result, ScoredTokens, Speculation, Timings
from draftwood.workers.distributed.channel import Listener, frame, post

_CONNECT_SECONDS = 60.0
MOST_UNREAD_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class OpenRequest:
    client: str
    request_id: str
    stream: bool
    seed: int
    entries: list[Entry]
    clock: RequestClock
    tenant: str = ""
    names: tuple[str, ...] = ()


class Outbox:
    """Writing never waits, so a slow client holds up nobody. One that has stopped reading is dropped in the end."""

    def __init__(self, abort: Callable[[Entry], None], count: Callable[[Closed], None]) -> None:
        self._abort, self._count = abort, count
        self._by_request: dict[str, OpenRequest] = {}
        self._by_entry: dict[Entry, OpenRequest] = {}
        self._clients: dict[str, asyncio.StreamWriter] = {}
        self._unsent: defaultdict[str, list[tuple[str, Delta]]] = defaultdict(list)
        self.error: DraftwoodError | None = None

    async def serve(self, client: str, listener: Listener) -> None:
        """Admit a client, and abort its requests once it is gone."""
        with contextlib.suppress(OSError):
            with contextlib.closing(listener):
                channel = await asyncio.to_thread(listener.accept, _CONNECT_SECONDS)
            reader, writer = await asyncio.open_connection(sock=channel.socket)
            self._clients[client] = writer
            with contextlib.closing(writer):
                post(writer, frame(Ready()))
                if not self.error:
                    await reader.read(1)
        self._clients.pop(client, None)
        for request in [request for request in self._by_request.values() if request.client == client]:
            self.abort(request.request_id)

    def open(self, request: OpenRequest) -> None:
        self._by_request[request.request_id] = request
        self._by_entry |= dict.fromkeys(request.entries, request)
        if request.client not in self._clients:
            self.abort(request.request_id)

    def abort(self, request_id: str) -> None:
        if request := self._by_request.get(request_id):
            self._close(request)
            for entry in request.entries:
                if self._by_entry.pop(entry, None):
                    self._abort(entry)

    def abort_named(self, tenant: str, name: str | None) -> int:
        """Those of a tenant's requests that have this name, or any name. Their callers get an error."""
        named = (each for each in self._by_request.values() if each.tenant == tenant and each.names)
        found = [each for each in named if name is None or name in each.names]
        self._flush()
        for request in found:
            self.abort(request.request_id)
            self._write(request.client, Refusal(request.request_id, "The request was aborted.", None, False))
        return len(found)

    def refuse(self, entry: Entry, problem: str, *, is_fault: bool = False) -> None:
        """End its whole request with an error, after the deltas so far."""
        if request := self._by_entry.get(entry):
            self.abort(request.request_id)
            self._flush()
            field = entry.sequence.constraint.origin if entry.sequence.constraint else None
            self._write(request.client, Refusal(request.request_id, problem, field, is_fault))

    def deliver(self, entry: Entry, delta: Delta) -> None:
        if (request := self._by_entry.get(entry)) is None:
            return  # Refused for another of its choices in the same step.
        first, result = request.entries[0], None
        prompt_tokens, cached_tokens = first.sequence.num_prompt_tokens, first.cached_tokens or 0
        if delta.finish_reason:
            del self._by_entry[entry]
            if not any(sibling in self._by_entry for sibling in request.entries):
                choices = [sibling.sequence.choice() for sibling in request.entries]
                result = Result(choices, prompt_tokens, cached_tokens, request.seed, timings=self._close(request))
        if request.stream or result or delta.logprobs:
            delta = replace(delta, result=result, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
            if not self._unsent:  # Sent at the loop's next turn, once the next plan is on its way.
                asyncio.get_running_loop().call_soon(self._flush)
            self._unsent[request.client].append((request.request_id, delta))

    def report(self, client: str, report: PromptReport) -> None:
        self._write(client, report)

    def deliver_scores(self, entry: Entry, scored: ScoredTokens) -> None:
        if request := self._by_entry.get(entry):
            self.report(request.client, PromptReport(request.request_id, None, scored))

    def notify(self, notice: Notice) -> None:
        for client in self._clients:
            self._write(client, notice)

    def fail(self, error: DraftwoodError) -> None:
        """Tell every client, and hang up."""
        self.error = self.error or error
        self._flush()
        while self._clients:
            _, writer = self._clients.popitem()
            post(writer, frame(Failure(str(self.error), is_config_error=False)))
            writer.close()

    def _close(self, request: OpenRequest) -> Timings:
        del self._by_request[request.request_id]
        entries = request.entries
        closed = Closed(
            request.request_id,
            entries[0].sequence.num_prompt_tokens,
            entries[0].cached_tokens or 0,
            sum(entry.sequence.generated for entry in entries),
            sum(entry.preemptions for entry in entries),
            sum((entry.sequence.speculation for entry in entries), Speculation()),
            request.clock.timings(),
        )
        self._count(closed)
        self._write(request.client, closed)
        return closed.timings

    def _flush(self) -> None:
        while self._unsent:
            client, deltas = self._unsent.popitem()
            self._write(client, Deltas(tuple(deltas)))

    def _write(self, client: str, message: Closed | Deltas | Notice | PromptReport | Refusal) -> None:
        if (writer := self._clients.get(client)) is None or writer.is_closing():
            return
        if writer.transport.get_write_buffer_size() > MOST_UNREAD_BYTES:
            writer.transport.abort()  # `serve` then aborts its requests.
        else:
            post(writer, frame(message))
