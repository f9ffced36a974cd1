"""The trace file, in Chrome's format: every process's steps on one clock."""

import contextlib
import json
from typing import TextIO

from draftwood.core.errors import ConfigError
from draftwood.core.messages.step import TraceSpans
from draftwood.workers.trace import Tracer

_MOST_BYTES = 256 << 20  # Viewers open little more.


class Timeline:
    def __init__(self) -> None:
        self._file: TextIO | None = None
        self._tracks: dict[str, int] = {}
        self._written = 0
        self.trace = Tracer(None)

    def open(self, path: str) -> None:
        try:
            self._file = open(path, "w")  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"Cannot write --trace-file on the controller's node ({error}).") from None
        self.trace = Tracer(lambda spans: self.add("controller", spans))

    def add(self, process: str, spans: TraceSpans) -> None:
        events: list[dict[str, object]] = []
        process += "'s device" * spans.on_device
        if process not in self._tracks:
            self._tracks[process] = len(self._tracks)
            events.append({"ph": "M", "name": "thread_name", "args": {"name": process}})
        events += [{"ph": "X", "name": name, "ts": start, "dur": length} for name, start, length in spans.spans]
        with contextlib.suppress(OSError):  # A full disk ends the trace, and nothing else.
            for event in events if self._written < _MOST_BYTES else ():
                text = json.dumps(event | {"pid": 0, "tid": self._tracks[process]})
                self._written += self._file.write((",\n" if self._written else "[") + text) if self._file else 0

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError), self._file:
                self._file.write("]\n" if self._written else "[]\n")
