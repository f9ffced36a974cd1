"""Which tensors are a model's weights, and which its caches. A launch's arguments are told apart by their storage."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from draftwood.kernels.interface import DeltaStates
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Stack
from draftwood.models.layers.caches import DeltaCache, LayerCache
from draftwood.models.layers.sequence_split import SequenceSplit


class Holdings:
    def __init__(self, owner: object) -> None:
        """Of a model or a drafter that has just been loaded, and so holds only weights."""
        found = [*_reachable(owner)]
        self._caches = [each for each in found if isinstance(each, LayerCache)]
        # By storage, the entries of a matrix that each byte holds. Scales and vectors enter no product.
        self.weights: dict[UntypedStorage, float] = {
            each.untyped_storage(): (each.ndim > 1) / each.itemsize
            for each in found
            if isinstance(each, Tensor) and each.is_meta
        }
        for stack in (each for each in found if isinstance(each, Stack)):
            self.weights |= {tensor.untyped_storage(): 0 for tensor in stack.tensors}
            self.weights[stack.codes.untyped_storage()] = stack.coding.per_item / stack.codes.itemsize
        self.pages: set[UntypedStorage] = set()
        self.states: set[UntypedStorage] = set()

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage in self.weights or storage in self.pages or storage in self.states

    @property
    def weight_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self.weights)

    def find_caches(self) -> None:
        """After they have been allocated."""
        paged = [*_reachable([cache for cache in self._caches if not isinstance(cache, DeltaCache)])]
        self.pages = {each.untyped_storage() for each in paged if isinstance(each, Tensor)} - self.weights.keys()
        recurrent = (each for each in _reachable(self._caches) if isinstance(each, DeltaStates))
        self.states = {each.matrices.untyped_storage() for each in recurrent}


def _reachable(root: object) -> Iterator[Any]:
    """Through containers and our own objects, but not through the kernels or a split, which every layer shares."""
    seen: dict[int, object] = {}
    pending = [root]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, ReferenceKernels | SequenceSplit | type):
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, functools.partial):
            pending += [value.args, value.keywords]
        elif type(value).__module__.startswith("draftwood."):
            names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
            pending += [getattr(value, name) for name in names]
