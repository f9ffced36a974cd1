"""Chooses between two versions of an operation, on the device and at the shapes that will run."""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from draftwood.errors import first_line
from draftwood.kernels.check import error_of, tolerance
from draftwood.kernels.graphs import Graph

logger = logging.getLogger("draftwood")

Version = Callable[[], Tensor]

_CALLS = 10


class Contests:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._verdicts: dict[Hashable, bool] = {}
        self.notes: list[str] = []

    def rival_wins(self, name: str, prepare: Callable[[], tuple[Version, Version]]) -> bool:
        """Whether the second version agrees with the first, which has been checked, and is faster. Decided once."""
        if name not in self._verdicts:
            self._verdicts[name] = self._device.type == "cuda" and self._hold(name, prepare)
        return self._verdicts[name]

    def _hold(self, name: str, prepare: Callable[[], tuple[Version, Version]]) -> bool:
        try:
            ours, rival = prepare()
            expected = ours()
            if not (error := error_of(rival(), expected)) <= tolerance(expected.dtype):
                raise ValueError(f"its error is {error:.2g}")
            times = [seconds_of(version, self._device) for version in (ours, rival)]
        except Exception as error:  # Another library's kernel can fail in any way.
            self.notes.append(f"{name} is not used: {first_line(error)}")
            logger.debug(self.notes[-1], exc_info=True)
            return False
        self.notes.append(f"{name} takes {times[1] * 1e6:.1f} us, and Triton {times[0] * 1e6:.1f} us")
        return times[1] < times[0]


def seconds_of(version: Version, device: torch.device) -> float:
    """Inside a graph, where launching costs nothing."""
    graph = Graph(lambda: [version() for _ in range(_CALLS)][-1:], device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _CALLS
