"""A tensor-parallel group: who holds which shard, and the two collectives that a step needs."""

from typing import Any

import torch
from torch import Tensor


class Group:
    """A group of one, whose collectives cost nothing."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, with the same bits on each. May overwrite its input."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, as [ranks, ...]."""
        return tensor[None]


class TorchGroup(Group):
    """Collectives on a Gloo or NCCL process group."""

    def __init__(self, backend: Any) -> None:
        self.rank, self.size = backend.rank(), backend.size()
        self._backend = backend

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self._backend.allreduce([tensor]).wait()
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self._backend.allgather([list(gathered)], [tensor.contiguous()]).wait()
        return gathered
