"""Chooses among versions of an operation by timing them at start-up, on the device and at the shapes that will run."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwood.core.errors import first_line
from draftwood.kernels.check import error_of, tolerance
from draftwood.kernels.cuda.autotune import saved_timings
from draftwood.kernels.graphs import CAPTURE_LOCK, Graph
from draftwood.kernels.interface import Kernels

logger = logging.getLogger("draftwood")

_MOST_COPIES = 256
_ROUNDS = 5


@dataclass(frozen=True)
class Trial:
    """Versions of one operation, by name. The first that runs is the fallback, with which the others must agree."""

    versions: Mapping[str, Callable[..., Tensor]]
    inputs: Callable[[int], Sequence[Any]]  # Arguments for a seed. Calls with different seeds read different memory.
    bytes_read: int  # By one call.
    checks: Iterable[Sequence[Any]] = ()  # More arguments on which they have to agree.


class Autotuner:
    """Each rank chooses for itself, so nothing that has to give the same bits on all ranks may be tuned."""

    def __init__(self, kernels: Kernels) -> None:
        self._device, self._notes, self._fallbacks = kernels.device, kernels.notes, kernels.fallbacks
        self._dtype, self._choices = kernels.dtype, dict[str, str]()
        self.is_open = kernels.device.type == "cuda"

    def choose(self, name: str, default: str, trial: Callable[[], Trial]) -> str:
        """The fastest version that is right, decided once. `name` has to tell apart all shapes that may differ in that.

        `default` wins a tie, and is taken untried without a GPU or once the warm-up is over.
        """
        if name not in self._choices:
            self._choices[name] = self._tune(name, default, trial()) if self.is_open else default
        return self._choices[name]

    def _tune(self, name: str, default: str, trial: Trial) -> str:
        versions = self._agreeing(name, trial)
        if len(versions) <= 1:  # If none runs, the guard puts plain torch in their place.
            return next(iter(versions), default)
        path = saved_timings.path_for(self._device, (name, str(self._dtype), *versions))
        if not (times := saved_timings.load(path)):
            inputs = [trial.inputs(seed) for seed in range(copies_for(trial.bytes_read, self._device))]
            times = {
                label: seconds_of([functools.partial(version, *each) for each in inputs], self._device)
                for label, version in versions.items()
            }
            saved_timings.save(path, times)
        ranked = sorted(times, key=lambda label: (times[label], label != default))
        self._notes.append(f"{name}: " + ", ".join(f"{label} {times[label] * 1e6:.1f} us" for label in ranked))
        return ranked[0]

    def _agreeing(self, name: str, trial: Trial) -> dict[str, Callable[..., Tensor]]:
        """Checked at every start, since a saved time says nothing of this driver's results."""
        versions: dict[str, Callable[..., Tensor]] = {}
        cases, expected = [trial.inputs(0), *trial.checks], list[Tensor]()
        for label, version in trial.versions.items():
            try:
                results = [version(*arguments) for arguments in cases]
                for found, wanted in zip(results, expected, strict=False):
                    if not (error := error_of(found, wanted)) <= tolerance(wanted.dtype):
                        raise ValueError(
                            f"for {len(wanted)} tokens it differs from {next(iter(versions))} by {error:.2g}"
                        )
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A library's kernel, or a compiler, can fail in any way.
                self._fallbacks.append(f"{label} is not used for {name}: {first_line(error)}")
                logger.debug(self._fallbacks[-1], exc_info=True)
            else:
                versions[label], expected = version, expected or results
        return versions


def copies_for(bytes_read: int, device: torch.device) -> int:
    """So many calls on different memory read twice what L2 holds, and each finds it cold, as a layer of a step does."""
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return min(1 + -(-2 * cache_bytes // bytes_read), _MOST_COPIES)


def seconds_of(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The mean time of calls that run in turn inside a graph. The best round counts, since the GPU may be shared."""

    def run() -> list[Tensor]:
        for call in calls:
            call()
        return []

    with CAPTURE_LOCK:
        graph = Graph(run, device)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _ROUNDS)]
        for event in events:  # The first replay only warms up.
            graph.replay()
            event.record()
        events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3 / len(calls)


def random_tensor(shape: Sequence[int], seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """For a trial's inputs."""
    return torch.randn(tuple(shape), generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)
