"""Starts a controller on the executor that the settings name."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from draftwood.cluster.local import LocalHead
from draftwood.cluster.resolve import resolve
from draftwood.config import EngineConfig
from draftwood.drafters.base import DrafterSpec
from draftwood.workers.blueprint import Blueprint


class Head(Protocol):
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the `Controller`. It fails with Draftwood's own errors only."""


@contextlib.contextmanager
def open_head(config: EngineConfig, drafter: DrafterSpec | None = None) -> Iterator[tuple[Head, Blueprint]]:
    """A drafter that is given takes the place of the one that the settings name."""
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.executor == "local":
        blueprint = resolve(config, gpus, drafter)
        with contextlib.closing(LocalHead(blueprint)) as local:
            yield local, blueprint
        return

    import ray  # Here, so that the local executor works where Ray is missing.

    from draftwood.cluster import ray_cluster
    from draftwood.cluster.ray_executor import RayHead

    address = ray_cluster.address_to_join(config.ray_address)
    # A private cluster has this machine's GPUs, so mistakes can be found without waiting for it.
    early = None if address or ray.is_initialized() else resolve(config, gpus, drafter)
    with ray_cluster.connected(address, gpus):
        blueprint = early or resolve(config, int(ray.cluster_resources().get("GPU", 0)), drafter)
        with contextlib.closing(RayHead(blueprint)) as remote:
            yield remote, blueprint
