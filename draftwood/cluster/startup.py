"""Starts a controller on the executor that the settings name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from draftwood.cluster.executor.local import LocalHead
from draftwood.cluster.head import Head
from draftwood.cluster.resolve import resolve
from draftwood.core.config import EngineConfig
from draftwood.drafters.base import DrafterSpec
from draftwood.workers.resolved_config import ResolvedConfig


@contextlib.contextmanager
def open_head(
    config: EngineConfig, drafter: DrafterSpec | None = None, group: Any = None
) -> Iterator[tuple[Head, ResolvedConfig]]:
    """A drafter that is given takes the place of the one that the settings name. `group` is a placement group."""
    if config.executor == "local":
        resolved = resolve(config, local_gpus(config), drafter)
        with contextlib.closing(LocalHead(resolved)) as local:
            yield local, resolved
        return

    # Here, so that the local executor works where Ray is missing.
    from draftwood.cluster.ray_runtime.ray_head import RayHead

    with contextlib.ExitStack() as resources:
        if group is None:
            resolved = resources.enter_context(on_cluster(config, drafter))
        else:
            resolved = resolve(config, int(sum(bundle.get("GPU", 0) for bundle in group.bundle_specs)), drafter)
        yield resources.enter_context(contextlib.closing(RayHead(resolved, group))), resolved


@contextlib.contextmanager
def on_cluster(
    config: EngineConfig, drafter: DrafterSpec | None = None, *, serves: bool = False
) -> Iterator[ResolvedConfig]:
    """Join or start the cluster, and settle the settings for it. A server waits for GPUs that it is told to use."""
    import ray

    from draftwood.cluster.ray_runtime import ray_cluster

    address, gpus = ray_cluster.address_to_join(config.ray_address), local_gpus(config)
    # A private cluster has this machine's GPUs, so mistakes can be found without waiting for it.
    early = None if address or ray.is_initialized() else resolve(config, gpus, drafter)
    with ray_cluster.connected(address, gpus, serves), ray_cluster.advertised(config.name):
        awaited = config.tp_size if serves and config.device == "cuda" else 0
        yield early or resolve(config, max(ray_cluster.gpus_for(config), awaited), drafter)


def local_gpus(config: EngineConfig) -> int:
    return 0 if config.device == "cpu" else torch.cuda.device_count()
