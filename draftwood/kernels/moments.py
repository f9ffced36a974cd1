"""Points on a device's timeline, and the one way in which a step reads tensors on the host."""

import time
from collections.abc import Sequence
from typing import Self

import torch
from numpy.typing import NDArray
from torch import Tensor


class Moment:
    """On a device that has run an operation by the time that it returns."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def has_passed(self) -> bool:
        return True

    def wait(self) -> None:
        """Until it has passed."""

    def since(self, earlier: Self) -> float:
        """In seconds, once both have passed."""
        return self.time - earlier.time


class CudaMoment(Moment):
    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record()

    def has_passed(self) -> bool:
        return self._event.query()

    def wait(self) -> None:
        self._event.synchronize()

    def since(self, earlier: Self) -> float:
        return earlier._event.elapsed_time(self._event) / 1e3


def start_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """To the host, behind what the device has been given. It waits for nothing, so read them with `read`."""
    return [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]


def read(copies: Sequence[Tensor], done: Moment) -> list[NDArray]:
    done.wait()
    return [copy.numpy() for copy in copies]
