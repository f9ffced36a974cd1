"""A launch as its tensors and its grid show it. At first it is taken to read or write each tensor once."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from draftwood.kernels.cuda.launching import blocks_in

_IDLE = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}  # They read as much of their first tensor as they return.
_UPDATES = {"index_put_", "index_add_", "index_copy_", "index_fill_", "scatter_", "scatter_add_", "scatter_reduce_"}
_FACTORIES = {"new_zeros", "new_full", "new_ones", "zeros_like", "full_like", "ones_like"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_SEVERAL = {"logsumexp": 9, "sort": 3, "topk": 2}  # About so many launches. Any other operation is one.
_LONG_ROW, _LONG_TOPK = 20_000, 12  # torch spreads the top-k of a longer row over the card, in passes over its bits.
_ELEMENTS = 512  # For each program of a torch operation: 128 threads with four each.
_TILE, _RUN = 64, 512  # cuBLAS is taken to have a program for each square tile of the result and each run of K.


@dataclass(eq=False)
class Launch:
    kernel: str
    programs: float  # Those that do any work.
    tensors: dict[UntypedStorage, Tensor]
    sizes: dict[UntypedStorage, float]  # The bytes that it reads or writes.
    constants: Mapping[str, Any] | None = None  # Of a Triton kernel. A torch operation's sizes need no correction.
    flops: float = 0
    rounds: float = 0  # Of a loop in which each depends on the one before.
    trips: int = 0  # To memory and back, before or after its main work.
    repeated_bytes: float = 0  # That its programs read again, from L2.
    count: int = 1


def of_triton(kernel: Any, grid: Sequence[int], arguments: Sequence[Any], constants: Mapping[str, Any]) -> Launch:
    return Launch(kernel.__name__, math.prod(grid), *_by_storage([*arguments, *constants.values()]), constants)


def of_torch(function: Any, arguments: Sequence[Any], result: Any) -> Launch | None:
    """None if it launches nothing."""
    name, given, made = function.overloadpacket.__name__, [*tensors_in(arguments)], [*tensors_in([result])]
    if function.is_view or name in _IDLE or not any(each.is_meta and each.numel() for each in made):
        return None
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
    count = _LONG_TOPK if name == "topk" and given[0].shape[-1] >= _LONG_ROW else _SEVERAL.get(name, 1)
    return Launch(f"torch.{name}", programs, *_by_storage(tensors), flops=flops, count=count)


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _by_storage(values: Sequence[Any]) -> tuple[dict[UntypedStorage, Tensor], dict[UntypedStorage, float]]:
    """Views of one storage add up to no more than it holds."""
    tensors, sizes = {}, Counter[UntypedStorage]()
    for tensor in tensors_in(values):
        tensors[storage := tensor.untyped_storage()] = tensor
        sizes[storage] += tensor.nbytes
    return tensors, {storage: min(size, storage.nbytes()) for storage, size in sizes.items()}
