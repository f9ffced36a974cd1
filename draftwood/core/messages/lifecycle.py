"""The messages that start a worker, watch it and report its end."""

from collections.abc import Iterable, Sequence
from typing import Any

from draftwood.core.messages.base import Message, Record


class Hello(Message, frozen=True):
    """A worker's first message on any socket. The drafter has no rank."""

    rank: int | None
    life: str = ""  # Tells a process from the one that it replaces.


class Ping(Message, frozen=True):
    """A worker sends it back once it has done all that came before."""


class StoreCall(Message, frozen=True):
    method: str
    arguments: tuple[Any, ...]


class StoreReply(Message, frozen=True):
    value: Any


class CacheCosts(Record, frozen=True):
    """The bytes that a cache takes for each token, each tree node and each recurrent state."""

    token: int = 0
    node: int = 0
    state: int = 0

    @staticmethod
    def total(parts: Iterable["CacheCosts"]) -> "CacheCosts":
        return CacheCosts(*map(sum, zip(*((part.token, part.node, part.state) for part in parts), strict=True)))


class Downloading(Message, frozen=True):
    progress: str  # A sentence, which is empty once it is over.


class Loading(Message, frozen=True):
    share: float


class Barrier(Message, frozen=True):
    """The controller sends it back once every worker that is starting has sent it."""


class Loaded(Message, frozen=True):
    """A worker sends it once it holds its weights, and again once it has warmed up.

    Workers with the same `memory_id` draw on the same memory.
    """

    pid: int
    node: str
    device: str
    kernels: str
    weight_bytes: int
    costs: CacheCosts
    memory_id: str
    free_bytes: int
    total_bytes: int
    working_bytes: int | None = None  # What it needs beside its weights and its cache, if it has measured that.


class Split(Message, frozen=True):
    """The answer to the first `Loaded`: whether the cache is split along the sequence."""

    is_split: bool
    reason: str = ""  # For the log, if there was a choice.


class Allocate(Message, frozen=True):
    """The answer to the second."""

    num_pages: int  # Every page's number is below it.
    num_states: int
    shares: tuple[int, ...] = ()  # If the cache is split, the pages of each rank. Page p lies on rank p % ranks.
    draft_pages: int | None = None  # If the drafter has room for only so many of them.

    @staticmethod
    def dealt(shares: Sequence[int], draft_pages: int | None = None) -> "Allocate":
        return Allocate(max(shares) * len(shares), 0, tuple(shares), draft_pages)

    @property
    def total_pages(self) -> int:
        return sum(self.shares) or self.num_pages


class Retap(Message, frozen=True):
    """To rank 0, between two drafters: the next one reads these hidden states."""

    taps: tuple[int, ...]


class Ready(Message, frozen=True):
    notes: tuple[str, ...] = ()  # What a worker has measured of its kernels and its group.
    fallbacks: tuple[str, ...] = ()  # What runs slower than it could, and why.


class Failure(Message, frozen=True):
    """A fatal error, from a worker to the controller or from the controller to a client."""

    message: str
    is_config_error: bool
    safer_setting: str | None = None  # Of a `ProbeError`.
