"""The link between the drafter and rank 0: trees one way, hidden states the other."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftwood.messages import Proposal, StepOutcome, TensorHeader
from draftwood.workers.channel import Channel

logger = logging.getLogger(__name__)

Parcel = tuple[Proposal | StepOutcome, Tensor]
_Queue = queue.SimpleQueue[Parcel | None]  # None marks the end of the link.

# A Gloo transfer wakes three more threads, which takes longer than all the rest of a small tree's journey.
_INLINE_BYTES = 4096


class Link:
    """One end. A peer that hangs can hold up neither `send` nor a timed `receive`."""

    def __init__(self, outbox: _Queue, inbox: _Queue) -> None:
        self._outbox, self._inbox = outbox, inbox
        self._ended = False

    def send(self, message: Proposal | StepOutcome, tensor: Tensor) -> None:
        if not self._ended:
            self._outbox.put((message, tensor))

    def receive(self, timeout: float | None = None) -> tuple[Any, Tensor] | None:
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
    has a daemon thread, which is simply abandoned if its call never returns.
    """

    def __init__(self, channel: Channel, outgoing: Any, incoming: Any, device: torch.device) -> None:
        super().__init__(_Queue(), _Queue())
        self._channel, self._outgoing, self._incoming, self._device = channel, outgoing, incoming, device
        self._queued = self._sent = 0  # Each has one writer: the caller, and the sending thread.
        for loop in (self._send_all, self._receive_all):
            threading.Thread(target=self._run, args=(loop,), name="draftwood-link", daemon=True).start()

    def send(self, message: Proposal | StepOutcome, tensor: Tensor) -> None:
        with contextlib.suppress(OSError, ValueError):  # The link has ended, as `receive` will tell.
            if self._queued == self._sent and self._fits_inline(tensor) and self._channel.has_room():
                self._transmit(message, tensor)
            else:
                self._queued += 1
                super().send(message, tensor)

    def _fits_inline(self, tensor: Tensor) -> bool:
        return tensor.nbytes <= (_INLINE_BYTES if self._device.type == "cpu" else 0)

    def _transmit(self, message: Proposal | StepOutcome, tensor: Tensor) -> None:
        tensor = tensor.to(self._device).contiguous()
        content = None
        if self._fits_inline(tensor):
            content = tensor.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        self._channel.send(TensorHeader(message, str(tensor.dtype).removeprefix("torch."), (*tensor.shape,), content))
        if content is None:
            self._outgoing.send([tensor], 1 - self._outgoing.rank(), 0).wait()

    def _send_all(self) -> None:
        while parcel := self._outbox.get():
            self._transmit(*parcel)
            self._sent += 1

    def _receive_all(self) -> None:
        while True:
            header = self._channel.receive()
            dtype = getattr(torch, header.dtype)
            if header.content:
                tensor = torch.frombuffer(bytearray(header.content), dtype=dtype).view(header.shape)
            else:
                tensor = torch.empty(header.shape, dtype=dtype, device=self._device)
            if header.content is None:
                self._incoming.recv([tensor], 1 - self._incoming.rank(), 0).wait()
            self._inbox.put((header.message, tensor))

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except (OSError, RuntimeError) as error:  # Process groups report a lost peer as RuntimeError.
            logger.debug("The drafter link ended: %s", error)
        finally:
            self._inbox.put(None)
            self._channel.close()
