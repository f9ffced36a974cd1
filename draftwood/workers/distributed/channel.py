"""Messages over stream sockets that admit only this engine's processes."""

import asyncio
import contextlib
import hmac
import queue
import secrets
import select
import socket
import struct
import threading
from typing import Any

from draftwood.core.messages.codec import decode, encode

Address = tuple[str, int]

FRAME_HEADER = struct.Struct("!I")
_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 10.0
_MOST_HANDSHAKES = 64
# A host that is lost closes nothing. With these, one who waits for it finds out in 15 seconds.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 5}


def frame(message: Any) -> bytes:
    data = encode(message)
    return FRAME_HEADER.pack(len(data)) + data


def post(writer: asyncio.StreamWriter, data: bytes) -> None:
    """Write, unless the other end is gone, which its reader will learn. Ray runs uvloop, where that write raises."""
    if not writer.is_closing():
        writer.write(data)


async def read_message(reader: asyncio.StreamReader) -> Any:
    (size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
    return decode(await reader.readexactly(size))


class Channel:
    """A blocking end of a connection. Once the other end is gone, its methods raise `ConnectionError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        self.socket.sendall(frame(message))

    def receive(self) -> Any:
        (size,) = FRAME_HEADER.unpack(_read(self.socket, FRAME_HEADER.size))
        return decode(_read(self.socket, size))

    def has_message(self) -> bool:
        return self._poll(select.POLLIN, 0)

    def send_some(self, data: bytes) -> bytes:
        """As much as goes without waiting. Returns the rest."""
        try:
            return data[self.socket.send(data, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            return data

    def await_end(self) -> None:
        """Until either side hangs up."""
        self._poll(select.POLLRDHUP, None)

    def hang_up(self) -> None:
        """Wakes the threads that wait on it, on both sides."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.socket.close()

    def _poll(self, event: int, timeout: int | None) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(timeout))


class Listener:
    """Accepts those who prove that they know the secret. Nothing from a peer is decoded before that."""

    def __init__(self, host: str) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.secret = secrets.token_bytes(32)
        self.address: Address = self._socket.getsockname()[:2]
        self._admitted: queue.SimpleQueue[Channel | None] = queue.SimpleQueue()
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        threading.Thread(target=self._listen, name="draftwood-listener", daemon=True).start()

    def accept(self, timeout: float | None) -> Channel:
        try:
            channel = self._admitted.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"nobody connected within {timeout:g} seconds") from None
        if channel is None:
            raise ConnectionAbortedError("the listener was closed")
        return channel

    def close(self) -> None:
        Channel(self._socket).close()
        self._admitted.put(None)

    def _listen(self) -> None:
        """Each handshake has a thread, so that a stranger who says nothing holds up nobody."""
        with contextlib.suppress(OSError):
            while self._handshakes.acquire():
                threading.Thread(target=self._admit, args=self._socket.accept()[:1], daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            self._admitted.put(_handshake(connection, self.secret, b"listener", b"caller"))
        self._handshakes.release()


def connect(address: Address, secret: bytes, timeout: float) -> Channel:
    connection = socket.create_connection(address, timeout)
    connection.recv(1, socket.MSG_PEEK)  # The listener's process may be busy for a while before it gets round to us.
    return _handshake(connection, secret, b"caller", b"listener")


def _handshake(connection: socket.socket, secret: bytes, my_role: bytes, their_role: bytes) -> Channel:
    """Each side signs the other's nonce. The role is signed too, so a signature cannot be reflected."""
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.settimeout(_HANDSHAKE_SECONDS)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        connection.sendall(nonce)
        connection.sendall(hmac.digest(secret, my_role + _read(connection, _NONCE_BYTES), "sha256"))
        expected = hmac.digest(secret, their_role + nonce, "sha256")
        if not hmac.compare_digest(_read(connection, len(expected)), expected):
            raise ConnectionRefusedError("the peer does not belong to this engine")
    except OSError:
        connection.close()
        raise
    connection.settimeout(None)
    return Channel(connection)


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("the other process closed the connection")
        data += chunk
    return data
