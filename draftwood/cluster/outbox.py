"""Open requests, and the events that wait for their clients to fetch them."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace

from draftwood.cluster.scheduler import Entry
from draftwood.errors import DraftwoodError
from draftwood.requests import Delta, Result

Event = tuple[str, Delta] | str  # A request's id with its news, or a warning for the client's log.


@dataclass(frozen=True, slots=True)
class Ticket:
    client: str
    request_id: str
    stream: bool
    seed: int
    entries: list[Entry]


class Outbox:
    """A client fetches all its events with one call, so a slow one gets larger batches and holds up nobody."""

    def __init__(self) -> None:
        self._by_request: dict[str, Ticket] = {}
        self._by_entry: dict[Entry, Ticket] = {}
        self._events: defaultdict[str, list[Event]] = defaultdict(list)
        self._signals: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self.error: DraftwoodError | None = None

    def open(self, ticket: Ticket) -> None:
        self._by_request[ticket.request_id] = ticket
        self._by_entry |= dict.fromkeys(ticket.entries, ticket)

    def close(self, request_id: str) -> list[Entry]:
        """Forget a request, and return its entries if it was still open."""
        ticket = self._by_request.pop(request_id, None)
        entries = ticket.entries if ticket else []
        for entry in entries:
            self._by_entry.pop(entry, None)
        return entries

    def deliver(self, entry: Entry, delta: Delta) -> None:
        ticket = self._by_entry[entry]
        if delta.finish_reason:
            del self._by_entry[entry]
            if not any(sibling in self._by_entry for sibling in ticket.entries):
                choices, first = [e.answer.choice() for e in self.close(ticket.request_id)], ticket.entries[0]
                result = Result(choices, first.answer.num_prompt_tokens, first.cached_tokens or 0, ticket.seed)
                delta = replace(delta, result=result)
        if ticket.stream or delta.result:
            self._post(ticket.client, (ticket.request_id, delta))

    def warn(self, message: str) -> None:
        for client in self._signals:
            self._post(client, message)

    def fail(self, error: DraftwoodError) -> None:
        """From now on, a client that has fetched its events gets this error."""
        self.error = self.error or error
        for signal in self._signals.values():
            signal.set()

    async def fetch(self, client: str) -> list[Event]:
        while client not in self._events:
            if self.error:
                raise self.error
            self._signals[client].clear()
            await self._signals[client].wait()
        return self._events.pop(client)

    def _post(self, client: str, event: Event) -> None:
        self._events[client].append(event)
        self._signals[client].set()
