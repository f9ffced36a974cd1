"""The one place where Triton kernels are launched."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import triton

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)

# The interpreter keeps its state in globals, and the local executor's workers are threads.
_one_at_a_time = threading.Lock() if IS_INTERPRETED else contextlib.nullcontext()

Watcher = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor."""
    if all(grid):
        (_watcher.get() or _run)(kernel, grid, arguments, constants)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """This thread's launches go to the watcher, and do not run."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _run(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    if not arguments[0].is_meta:
        with _one_at_a_time:
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)


def block_for(size: int, least: int = 16) -> int:
    """A block is a power of two, and at least 16 if it enters a product."""
    return max(1 << (size - 1).bit_length(), least)


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)
