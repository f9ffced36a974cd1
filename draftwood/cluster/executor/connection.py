"""The controller's end of one worker's socket."""

import asyncio
import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from draftwood.core.messages.lifecycle import Downloading, Failure, Loading, Ping
from draftwood.core.version import __version__
from draftwood.workers.distributed.channel import frame, post, read_message

Rank = int | None  # None is the drafter.
Handler = Callable[["WorkerConnection", Any], bool]


def title(rank: Rank) -> str:
    return "The drafter" if rank is None else f"Verifier rank {rank}"


class WorkerConnection:
    def __init__(self, rank: Rank, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handle: Handler) -> None:
        """`handle` gets each message first, and says whether it has dealt with it."""
        self.rank, self._writer, self._handle = rank, writer, handle
        self.share = 0.0  # Of its weights that the worker has.
        self.download = ""  # Its progress, while there is one.
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()
        self.ended: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self.is_late = False  # It has missed a deadline, and not answered since.
        self._pings: deque[float] = deque()  # When each unanswered one was sent.
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def open(cls, rank: Rank, sock: socket.socket, handle: Handler) -> Self:
        return cls(rank, *await asyncio.open_connection(sock=sock), handle)

    @property
    def silence(self) -> float:
        """For how many seconds a ping has gone unanswered."""
        return time.monotonic() - self._pings[0] if self._pings else 0.0

    def write(self, data: bytes) -> None:
        post(self._writer, data)

    def ping(self, *, again: bool = False) -> None:
        if again or not self._pings:
            self._pings.append(time.monotonic())
            self.write(frame(Ping()))

    def end(self, cause: str, is_config_error: bool = False, safer_setting: str | None = None) -> None:
        """The cause follows the worker's title. The first one given stands."""
        if not self.ended.done():
            cause = cause if is_config_error else f"{title(self.rank)} {cause}"
            self.ended.set_result(Failure(cause, is_config_error, safer_setting))
        self._reading.cancel()
        self._writer.transport.abort()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            await self._read_messages(reader)
        except ValueError as error:
            self.end(f"sent {error}. Check that every node has the controller's Draftwood, {__version__}.")

    async def _read_messages(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while not isinstance(message := await read_message(reader), Failure):
                if isinstance(message, Ping):
                    self._pings.popleft()
                    self.is_late &= bool(self._pings)
                elif isinstance(message, Loading):
                    self.share = message.share
                elif isinstance(message, Downloading):
                    self.download = message.progress
                elif not self._handle(self, message):
                    self.inbox.put_nowait(message)
            cause = message.message if message.is_config_error else f"failed: {message.message}"
            self.end(cause, message.is_config_error, message.safer_setting)
        self.end("ended without a word. It may have been killed, for instance for lack of memory, or lost its node.")
