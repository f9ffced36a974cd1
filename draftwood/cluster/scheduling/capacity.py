"""How large the cache gets, from the memory that the workers found free."""

from collections import defaultdict
from collections.abc import Iterable

from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.messages.lifecycle import Allocate, CacheCosts, Loaded
from draftwood.workers.resolved_config import ResolvedConfig

_GPU_MARGIN = 0.03  # For what torch does not count, such as NCCL's buffers, and for other fragmentation.
# Until a warm-up has measured it, the work of a step is taken to need so much, but no more than that share of a GPU.
_WORKING_BYTES, _WORKING_SHARE = 6 << 30, 0.12
_CPU_SHARE_OF_FREE = 0.25  # The machine has other work to do.
_STATES_SHARE = 1 / 3  # Of a recurrent model's cache.
_LEAST_STATES = 2  # The blank one, and one request's.


def static_fraction(config: EngineConfig, gpu_bytes: int) -> float:
    """The share of a GPU for weights and cache, while nothing has been measured."""
    return config.mem_fraction_static or 1 - _GPU_MARGIN - min(_WORKING_BYTES / max(gpu_bytes, 1), _WORKING_SHARE)


def most_tokens(resolved: ResolvedConfig) -> int:
    config = resolved.config
    return config.max_total_tokens or config.max_running_requests * (resolved.context_length + PAGE_SIZE)


def size_cache(resolved: ResolvedConfig, workers: Iterable[Loaded]) -> Allocate:
    """Every worker holds its part of every page and state, so the tightest memory decides."""
    config = resolved.config
    sharing: defaultdict[str, list[Loaded]] = defaultdict(list)
    for worker in workers:
        if worker.costs.token or worker.costs.state:
            sharing[worker.memory_id].append(worker)
    memories = [
        (each, CacheCosts.total(w.costs for w in each), usable_bytes(resolved, each)) for each in sharing.values()
    ]

    tokens, states = most_tokens(resolved), 0
    if shares := [int(usable * _STATES_SHARE / costs.state) for _, costs, usable in memories if costs.state]:
        running, context = 1 + config.max_running_requests, min(tokens, resolved.context_length + PAGE_SIZE)
        # Snapshots are a luxury beside one full context.
        spare = min(int((usable - context * c.token) / c.state) for _, c, usable in memories if c.state)
        snapshots = 0 if config.disable_radix_cache else min(tokens // PAGE_SIZE, max(spare - running, 0))
        states = max(min(*shares, running + snapshots), _LEAST_STATES)
    for neighbours, costs, usable in memories:
        tokens = min(tokens, int((usable - states * costs.state) / max(costs.token, 1)))
        if tokens < PAGE_SIZE:
            raise no_room(neighbours)
    return Allocate(tokens // PAGE_SIZE, states)


def no_room(neighbours: list[Loaded]) -> ConfigError:
    free = min(worker.free_bytes for worker in neighbours)
    return ConfigError(
        f"The weights leave no room for a cache on {neighbours[0].device} ({free / 2**30:.1f} GiB free); "
        "`draftwood plan` with the same settings says what would fit."
    )


def usable_bytes(resolved: ResolvedConfig, neighbours: list[Loaded]) -> float:
    """Bytes for pages and states, once the tree nodes have theirs."""
    config = resolved.config
    free, total = min(worker.free_bytes for worker in neighbours), neighbours[0].total_bytes
    measured = [worker.working_bytes for worker in neighbours if worker.working_bytes is not None]
    if resolved.device == "cuda" and measured:
        usable = free - max(sum(measured) + total * _GPU_MARGIN, total * (1 - (config.mem_fraction_static or 1)))
    elif config.mem_fraction_static or resolved.device == "cuda":
        usable = free - total * (1 - static_fraction(config, total))
    else:
        usable = free * (1 if config.max_total_tokens else _CPU_SHARE_OF_FREE)
    if resolved.device == "cuda" and config.gpu_memory_utilization:
        # As in vLLM, the share covers all that this engine holds, and nothing that other programs do.
        unmeasured = total * (1 - static_fraction(config, total))
        working = sum(measured) + total * _GPU_MARGIN if measured else unmeasured
        weights = sum(worker.weight_bytes for worker in neighbours)
        usable = min(usable, total * config.gpu_memory_utilization - weights - working)
    return usable - resolved.max_nodes * sum(worker.costs.node for worker in neighbours)
