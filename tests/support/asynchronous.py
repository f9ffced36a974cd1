"""Makes the CPU look like a device that runs behind the host, as a GPU does. Ray workers import this module too."""

import os
import time

from draftwood.kernels.moments import Moment


class Timeline:
    """Operations still run at once, but the host may not know their results until the device would have them."""

    def __init__(self, kernels):
        self.free_at = 0.0
        kernels.is_asynchronous, kernels.now = True, lambda: _Later(max(time.perf_counter(), self.free_at))

    def occupy(self, seconds):
        """Queues work, and returns for how long the device had been idle."""
        idle = max(time.perf_counter() - self.free_at, 0)
        self.free_at += idle + seconds
        return idle


class _Later(Moment):
    def __init__(self, at):
        self.time = at

    def has_passed(self):
        return time.perf_counter() >= self.time

    def wait(self):
        while not self.has_passed():  # CUDA spins too.
            os.sched_yield()
