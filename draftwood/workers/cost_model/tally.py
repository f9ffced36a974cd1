"""Counts what a function launches on the meta device. It goes by a launch's tensors and grid, never by its name.

- A launch reads or writes each of its tensors once, but of experts only those that are chosen.
- A launch that has the page table reads each row's whole context. Any other touches an entry for each token.
- A launch that has recurrent states goes through a row's tokens one at a time, or `CHUNK` at a time if it has that.
- A torch operation is one launch, although a sort or a top-k takes several.

Grids and buffers are bounds, so the caller makes them no larger than the step needs.
"""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.cuda.launching import blocks_in, watching
from draftwood.kernels.group import LoneRank
from draftwood.kernels.interface import Kernels, KeyValues, Routing
from draftwood.kernels.layout import Batch
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.holdings import Holdings
from draftwood.workers.cost_model.torch_internals import Operations
from draftwood.workers.cost_model.work import WIDE, Cost

Value = TypeVar("Value")
Arguments = dict[str, Any]

_IDLE = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}  # They read as much of their first tensor as they return.
_UPDATES = {"index_put_", "index_add_", "index_copy_", "index_fill_", "scatter_", "scatter_add_", "scatter_reduce_"}
_FACTORIES = {"new_zeros", "new_full", "new_ones", "zeros_like", "full_like", "ones_like"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_ELEMENTS = 512  # For each program of a torch operation: 128 threads with four each.
_TILE, _RUN = 64, 512  # cuBLAS is taken to have a program for each square tile of the result and each run of K.


class Tally:
    """Whatever is to be counted must be built with its `kernels` and its `group`."""

    def __init__(self, hardware: Hardware, dtype: torch.dtype, ranks: int = 1) -> None:
        self.hardware, self.group = hardware, _Rank(self, ranks)
        self.kernels = TritonKernels(torch.device("meta"), dtype)
        self.kernels.captures = self.kernels.is_asynchronous = True
        for name, function in inspect.getmembers(Kernels, inspect.isfunction):
            if not name.startswith("_"):
                parameters = [*inspect.signature(function).parameters][1:]
                setattr(
                    self.kernels, name, functools.partial(self._call, name, getattr(self.kernels, name), parameters)
                )
        self._operation: tuple[str, Arguments] = "", {}  # The outermost one of `Kernels` that is running.
        self._routing: Routing | None = None
        self._costs: list[tuple[str, Cost]] = []
        self._now = self._link_is_free = 0.0

    def count(self, function: Callable[[], object], holdings: Holdings, context: int) -> list[tuple[str, Cost]]:
        """Each launch and collective in turn, for rows that end up with `context` tokens in the cache."""
        self._holdings, self._context, self._costs = holdings, context, []
        holdings.find_caches()
        with watching(self._on_triton), Operations(self._on_torch):
            function()
        return self._costs

    def start_collective(self, tensor: Tensor, *, reduces: bool) -> Callable[[], Tensor]:
        """Returns the wait for it. Launches go on meanwhile, but the link takes one collective at a time."""
        if self.group.size == 1:
            return lambda: tensor
        sent, seconds = self.hardware.collective(self.group.size, tensor.nbytes, reduces=reduces)
        done = self._link_is_free = max(self._now, self._link_is_free) + seconds

        def wait() -> Tensor:
            cost = Cost(collectives=1, sent_bytes=sent, seconds=max(done - self._now, 0))
            self._add("all-reduce" if reduces else "all-gather", cost)
            return tensor

        return wait

    def _add(self, name: str, cost: Cost) -> None:
        self._costs.append((name, cost))
        self._now += cost.seconds

    def _call(self, name: str, own: Callable[..., Value], parameters: list[str], *values: Any, **named: Any) -> Value:
        outer, arguments = self._operation, dict(zip(parameters, values, strict=False)) | named
        self._operation = outer if outer[0] else (name, arguments)
        self._routing = _one(Routing, arguments) or self._routing
        try:
            return own(*values, **named)
        finally:
            self._operation = outer

    def _on_torch(self, function: Any, arguments: list[Any], result: Any) -> None:
        name, given, made = function.overloadpacket.__name__, [*_tensors(arguments)], [*_tensors([result])]
        if function.is_view or name in _IDLE or not any(each.is_meta and each.numel() for each in made):
            return
        tensors, flops = [*given, *made], 0
        if name in _LOOKUPS:
            tensors = [*given[1:], *made]
        elif name in _UPDATES:
            tensors = given[1:]
        elif name in _FACTORIES:
            tensors = made
        programs = blocks_in(max((each.numel() for each in tensors), default=1) or 1, _ELEMENTS)
        if name in _PRODUCTS:
            (*batches, rows, columns), inner = made[0].shape, given[-1].shape[-2]
            tiles = math.prod(batches) * blocks_in(rows, _TILE) * blocks_in(columns, _TILE)
            programs, flops = tiles * blocks_in(inner, _RUN), 2 * made[0].numel() * inner
        self._launch(f"torch.{name}", programs, _extents(tensors), flops)

    def _on_triton(self, kernel: Any, grid: Sequence[int], arguments: Sequence[Any], constants: Arguments) -> None:
        holdings, (operation, given) = self._holdings, self._operation
        tensors = [*_tensors([*arguments, *constants.values()])]
        sizes, programs, flops, rounds = _extents(tensors), float(math.prod(grid)), 0.0, 0.0
        inputs = (each for each in _tensors([*given.values(), *tensors]) if each.untyped_storage() not in holdings)
        tokens, batch = len(next(inputs)), _one(Batch, given)
        reads_context = batch is not None and batch.page_table.untyped_storage() in sizes

        shares = []
        for storage, tensor in {each.untyped_storage(): each for each in tensors}.items():
            if storage in holdings.weights:
                read, used, busy = (
                    self._use_of(tensor, tokens) if operation != "embed" else (tokens / len(tensor), 0, 1)
                )
                flops += 2 * used * sizes[storage] * holdings.weights[storage]
                sizes[storage] *= read
                shares.append(busy)
            elif storage in holdings.pages:
                entries = len(batch.page_table) * self._context if batch and reads_context else tokens
                sizes[storage] *= min(entries / len(tensor), 1)
            elif storage in holdings.states:
                sizes[storage] *= 2 * (len(tensor) - 1) / len(tensor)  # Each is read and written, but the blank one.
                if batch and batch.recurrence:
                    rounds = blocks_in(batch.row_bound - batch.recurrence.node_bound, constants.get("CHUNK") or 1)
        if batch and reads_context:
            flops += tokens * (self._context - batch.row_bound / 2) * _attention_flops(given)
        self._launch(kernel.__name__, programs * min(shares, default=1), sizes, flops, rounds)

    def _use_of(self, weight: Tensor, tokens: int) -> tuple[float, float, float]:
        """The share of it that is read, how often it is multiplied, and the share of its launch's grid that works."""
        rule = self._routing
        if rule is None or weight.ndim == 2 or self._operation[0] != "mix_experts" or len(weight) < rule.experts:
            return 1, tokens, 1
        shared = len(weight) - rule.experts
        chosen, products = shared + distinct_experts(rule, tokens), tokens * (shared + rule.per_token)
        # A grid has room for every product to choose another expert, and the programs left over return at once.
        return chosen / len(weight), products / len(weight), chosen / min(products, len(weight))

    def _launch(
        self, kernel: str, programs: float, sizes: dict[UntypedStorage, float], flops: float, rounds: float = 0
    ) -> None:
        moved, weights = sum(sizes.values()), sum(sizes[each] for each in sizes if each in self._holdings.weights)
        held = sum(sizes[each] for each in sizes if each in self._holdings)
        cost = Cost(
            launches=1,
            programs=programs,
            bytes=moved,
            weight_bytes=weights,
            wide_weight_bytes=weights * (programs >= WIDE),
            flops=flops,
            seconds=self.hardware.launch(programs, held, moved - held, flops, rounds),
        )
        self._add(f"{self._operation[0]}: {kernel}" if self._operation[0] else kernel, cost)


def distinct_experts(rule: Routing, tokens: int) -> float:
    """How many are expected if each token chooses independently."""
    return rule.experts * (1 - (1 - rule.per_token / rule.experts) ** tokens)


class _Rank(LoneRank):
    """Rank 0, which has the most to do."""

    def __init__(self, tally: Tally, size: int) -> None:
        super().__init__(0, size)
        self._tally = tally

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.start_all_reduce(tensor)()

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._tally.start_collective(tensor, reduces=True)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return super().all_gather(self._tally.start_collective(tensor, reduces=False)())


def _attention_flops(given: Arguments) -> int:
    """For one token and one entry that it sees, over all heads."""
    if cache := _one(KeyValues, given):
        return 4 * (given["qkv"].shape[1] - 2 * cache.heads * cache.head_dim)
    return 2 * given["queries"].shape[1] * (given["cache"].shape[1] + given["rule"].rank)


def _one(kind: type[Value], arguments: Arguments) -> Value | None:
    return next((each for each in arguments.values() if isinstance(each, kind)), None)


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _extents(tensors: Sequence[Tensor]) -> dict[UntypedStorage, float]:
    """Bytes by storage. Views of one storage add up to no more than it holds."""
    sizes: Counter[UntypedStorage] = Counter()
    for tensor in tensors:
        sizes[tensor.untyped_storage()] += tensor.nbytes
    return {storage: min(size, storage.nbytes()) for storage, size in sizes.items()}
