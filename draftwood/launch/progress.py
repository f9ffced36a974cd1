"""A job's progress: a bar on a terminal, and whole lines in a log."""

import sys
import time
from datetime import timedelta

from tqdm import tqdm

_LINE_SECONDS = 10.0


class Progress:
    def __init__(self, total: int, done: int) -> None:
        self._total, self._done, self._done_before = total, done, done
        self._began, self._next_line = time.monotonic(), 0.0
        self._bar = tqdm(total=total, initial=done, unit="row") if sys.stderr.isatty() else None

    def advance(self) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.update()
        elif (now := time.monotonic()) >= self._next_line and self._done < self._total:
            self._next_line = now + _LINE_SECONDS
            seconds = (now - self._began) / (self._done - self._done_before) * (self._total - self._done)
            left = timedelta(seconds=round(seconds))
            print(f"{self._done} of {self._total} rows, about {left} left", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
