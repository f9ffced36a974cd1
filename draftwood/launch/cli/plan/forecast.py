"""What an engine would take. Its real layers are built on the meta device, and its real cache is sized from them."""

import functools
from dataclasses import dataclass, replace

import psutil
import torch

from draftwood.cluster.executor.connection import Rank
from draftwood.cluster.ray_runtime.placement import place
from draftwood.cluster.resolve import resolve
from draftwood.cluster.scheduling.splitting import choose_split, size_for
from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.messages.lifecycle import Allocate, CacheCosts, Loaded, Split
from draftwood.kernels.group import LoneRank
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.models.layers.caches import total_costs
from draftwood.models.registry import ModelSpec
from draftwood.workers.resolved_config import ResolvedConfig

GIB = 1 << 30
PROCESS_BYTES = GIB  # An estimate of a process's CUDA context and NCCL's buffers.


@dataclass(frozen=True)
class Machine:
    gpus: int  # 0 for this machine's processor.
    gpu_bytes: int


@dataclass(frozen=True)
class Worker:
    rank: Rank
    device: str
    weight_bytes: int
    costs: CacheCosts


@dataclass(frozen=True)
class Forecast:
    resolved: ResolvedConfig
    workers: list[Worker]
    split: Split
    cache: Allocate  # Of size 0 if the engine would not start.

    @property
    def tokens(self) -> int:
        return self.cache.total_pages * PAGE_SIZE

    @property
    def holds_a_context(self) -> bool:
        return self.tokens >= self.resolved.context_length

    def cache_bytes(self, worker: Worker) -> int:
        costs, nodes = worker.costs, self.resolved.max_nodes * bool(self.tokens)
        pages = self.cache.draft_pages or self.cache.total_pages
        if worker.rank is not None:
            pages = self.cache.shares[worker.rank] if self.cache.shares else self.cache.num_pages
        return pages * PAGE_SIZE * costs.token + nodes * costs.node + self.cache.num_states * costs.state


def forecast(config: EngineConfig, machine: Machine) -> Forecast:
    resolved = resolve(replace(config, device="cuda" if machine.gpus else "cpu"), machine.gpus, hollow=True)
    workers = []
    for rank, slot in place(resolved, machine.gpus).workers.items():
        device = f"GPU {slot.bundle}" if slot.gpus else "CPU"
        if rank is not None:
            workers.append(Worker(rank, device, *_shard(resolved.target, rank, config.tp_size, config.fp8_cache)))
        elif resolved.drafter:
            kernels = ReferenceKernels(torch.device("meta"), resolved.drafter.dtype or torch.float32)
            kernels.gains_by_quantizing = config.kernel_backend != "reference"
            drafter = resolved.drafter.load(kernels)
            fixed_bytes = drafter.weight_bytes + drafter.state_bytes(config.max_running_requests)
            workers.append(Worker(None, device, fixed_bytes, drafter.cache_costs))
    loaded = {worker.rank: _loaded(worker, workers, machine) for worker in workers}
    split = choose_split(resolved, loaded)
    try:
        return Forecast(resolved, workers, split, size_for(resolved, loaded, split.is_split))
    except ConfigError:
        return Forecast(resolved, workers, split, Allocate(0, 0))


@functools.cache
def _shard(target: ModelSpec, rank: int, size: int, fp8_cache: bool) -> tuple[int, CacheCosts]:
    model, weight_bytes = target.load(
        ReferenceKernels(torch.device("meta"), target.dtype), LoneRank(rank, size), fp8_cache
    )
    return weight_bytes, total_costs(model.caches)


def _loaded(worker: Worker, workers: list[Worker], machine: Machine) -> Loaded:
    """What it would report once everyone has loaded."""
    neighbours = [other for other in workers if other.device == worker.device]
    if worker.device == "CPU":
        free, total = psutil.virtual_memory().available, psutil.virtual_memory().total
    else:
        free, total = machine.gpu_bytes - PROCESS_BYTES * len(neighbours), machine.gpu_bytes
    free -= sum(other.weight_bytes for other in neighbours)
    return Loaded(0, "", worker.device, "", worker.weight_bytes, worker.costs, worker.device, free, total)
