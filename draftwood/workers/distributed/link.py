"""The link between the drafter and rank 0: trees one way, hidden states the other."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.core.messages.step import LinkHeader, Progress, Proposal
from draftwood.workers.distributed.channel import Channel, frame

logger = logging.getLogger(__name__)

Payload = Tensor | bytes
Message = Proposal | Progress
Parcel = tuple[Message, Payload]
_Queue = queue.SimpleQueue[Any]  # Of parcels. None marks the end of the link.

# A Gloo transfer wakes three more threads, which takes longer than all the rest of a small parcel's journey.
_INLINE_BYTES = 1 << 17


class Link:
    """One end. A peer that hangs can hold up neither `send` nor a timed `receive`."""

    def __init__(self, outbox: _Queue, inbox: _Queue) -> None:
        self._outbox, self._inbox = outbox, inbox
        self._ended = False

    def send(self, message: Message, payload: Payload, is_ready: bool = False) -> None:
        """`is_ready` says that the device has finished writing the payload."""
        if not self._ended:
            self._outbox.put((message, payload))

    def receive(self, timeout: float | None = None) -> tuple[Any, Any] | None:
        """The next parcel, or `None` if none came in time or the link has ended."""
        try:
            parcel = None if self._ended else self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        self._ended = parcel is None
        return parcel

    def close(self) -> None:
        self._outbox.put(None)


def memory_link() -> tuple[Link, Link]:
    forth, back = _Queue(), _Queue()
    return Link(forth, back), Link(back, forth)


class ProcessLink(Link):
    """An end whose tensors travel on two process groups of two, and are announced on a socket.

    The receive is posted only after the announcement, because a waiting NCCL receive spins on the GPU. Each direction
    has a daemon thread and a CUDA stream of its own, which are simply abandoned if a call never returns.
    """

    def __init__(self, channel: Channel, outgoing: Any, incoming: Any, device: torch.device) -> None:
        super().__init__(_Queue(), _Queue())
        self._channel, self._outgoing, self._incoming, self._device = channel, outgoing, incoming, device
        self._queued = self._sent = 0  # Each has one writer: the caller, and the sending thread.
        self._sending, receiving = (torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2))
        # A transfer whose sender has died may never end, so a third thread watches the socket.
        for work in (self._send_all, self._sending), (self._receive_all, receiving), (self._await_end, None):
            threading.Thread(target=self._run, args=work, name="draftwood-link", daemon=True).start()

    def send(self, message: Message, payload: Payload, is_ready: bool = False) -> None:
        with contextlib.suppress(OSError, ValueError):  # The link has ended, as `receive` will tell.
            if self._queued == self._sent and (header := self._inline(message, payload)):
                if rest := self._channel.send_some(frame(header)):
                    self._queued += 1
                    self._outbox.put(rest)
                return
            if self._sending and isinstance(payload, Tensor):  # That stream waits for it, and not this thread.
                if not is_ready:
                    self._sending.wait_stream(torch.cuda.current_stream())
                payload.record_stream(self._sending)
            self._queued += 1
            super().send(message, payload)

    def _inline(self, message: Message, payload: Payload) -> LinkHeader | None:
        most = _INLINE_BYTES if self._device.type == "cpu" else 0
        if isinstance(payload, bytes):
            return LinkHeader(message, payload) if len(payload) <= most else None
        if payload.is_cpu and 0 < payload.nbytes <= most:
            return LinkHeader(message, payload.contiguous().view(torch.uint8).numpy().tobytes(), *_form(payload))
        return None

    def _send_all(self) -> None:
        while parcel := self._outbox.get():
            if isinstance(parcel, bytes):  # The rest of a header, for which the socket had no room.
                self._channel.socket.sendall(parcel)
            else:
                message, payload = parcel
                is_bytes = isinstance(payload, bytes)
                tensor = (torch.tensor(np.frombuffer(payload, np.uint8)) if is_bytes else payload).to(self._device)
                shape, dtype = _form(tensor)
                self._channel.send(LinkHeader(message, None, shape, None if is_bytes else dtype))
                if tensor.numel():
                    self._finish(self._outgoing.send([tensor.contiguous()], 1 - self._outgoing.rank(), 0))
            self._sent += 1

    def _receive_all(self) -> None:
        while True:
            header = self._channel.receive()
            payload, dtype = header.inline, getattr(torch, header.dtype or "uint8")
            if payload is None:
                tensor = torch.empty(header.shape, dtype=dtype, device=self._device)
                if tensor.numel():
                    self._finish(self._incoming.recv([tensor], 1 - self._incoming.rank(), 0))
                if tensor.is_cuda:  # So that its memory is not reused while the caller's stream still reads it.
                    tensor.record_stream(torch.cuda.default_stream(self._device))
                payload = tensor if header.dtype else tensor.cpu().numpy().tobytes()
            elif header.dtype:
                payload = torch.frombuffer(bytearray(payload), dtype=dtype).view(header.shape)
            self._inbox.put((header.message, payload))

    def _await_end(self) -> None:
        self._channel.await_end()
        self._inbox.put(None)
        self.close()
        if self._device.type == "cuda":  # Or its kernel would spin on, and its buffers stay taken.
            self._outgoing.abort()
            self._incoming.abort()

    def _finish(self, transfer: Any) -> None:
        transfer.wait()
        if self._device.type == "cuda":  # NCCL's wait holds back the stream, not the thread.
            torch.cuda.current_stream().synchronize()

    def _run(self, loop: Callable[[], None], stream: torch.cuda.Stream | None) -> None:
        try:
            if stream:
                torch.cuda.set_stream(stream)
            loop()
        except (OSError, ValueError, RuntimeError) as error:  # Process groups report a lost peer as RuntimeError.
            logger.debug("The drafter link ended: %s", error)
        finally:
            self._inbox.put(None)
            self._channel.hang_up()


def _form(tensor: Tensor) -> tuple[tuple[int, ...], str]:
    return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
