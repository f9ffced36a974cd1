"""The deployment's request router, which runs in each of Serve's proxies and deployment handles.

Serve sends this module to them by value, so it imports nothing of Draftwood: a proxy may lack the package.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

HINT = "draftwood.hint"  # The key in a request's ASGI scope, since a router is not shown the body.

_BLOCK_BYTES, _MOST_DIGESTS = 256, 8192  # Of one request, which covers 2 MB.
_INDEXED = 1 << 18
_SHARED_FROM = 2  # Requests that have branched off at one place. A conversation passes each place once.


class Hint(NamedTuple):
    """It crosses processes as a plain tuple."""

    digests: Sequence[int] = ()  # Of ever longer prefixes of the request.
    tag: str = ""  # Of the replica that made its previous response.


class Status(NamedTuple):
    load: int
    capacity: int  # Of its batch.
    is_serving: bool = True


def digests_of(scope: bytes, parts: Iterable[bytes]) -> list[int]:
    """One for each block of each part, and for the part's end. Each stands for all that comes before it."""
    running, digests = hashlib.blake2b(scope, digest_size=7), []
    blocks = (part[start : start + _BLOCK_BYTES] for part in parts for start in range(0, len(part), _BLOCK_BYTES))
    for block in itertools.islice(blocks, _MOST_DIGESTS):
        running.update(block)
        digests.append(int.from_bytes(running.digest()))
    return digests


def tag_of(replica: str) -> str:
    return f"{zlib.crc32(replica.encode()):08x}"


@dataclass(slots=True)
class _Prefix:
    holders: tuple[str, ...] = ()
    branches: int = 0


class PrefixPolicy:
    """Remembers where prefixes went. It does not hear of evictions, which cost one miss and no more."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[int, _Prefix] = OrderedDict()  # The least recently used first.
        self._turns: dict[str, int] = {}
        self._clock = itertools.count(1)

    def rank(self, hint: Hint, replicas: Mapping[str, Status]) -> list[str]:
        """The best first. Equals take turns. It counts a branch at once, since a burst comes before any is accepted."""
        order = sorted(
            replicas, key=lambda name: (not replicas[name].is_serving, replicas[name].load, self._turns.get(name, 0))
        )
        length, prefix = self._longest(hint.digests, replicas)
        is_shared = prefix.branches >= _SHARED_FROM
        prefix.branches += length < len(hint.digests)
        if tagged := tuple(name for name in order if hint.tag and tag_of(name) == hint.tag):
            prefix, is_shared = _Prefix(tagged), False
        if holder := next((name for name in order if name in prefix.holders and replicas[name].is_serving), None):
            # A start that many share, such as a system prompt, is worth computing again wherever there is less to do.
            slack = 0 if is_shared else max(replicas[holder].capacity // 4, 2)
            if replicas[holder].load <= replicas[order[0]].load + slack:
                order.insert(0, order.pop(order.index(holder)))
        self._turns = {name: self._turns.get(name, 0) for name in order} | dict.fromkeys(order[:1], next(self._clock))
        return order

    def note_held(self, digests: Iterable[int], replica: str, live: Collection[str]) -> None:
        for digest in digests:
            prefix = self._prefixes.get(digest) or self._prefixes.setdefault(digest, _Prefix())
            self._prefixes.move_to_end(digest)
            if replica not in prefix.holders:
                prefix.holders = (*(name for name in prefix.holders if name in live), replica)
        while len(self._prefixes) > _INDEXED:
            self._prefixes.popitem(last=False)

    def _longest(self, digests: Sequence[int], live: Collection[str]) -> tuple[int, _Prefix]:
        for length in range(len(digests), 0, -1):
            if (prefix := self._prefixes.get(digests[length - 1])) and any(name in live for name in prefix.holders):
                return length, prefix
        return 0, _Prefix()


class PrefixRouter(RequestRouter):
    """Replicas report their latest prefixes, from which it learns what the other proxies have sent them."""

    queue_len_response_deadline_s = 1.0  # With Serve's 0.1, a replica that is merely busy would lose its conversation.

    def initialize_state(self, **_: Any) -> None:
        self._policy = PrefixPolicy()
        self._reports: dict[str, Any] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        await asyncio.sleep(0)  # So that the request before this one is sent, and counts.
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        reports = {name: (replica.routing_stats or {}).get("prefixes", ()) for name, replica in replicas.items()}
        for name, digests in reports.items():
            if digests is not self._reports.get(name):
                self._policy.note_held(digests, name, replicas)
        self._reports = reports
        statuses = {name: self._status(replica) for name, replica in replicas.items()}
        return [[replicas[name]] for name in self._policy.rank(_hint_of(pending_request), statuses)]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._policy.note_held(_hint_of(pending_request).digests, replica_id.unique_id, self._reports)

    def _status(self, replica: RunningReplica) -> Status:
        """Serve's own count is the more recent, but it forgets that after ten quiet seconds."""
        report, ongoing = replica.routing_stats or {}, self.replica_queue_len_cache.get(replica.replica_id)
        load = report.get("load", 0) if ongoing is None else ongoing
        return Status(load, report.get("capacity", 0), report.get("is_serving", True))


def _hint_of(request: PendingRequest | None) -> Hint:
    if request is None or not request.args:
        return Hint()
    if request.metadata.is_http_request:  # The proxy has just pickled this itself.
        return Hint(*pickle.loads(request.args[0]).asgi_scope.get(HINT, ()))
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # The replica will say what is wrong with it.
        prompt, salt = request.args[0], json.dumps(request.kwargs.get("cache_salt")).encode()
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return Hint(digests_of(salt, (json.dumps(message).encode() for message in prompt)))
        return Hint(digests_of(salt, [json.dumps(prompt).encode()])[:-1])
    return Hint()
