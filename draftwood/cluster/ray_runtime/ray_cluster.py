"""This process's connection to a Ray cluster: the one that it is told to join, or a private one."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from draftwood.cluster.ray_runtime import directory
from draftwood.cluster.ray_runtime.private_cluster import joining, private_cluster
from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError

logger = logging.getLogger("draftwood")

_REACH_SECONDS = 10.0

_lock = threading.Lock()
_users = 0
_cleanup = contextlib.ExitStack()
_private: list[directory.Listing] = []  # This process's own cluster, while it has one.


def address_to_join(configured: str | None) -> str | None:
    """Inside a Ray job, RAY_ADDRESS names the job's cluster."""
    address = configured or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


@contextlib.contextmanager
def connected(address: str | None, gpus: int, serves: bool = False) -> Iterator[None]:
    """Keep this process connected. Engines share the connection, and one that the user made is left as it is."""
    global _users
    with _lock:
        if not ray.is_initialized():
            try:
                _connect(address, gpus, serves)
            except BaseException:
                _cleanup.close()
                raise
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _cleanup.close()


def is_private() -> bool:
    return bool(_private)


def can_grow() -> bool:
    """Ray's autoscaler and KubeRay label their nodes. Neither tells which kinds it could add, or whether any."""
    return any(node["Alive"] and node["Labels"].get("ray.io/node-group") for node in ray.nodes())


def gpus_for(config: EngineConfig) -> int:
    """The cluster's GPUs, with those that an autoscaler would be asked for."""
    present = int(ray.cluster_resources().get("GPU", 0))
    if present >= config.tp_size or config.device == "cpu" or not can_grow():
        return present
    if not present and config.device == "auto":
        logger.warning("The cluster has no GPUs now, so its autoscaler is asked for some. Set device to cpu for none.")
    return config.tp_size


@contextlib.contextmanager
def advertised(name: str | None) -> Iterator[None]:
    """If the cluster is private, let `join_for` find it by this engine's name."""
    with directory.listed(name, _private[0]) if name and _private else contextlib.nullcontext():
        yield


def join_for(name: str, address: str | None) -> None:
    """Join the cluster on which an engine should be, for as long as this process runs. It never starts one."""
    with _lock:
        if ray.is_initialized():
            return
        if address := address_to_join(address):
            _join(address)
        elif listing := directory.look_up(name):
            with joining(listing):
                _join(listing.address)
        else:
            try:
                _join("auto")
            except ConfigError:
                raise ConfigError(
                    f"No engine named {name!r} runs on this machine; check the name, or give its cluster's address."
                ) from None


def _connect(address: str | None, gpus: int, serves: bool) -> None:
    if address is None:
        _private.append(_cleanup.enter_context(private_cluster(gpus, serves)))
        _cleanup.callback(_private.clear)
    else:
        _join(address)
        _cleanup.callback(ray.shutdown)


def _join(address: str) -> None:
    try:
        if (target := urlsplit(f"//{address}")).port:  # Ray would keep trying a closed port for minutes.
            socket.create_connection((target.hostname, target.port), _REACH_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {address} ({error}). Check --ray-address and RAY_ADDRESS, "
            "or leave both unset for a private cluster."
        ) from None
