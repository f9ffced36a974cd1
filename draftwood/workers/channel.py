"""Messages over stream sockets that admit only this engine's processes."""

import asyncio
import contextlib
import hmac
import secrets
import select
import socket
import struct
import time
from typing import Any

from draftwood.messages import decode, encode

Address = tuple[str, int]

FRAME_HEADER = struct.Struct("!I")
_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 10.0


def frame(message: Any) -> bytes:
    data = encode(message)
    return FRAME_HEADER.pack(len(data)) + data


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
        return self._is(select.POLLIN)

    def has_room(self) -> bool:
        """Whether a message of a few kilobytes can be sent without waiting."""
        return self._is(select.POLLOUT)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is reading.
        self.socket.close()

    def _is(self, event: int) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(0))


class Listener:
    """Accepts those who prove that they know the secret. Nothing from a peer is decoded before that."""

    def __init__(self, host: str) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.secret = secrets.token_bytes(32)
        self.address: Address = self._socket.getsockname()[:2]

    def accept(self, timeout: float) -> Channel:
        deadline = time.monotonic() + timeout
        while True:
            self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
            connection, _ = self._socket.accept()
            with contextlib.suppress(OSError):
                return _handshake(connection, self.secret, b"listener", b"caller")

    def close(self) -> None:
        self._socket.close()


def connect(address: Address, secret: bytes, timeout: float) -> Channel:
    connection = socket.create_connection(address, timeout)
    connection.recv(1, socket.MSG_PEEK)  # The listener may be busy for a while before it gets round to us.
    return _handshake(connection, secret, b"caller", b"listener")


def _handshake(connection: socket.socket, secret: bytes, my_role: bytes, their_role: bytes) -> Channel:
    """Each side signs the other's nonce. The role is signed too, so a signature cannot be reflected."""
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
