"""CUDA graphs over padded inputs. A tree is data in fixed buffers, so one graph serves every shape of its size."""

import bisect
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Arrays, Packed, Tensors, pinned

_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

# Held by the thread that records or destroys a graph, or does something else that would break another's recording.
# Under the local executor workers share a process. Autotuning records graphs of its own inside a warm-up.
CAPTURE_LOCK = threading.RLock()


class Graph:
    """A function of fixed tensors, recorded once. Without a GPU it is run again, which serves the tests.

    Destroying a CUDA graph while another is recorded breaks that one (pytorch#161037). So it keeps no reference to
    the function, which would make a cycle with its owner, and it waits for a recording to end before it goes.
    """

    _graph: torch.cuda.CUDAGraph | None = None

    def __init__(self, function: Callable[[], Sequence[Tensor]], device: torch.device, pool: Any = None) -> None:
        if device.type != "cuda":
            self.function, self.outputs = function, function()
            return
        with CAPTURE_LOCK:
            function()  # Compiles kernels, autotunes and connects NCCL, none of which can be recorded.
            self._graph = torch.cuda.CUDAGraph()
            # The link's threads go on using CUDA meanwhile.
            with _collector_paused(), torch.cuda.graph(self._graph, pool=pool, capture_error_mode="thread_local"):
                self.outputs = function()

    def __del__(self) -> None:
        if self._graph:
            with CAPTURE_LOCK:
                self._graph.reset()

    def replay(self) -> Sequence[Tensor]:
        if self._graph:
            self._graph.replay()
        else:
            for output, fresh in zip(self.outputs, self.function(), strict=True):
                output.copy_(fresh)
        return self.outputs


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """An exception's traceback, or a caller's own cycle, can still leave a graph for the collector to find."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def sizes_up_to(most: int) -> tuple[int, ...]:
    """The buckets, as far as the first that holds so many."""
    return _SIZES[: bisect.bisect_left(_SIZES, most) + 1]


def bucket_for(count: int, sizes: Sequence[int]) -> int | None:
    return sizes[at] if (at := bisect.bisect_left(sizes, count)) < len(sizes) else None


class Buffers:
    """Tensors that keep their addresses, and are all filled by one copy from the host."""

    def __init__(self, blanks: Arrays, device: torch.device) -> None:
        """Each blank has its tensor's shape, and the values that pad it."""
        self._packed = Packed(blanks)
        self._blank = self._packed.words.copy()
        self._words = torch.tensor(self._blank, device=device)
        self.tensors = self._packed.tensors(self._words)

    def fill(self, arrays: Arrays) -> None:
        """An array that is left out is all padding."""
        staged = self._packed.arrays
        self._packed.words[:] = self._blank
        for name, array in arrays.items():
            staged[name][slice(len(array)) if array.ndim == 1 else tuple(map(slice, array.shape))] = array
        if "row_starts" in arrays:  # The other rows are empty.
            staged["row_starts"][len(arrays["row_starts"]) :] = arrays["row_starts"][-1]
        self._words.copy_(pinned(self._packed.words, self._words.device), non_blocking=True)


class Graphs:
    """Graphs by key, each of a function of named inputs.

    They share their memory, so the largest should be captured first. Replaying one voids the later ones' outputs.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._device = kernels.device
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        self.captured: dict[Hashable, tuple[Buffers, Graph]] = {}

    def capture(self, key: Hashable, blanks: Arrays, function: Callable[[Tensors], Sequence[Tensor]]) -> None:
        """The function runs on the blanks, so padding must change nothing that a request owns."""
        buffers = Buffers(blanks, self._device)
        self.captured[key] = buffers, Graph(functools.partial(function, buffers.tensors), self._device, self._pool)

    def replay(self, key: Hashable, arrays: Arrays) -> Sequence[Tensor]:
        buffers, graph = self.captured[key]
        if arrays:
            buffers.fill(arrays)
        return graph.replay()
