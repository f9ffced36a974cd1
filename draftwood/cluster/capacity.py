"""How many pages the cache gets, from the memory that the workers found free."""

from collections import defaultdict
from collections.abc import Iterable

from draftwood.config import PAGE_SIZE
from draftwood.errors import ConfigError
from draftwood.messages import Loaded
from draftwood.workers.blueprint import Blueprint

_GPU_STATIC_FRACTION = 0.85
_CPU_SHARE_OF_FREE = 0.25  # The machine has other work to do.


def count_pages(blueprint: Blueprint, workers: Iterable[Loaded]) -> int:
    """Every worker holds its part of every page, so the tightest memory decides."""
    config = blueprint.config
    sharing: defaultdict[str, list[Loaded]] = defaultdict(list)
    for worker in workers:
        if worker.cache_bytes_per_token:
            sharing[worker.memory_id].append(worker)

    tokens = config.max_total_tokens or config.max_running_requests * (blueprint.context_length + PAGE_SIZE)
    for neighbours in sharing.values():
        free = min(worker.free_bytes for worker in neighbours)  # The last to load saw everyone's weights.
        if config.mem_fraction_static or blueprint.device == "cuda":
            usable = free - neighbours[0].total_bytes * (1 - (config.mem_fraction_static or _GPU_STATIC_FRACTION))
        else:
            usable = free * (1 if config.max_total_tokens else _CPU_SHARE_OF_FREE)
        tokens = min(tokens, int(usable / sum(w.cache_bytes_per_token for w in neighbours)) - blueprint.max_nodes)
        if tokens < PAGE_SIZE:
            raise ConfigError(
                f"The weights leave no room for a cache on {neighbours[0].device} ({free / 2**30:.1f} GiB free); "
                "raise --mem-fraction-static or --tp-size, lower --max-running-requests, or use a smaller model."
            )
    return tokens // PAGE_SIZE
