"""A worker's messages from the controller. The next plan may arrive before a reply that this step waits for."""

from collections import deque
from typing import Any, TypeVar

from draftwood.core.messages.step import Masks, Pruned, StepPlan
from draftwood.workers.distributed.channel import Channel

_Reply = TypeVar("_Reply", Masks, Pruned)


class Mailbox:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._early: deque[Any] = deque()

    def has_message(self) -> bool:
        return bool(self._early) or self._channel.has_message()

    def receive(self) -> Any:
        return self._early.popleft() if self._early else self._channel.receive()

    def await_reply(self, kind: type[_Reply], plan: StepPlan) -> _Reply:
        """Whatever comes first keeps its place in line."""
        while not isinstance(message := self._channel.receive(), kind):
            self._early.append(message)
        assert (message.epoch, message.step) == (plan.epoch, plan.step)
        return message
