"""What a worker finds out about its machine, and reports once its weights are loaded."""

import contextlib
import logging
import math
import os
import socket
from collections.abc import Iterator

import psutil
import torch

from draftwood.core.errors import ConfigError, ProbeError
from draftwood.core.messages.lifecycle import Barrier, CacheCosts, Failure, Loaded
from draftwood.kernels.graphs import CAPTURE_LOCK
from draftwood.kernels.interface import Kernels
from draftwood.workers.distributed.channel import Channel
from draftwood.workers.memory import CGROUP, survey
from draftwood.workers.resolved_config import ResolvedConfig


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = (CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def describe(kernels: Kernels, weight_bytes: int, costs: CacheCosts, working_bytes: int | None) -> Loaded:
    process = (os.getpid(), socket.gethostname(), str(kernels.device), kernels.name)
    return Loaded(*process, weight_bytes, costs, *survey(kernels.device), working_bytes)


def await_others(controller: Channel) -> None:
    """Until every worker that is starting has come this far."""
    controller.send(Barrier())
    controller.receive()


def await_split(controller: Channel, kernels: Kernels, weight_bytes: int, costs: CacheCosts) -> bool:
    """Whether the cache is split. It waits for all to load, or a collective could time out on a slow disk."""
    await_others(controller)
    controller.send(describe(kernels, weight_bytes, costs, None))
    return controller.receive().is_split


def taking_turns(resolved: ResolvedConfig) -> contextlib.AbstractContextManager[object]:
    """Threads that share a GPU would break each other's graphs, and count each other's memory."""
    is_shared = resolved.device == "cuda" and resolved.config.executor == "local" and resolved.config.tp_size == 1
    return CAPTURE_LOCK if is_shared else contextlib.nullcontext()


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
                " It ran out of memory; use more ranks, or a lower --chunked-prefill-size, --max-running-requests"
                " or --mem-fraction-static."
            )
        safer_setting = error.safer_setting if isinstance(error, ProbeError) else None
        with contextlib.suppress(OSError):
            controller.send(Failure(message, isinstance(error, ConfigError), safer_setting))
        logging.getLogger(__name__).debug("A worker failed.", exc_info=True)
    finally:
        controller.close()
