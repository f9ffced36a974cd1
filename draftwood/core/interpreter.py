"""Tunes the Python interpreter in the processes that Draftwood owns."""

import faulthandler
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable


def freeze_gc() -> None:
    """Call it after loading. A full collection would walk all of torch, for a third of a second."""
    gc.freeze()
    gc.set_threshold(20_000)


def shorten_gil_turns() -> None:
    """By default, each system call waits 5 ms for the GIL while another thread parses a large request."""
    sys.setswitchinterval(0.0002)


def exit_on_sigterm(last_words: Callable[[], object] = lambda: None) -> None:
    """For an actor. Ray would wait up to a minute for processes that have had the same signal, while callers hang."""
    signals, sink = os.pipe()

    def watch() -> None:
        os.read(signals, 1)
        try:
            last_words()
        finally:
            os._exit(1)

    threading.Thread(target=watch, name="draftwood-exit", daemon=True).start()
    # An async actor does not run on the main thread, which alone may call `signal.signal`.
    # Only the signalled thread's stack is written, since reading that of a running one can crash.
    faulthandler.register(signal.SIGTERM, sink, all_threads=False)
