"""The responses that `previous_response_id` can name. They are kept in memory, apart for each API key."""

import json
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any, Protocol

from draftwood.core.errors import RequestError
from draftwood.launch.protocol.responses.input_items import Item
from draftwood.launch.protocol.responses.response import ID_PREFIX
from draftwood.launch.serve.bodies import MAX_BODY_BYTES, MAX_BODY_VALUES, count_values, encode

MAX_STORED_BYTES = 512 << 20

_OVERHEAD = 256  # Python's own bytes for an entry, roughly.
_POINTER = 8
_REMEDY = "Send the conversation's items themselves as input."


class GoneError(RequestError):
    """A request names a response or an item that the store does not have."""


def not_found(what: str, identifier: str) -> str:
    return (
        f"{what} with id '{identifier:.100}' not found. It may have been deleted, dropped to make room, or lost in a "
        "restart, or made with store set to false or under another key."
    )


@dataclass(frozen=True, slots=True)
class Stored:
    body: bytes
    items: tuple[bytes, ...]  # The whole conversation, so that a response outlives those before it.
    inputs: int  # How many of those are not its own output.

    @property
    def size(self) -> int:
        return len(self.body) + _POINTER * len(self.items) + _OVERHEAD


class _Shelf:
    """One key's responses, the least recently used first. They share the items that they have in common."""

    def __init__(self) -> None:
        self.responses: OrderedDict[str, Stored] = OrderedDict()
        self.size = 0
        self._items: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def add(self, response_id: str, body: bytes, items: list[bytes], inputs: int) -> None:
        self.size += sum(len(item) + _OVERHEAD for item in {*items} if item not in self._items)
        stored = Stored(body, tuple(self._items.setdefault(item, item) for item in items), inputs)
        self._uses.update(stored.items)
        self.responses[response_id] = stored
        self.size += stored.size

    def remove(self, response_id: str) -> None:
        stored = self.responses.pop(response_id)
        self.size -= stored.size
        for item in stored.items:
            self._uses[item] -= 1
            if not self._uses[item]:
                del self._uses[item], self._items[item]
                self.size -= len(item) + _OVERHEAD


class Responses(Protocol):
    """A store, here or in another process. Its methods may block."""

    def put(self, tenant: str, inputs: list[Item], response: dict[str, Any]) -> None: ...

    def body(self, tenant: str, response_id: str) -> bytes | None: ...

    def conversation(self, tenant: str, response_id: str) -> tuple[bytes, ...] | None: ...

    def output(self, tenant: str, response_id: str, index: str) -> bytes | None: ...

    def delete(self, tenant: str, response_id: str) -> bool: ...


class ResponseStore:
    """When it is full, the key that holds the most gives way, so a busy caller cannot push out a quiet one."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._shelves: defaultdict[str, _Shelf] = defaultdict(_Shelf)

    @property
    def size(self) -> int:
        return sum(shelf.size for shelf in self._shelves.values())

    def put(self, tenant: str, inputs: list[Item], response: dict[str, Any]) -> None:
        """Logprobs are left out, since they can be a thousand times the size of their text."""
        outputs = [*map(_without_logprobs, response["output"])]
        body, items = encode(response | {"output": outputs}), [*map(encode, inputs + outputs)]
        with self._lock:
            self._shelves[tenant].add(response["id"], body, items, len(inputs))
            while self.size > self._capacity:
                fullest = max(self._shelves.values(), key=lambda shelf: shelf.size)
                fullest.remove(next(iter(fullest.responses)))

    def get(self, tenant: str, response_id: str) -> Stored | None:
        with self._lock:
            responses = self._shelves[tenant].responses
            if response_id in responses:
                responses.move_to_end(response_id)
            return responses.get(response_id)

    def body(self, tenant: str, response_id: str) -> bytes | None:
        return stored.body if (stored := self.get(tenant, response_id)) else None

    def conversation(self, tenant: str, response_id: str) -> tuple[bytes, ...] | None:
        return stored.items if (stored := self.get(tenant, response_id)) else None

    def output(self, tenant: str, response_id: str, index: str) -> bytes | None:
        outputs = stored.items[stored.inputs :] if (stored := self.get(tenant, response_id)) else ()
        return {str(place): item for place, item in enumerate(outputs)}.get(index)

    def delete(self, tenant: str, response_id: str) -> bool:
        with self._lock:
            if is_there := response_id in self._shelves[tenant].responses:
                self._shelves[tenant].remove(response_id)
            return is_there


class Recall:
    """What one request takes from the store. That is bounded as a body is, or a few ids could stand for gigabytes."""

    def __init__(self, store: Responses, tenant: str) -> None:
        self._store, self._tenant, self._bytes, self._values = store, tenant, 0, 0

    def conversation(self, response_id: str) -> list[Item]:
        if (items := self._store.conversation(self._tenant, response_id)) is None:
            raise GoneError(f"{not_found('Previous response', response_id)} {_REMEDY}", "previous_response_id")
        return [*map(self._load, items)]

    def item(self, item_id: str) -> Item:
        match item_id.split("_", 2):
            case [_, digits, index] if output := self._store.output(self._tenant, ID_PREFIX + digits, index):
                if (item := self._load(output))["id"] == item_id:
                    return item
        raise GoneError(f"{not_found('Item', item_id)} {_REMEDY}", "input")

    def _load(self, item: bytes) -> Item:
        self._bytes, self._values = self._bytes + len(item), self._values + count_values(item)
        for count, limit, unit in (
            (self._bytes, MAX_BODY_BYTES, "bytes"),
            (self._values, MAX_BODY_VALUES, "JSON values"),
        ):
            if count > limit:
                raise RequestError(f"The stored items of this conversation exceed the limit of {limit:,} {unit}.")
        return json.loads(item)


def _without_logprobs(item: Item) -> Item:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
