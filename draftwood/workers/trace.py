"""Times the parts of a step, if a trace is wanted."""

import contextlib
import time
from collections.abc import Callable, Iterator

from draftwood.core.messages.step import TraceSpans
from draftwood.kernels.moments import Moment

_UNTIMED = contextlib.nullcontext()


class Tracer:
    def __init__(self, sink: Callable[[TraceSpans], None] | None, device_now: Moment | None = None) -> None:
        """`device_now` sets a device's clock by the host's."""
        self._sink = sink
        self._spans: list[tuple[str, int, int]] = []
        if device_now:
            device_now.wait()
            self._latest, self._latest_microseconds = device_now, time.time_ns() / 1000

    def __call__(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._timed(name) if self._sink else _UNTIMED

    def on_device(self, name: str, began: Moment, ended: Moment) -> None:
        """Once both have passed. Each counts from the one before, since CUDA gives differences as float32."""
        if self._sink:
            self._latest, self._latest_microseconds = began, self._latest_microseconds + 1e6 * began.since(self._latest)
            span = name, int(self._latest_microseconds), int(1e6 * ended.since(began))
            self._sink(TraceSpans((span,), on_device=True))

    def flush(self) -> None:
        if self._sink and self._spans:
            self._sink(TraceSpans(tuple(self._spans)))
            self._spans.clear()

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.time_ns() // 1000  # The one clock that processes on several nodes share.
        yield
        self._spans.append((name, began, time.time_ns() // 1000 - began))
