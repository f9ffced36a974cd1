"""A tensor-parallel group: who holds which shard, and the collectives that a step needs."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Group:
    """A group of one, whose collectives cost nothing."""

    rank = 0
    size = 1
    device = torch.device("cpu")  # Where its own messages must lie.

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, with the same bits on each. May overwrite its input."""
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts `all_reduce` beside the work that follows. Call the result, once, before using the sum or the input.

        Several may be in flight. One that starts in a CUDA graph must be awaited in the same graph.
        """
        total = self.all_reduce(tensor)
        return lambda: total

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, as [ranks, ...]."""
        return tensor[None]

    def all_to_all(self, parts: Tensor) -> Tensor:
        """From [ranks, ...] with a part for each rank, to the parts that each had for this one."""
        return self.all_gather(parts)[:, self.rank].contiguous()

    def slowest(self, seconds: Sequence[float]) -> list[float]:
        """The maximum of each time over the ranks, by which they all choose alike. All must call it."""
        times = torch.tensor(seconds, dtype=torch.float32, device=self.device)
        return self.all_gather(times).amax(dim=0).tolist()


class LoneRank(Group):
    """One rank whose peers are imagined, and send what it sends. It serves to size and time a shard."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.size, *tensor.shape)

    def all_to_all(self, parts: Tensor) -> Tensor:
        return parts


class TorchGroup(Group):
    """Collectives on a Gloo or NCCL process group."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.rank, self.size, self.device = backend.rank(), backend.size(), device
        self._backend = backend

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.start_all_reduce(tensor)()

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        work = self._backend.allreduce([tensor])  # NCCL's own stream first waits for what is queued on this one.

        def wait() -> Tensor:
            work.wait()  # On a GPU the stream waits, and the host does not.
            return tensor

        return wait

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if tensor.is_cuda:  # A list of outputs would cost a copy for each rank.
            self._backend._allgather_base(gathered, tensor.contiguous()).wait()
        else:
            self._backend.allgather([list(gathered)], [tensor.contiguous()]).wait()
        return gathered

    def all_to_all(self, parts: Tensor) -> Tensor:
        received = parts.new_empty(parts.shape)
        self._backend.alltoall_base(received, parts.contiguous(), [], []).wait()
        return received


def latency(group: Group, tensor: Tensor, rounds: int = 20) -> float:
    """The seconds of one all-reduce. All ranks must call it."""
    for count in 1, rounds:  # The first waits for the last rank to arrive.
        began = time.perf_counter()
        for _ in range(count):
            group.all_reduce(tensor)
        tensor.sum().item()
    return (time.perf_counter() - began) / rounds
