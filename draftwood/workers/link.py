"""The link between the drafter and rank 0: trees one way, hidden states the other."""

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


class Link:
    """One end. It only touches queues, so a peer that hangs can hold up neither `send` nor a timed `receive`."""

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


def process_link(channel: Channel, outgoing: Any, incoming: Any, device: torch.device) -> Link:
    """An end whose tensors travel on two process groups of two, and are announced on a socket.

    The receive is posted only after the announcement, because a waiting NCCL receive spins on the GPU. Each direction
    has a daemon thread, which is simply abandoned if its call never returns.
    """
    outbox, inbox = _Queue(), _Queue()

    def send_all() -> None:
        while parcel := outbox.get():
            message, tensor = parcel[0], parcel[1].to(device).contiguous()
            channel.send(TensorHeader(message, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)))
            if tensor.numel():
                outgoing.send([tensor], 1 - outgoing.rank(), 0).wait()

    def receive_all() -> None:
        while True:
            header = channel.receive()
            tensor = torch.empty(header.shape, dtype=getattr(torch, header.dtype), device=device)
            if tensor.numel():
                incoming.recv([tensor], 1 - incoming.rank(), 0).wait()
            inbox.put((header.message, tensor))

    def run(loop: Callable[[], None]) -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            loop()
        except (OSError, RuntimeError) as error:  # Process groups report a lost peer as RuntimeError.
            logger.debug("The drafter link ended: %s", error)
        finally:
            inbox.put(None)
            channel.close()

    for loop in (send_all, receive_all):
        threading.Thread(target=run, args=(loop,), name=f"draftwood-{loop.__name__}", daemon=True).start()
    return Link(outbox, inbox)
