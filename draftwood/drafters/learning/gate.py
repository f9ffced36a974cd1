"""Lets a thread work only while the engine is idle."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ClosedError(Exception):
    """The drafter has ended."""


class Gate:
    """The serving thread calls `open`, `shut` and `close`, and the working one the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_open = self._is_closed = self._is_alone = False
        self._openings = 0

    def open(self) -> None:
        with self._changed:
            self._is_open, self._openings = True, self._openings + 1
            self._changed.notify_all()

    def shut(self) -> None:
        """Waits only for what must run `alone`. Any other operation may still be ending."""
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._is_alone)

    def close(self) -> None:
        with self._changed:
            self._is_open, self._is_closed = False, True
            self._changed.notify_all()

    def await_work(self, is_due: Callable[[], bool]) -> None:
        """It is asked whenever the gate opens, and may take its time."""
        seen = -1
        while True:
            with self._changed:
                self._await(seen)
                seen = self._openings
            if is_due():
                return

    @contextlib.contextmanager
    def yielding(self) -> Iterator[None]:
        """Each of torch's operations in here waits while the gate is shut, in a backward pass too."""
        with _BeforeEach(self._pause), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, self._unpack):
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For a moment's use of the serving weights, or of the kernels' workspaces."""
        with self._changed:
            self._await()
            self._is_alone = True
        try:
            yield
        finally:
            with self._changed:
                self._is_alone = False
                self._changed.notify_all()

    def _unpack(self, saved: Tensor) -> Tensor:
        self._pause()
        return saved

    def _pause(self) -> None:
        if not (self._is_open or self._is_alone):
            with self._changed:
                self._await()

    def _await(self, after: int = -1) -> None:
        self._changed.wait_for(lambda: self._is_closed or (self._is_open and self._openings > after))
        if self._is_closed:
            raise ClosedError


class _BeforeEach(TorchFunctionMode):
    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._call()
        return func(*args, **kwargs or {})
