"""What a worker finds out about its machine, and reports once its weights are loaded."""

import contextlib
import ctypes
import logging
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from draftwood.errors import ConfigError
from draftwood.kernels.reference import Kernels
from draftwood.messages import CacheCosts, Failure, Loaded
from draftwood.workers.channel import Channel

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _memory(device: torch.device) -> tuple[str, int, int]:
    """A name for the device's memory, and its free and total bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return str(torch.cuda.get_device_properties(device).uuid), *torch.cuda.mem_get_info(device)
    with contextlib.suppress(OSError, AttributeError):  # glibc would keep the buffers that loading has freed.
        ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.virtual_memory()
    free, total = memory.available, memory.total
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free, total = min(free, limit - int(usage["anon"])), min(total, limit)
    return socket.gethostname(), free, total


def describe(kernels: Kernels, warning: str | None, weight_bytes: int, costs: CacheCosts) -> Loaded:
    warnings = (warning,) if warning else ()
    process = (os.getpid(), socket.gethostname(), str(kernels.device), kernels.name)
    return Loaded(*process, warnings, weight_bytes, costs, *_memory(kernels.device))


@contextlib.contextmanager
def reporting_to(controller: Channel) -> Iterator[None]:
    """Turn whatever ends a worker into a message for the controller, which alone talks to the user."""
    try:
        with torch.inference_mode():
            yield
    except ConnectionError:
        pass  # Another process has ended. The controller has either asked for that, or will say which.
    except Exception as error:
        message = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in message:
            message += (
                " It ran out of memory; use more ranks, or lower --mem-fraction-static or --chunked-prefill-size."
            )
        with contextlib.suppress(OSError):
            controller.send(Failure(message, isinstance(error, ConfigError)))
        logging.getLogger(__name__).debug("A worker failed.", exc_info=True)
    finally:
        controller.close()
