"""Counts what a function launches on the meta device, and keeps the time by which collectives overlap launches."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.cuda.launching import watching
from draftwood.kernels.group import LoneRank
from draftwood.kernels.interface import Kernels, Routing
from draftwood.workers.cost_model import launches
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.holdings import Holdings
from draftwood.workers.cost_model.launches import Launch
from draftwood.workers.cost_model.operation import Operation
from draftwood.workers.cost_model.torch_internals import Operations
from draftwood.workers.cost_model.work import WIDE, Cost

Value = TypeVar("Value")


class Tally:
    """Whatever is to be counted must be built with its `kernels` and its `group`."""

    def __init__(self, hardware: Hardware, dtype: torch.dtype, ranks: int = 1) -> None:
        self.hardware, self.group = hardware, _Rank(self, ranks)
        self.kernels = TritonKernels(torch.device("meta"), dtype)
        self.kernels.captures = self.kernels.is_asynchronous = True
        for name, function in inspect.getmembers(Kernels, inspect.isfunction):
            if not name.startswith("_"):
                own, parameters = getattr(self.kernels, name), [*inspect.signature(function).parameters][1:]
                setattr(self.kernels, name, functools.partial(self._call, name, own, parameters))
        self._operation: Operation | None = None  # The outermost one that is running.
        self._routing: Routing | None = None  # The latest, which has made the choices that experts get.
        self._costs: list[tuple[str, Cost]] = []
        self._now = self._link_is_free = 0.0

    def count(self, function: Callable[[], object], holdings: Holdings, context: int) -> list[tuple[str, Cost]]:
        """Each launch and collective in turn, for rows that end up with `context` tokens in the cache."""
        self._holdings, self._context, self._costs = holdings, context, []
        holdings.find_caches()
        with watching(lambda *launch: self._note(launches.of_triton(*launch))), Operations(self._on_torch):
            function()
        return self._costs

    def start_collective(self, name: str, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns the wait for it. Launches go on meanwhile, but the link takes one collective at a time."""
        if self.group.size == 1:
            return lambda: tensor
        sent, seconds = self.hardware.collective(self.group.size, tensor.nbytes, reduces=name == "all-reduce")
        done = self._link_is_free = max(self._now, self._link_is_free) + seconds

        def wait() -> Tensor:
            cost = Cost(collectives=1, sent_bytes=sent, seconds=max(done - self._now, 0))
            self._add(name, cost)
            return tensor

        return wait

    def _add(self, name: str, cost: Cost) -> None:
        self._costs.append((name, cost))
        self._now += cost.seconds

    def _call(self, name: str, own: Callable[..., Value], parameters: list[str], *values: Any, **named: Any) -> Value:
        if self._operation:
            return own(*values, **named)
        operation = self._operation = Operation(name, dict(zip(parameters, values, strict=False)) | named)
        self._routing = operation.argument(Routing) or self._routing
        try:
            result = own(*values, **named)
        finally:
            self._operation = None
        if operation.launches:
            operation.results = [*launches.tensors_in([result])]
            self._finish(operation)
        return result

    def _on_torch(self, function: Any, arguments: list[Any], result: Any) -> None:
        if self._operation and "empty" in function.overloadpacket.__name__:
            self._operation.buffers.add(result.untyped_storage())
        if launch := launches.of_torch(function, arguments, result):
            self._note(launch)

    def _note(self, launch: Launch) -> None:
        if self._operation:
            self._operation.launches.append(launch)
        else:
            self._finish(Operation("", {}, [launch]))

    def _finish(self, operation: Operation) -> None:
        operation.settle(self._holdings, self._context, self._routing)
        for launch in operation.launches:
            self._add(f"{operation.name}: {launch.kernel}" if operation.name else launch.kernel, self._cost_of(launch))

    def _cost_of(self, launch: Launch) -> Cost:
        sizes, programs = launch.sizes, launch.programs
        moved, weights = sum(sizes.values()), sum(sizes[each] for each in sizes if each in self._holdings.weights)
        held = sum(sizes[each] for each in sizes if each in self._holdings)
        return Cost(
            launches=launch.count,
            programs=programs * launch.count,
            bytes=moved,
            weight_bytes=weights,
            wide_weight_bytes=weights * (programs >= WIDE),
            flops=launch.flops,
            seconds=self.hardware.seconds_of(launch, held),
        )


class _Rank(LoneRank):
    """Rank 0, which has the most to do."""

    def __init__(self, tally: Tally, size: int) -> None:
        super().__init__(0, size)
        self._tally = tally

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.start_all_reduce(tensor)()

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._tally.start_collective("all-reduce", tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._tally.start_collective("all-gather", tensor)().new_empty(self.size, *tensor.shape)

    def all_to_all(self, parts: Tensor) -> Tensor:
        self._tally.start_collective("all-to-all", parts[0])()
        return parts
