"""A Ray cluster of this process's own, which listens on and contacts loopback only."""

import contextlib
import functools
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from draftwood.cluster.ray_runtime import cleanup, directory, ray_internals

_OBJECT_STORE_BYTES = 128 << 20  # Only requests pass through it.
_EXIT_SECONDS = 10.0
_PREFERENCES = {
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's own.
    "RAY_worker_niceness": "0",  # By default, any busy process on the machine would starve the ranks.
    # These halve the processor time that Serve takes to pass on a chunk of a stream.
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
}


@contextlib.contextmanager
def private_cluster(gpus: int, serves: bool) -> Iterator[directory.Listing]:
    """A server's processes print here, and are deaf to SIGTERM, so that their owner can drain them when all get it."""
    # Ray's dashboard process asks cloud metadata addresses where it runs, even with usage statistics and the dashboard
    # off, unless the home folder holds a cluster config. So Ray's daemons get a home that does.
    with (
        tempfile.TemporaryDirectory(prefix="draftwood-ray-") as home,
        ThreadPoolExecutor(1, "draftwood-ray") as keeper,
        _overridden(ray_internals.constants(), ray_internals.LOOPBACK_ONLY),
        contextlib.ExitStack() as afterwards,
    ):
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        environment = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            **{name: value for name, value in _PREFERENCES.items() if name not in os.environ},
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
            environment["RAY_AUTH_TOKEN"] = _auth_token()

        def start() -> None:
            with _overridden(os.environ, environment), _blocking_sigterm(serves):
                ray.init(
                    address="local",
                    num_cpus=1,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=serves,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": {"HOME": real_home, "NCCL_SOCKET_IFNAME": "lo"}},
                )

        strangers = set(psutil.Process().children())
        daemons: set[psutil.Process] = set()
        try:
            try:
                # Linux kills the daemons when the thread that started them ends, and the caller's might end early.
                if threading.current_thread() is threading.main_thread():
                    start()
                else:
                    keeper.submit(start).result()
            finally:
                daemons = {child for child in set(psutil.Process().children()) - strangers if _is_ray(child)}
            session = ray_internals.session_folder()
            folders = [home, session, str(directory.own_folder())]
            with _blocking_sigterm(True):
                afterwards.enter_context(cleanup.watching(_family(daemons), folders))
            address = ray.get_runtime_context().gcs_address
            yield directory.Listing(address, environment.get("RAY_AUTH_TOKEN"), os.getpid())
        finally:
            _stop(daemons)


@contextlib.contextmanager
def joining(listing: directory.Listing) -> Iterator[None]:
    """What `ray.init` needs to join another process's private cluster."""
    token = {"RAY_AUTH_TOKEN": listing.token} if listing.token else {}
    with _overridden(os.environ, token), _overridden(ray_internals.constants(), ray_internals.LOOPBACK_ONLY):
        yield


@contextlib.contextmanager
def _overridden(values: MutableMapping[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: values[name] for name in changes if name in values}
    values.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - before.keys():
            values.pop(name, None)
        values.update(before)


@contextlib.contextmanager
def _blocking_sigterm(blocks: bool) -> Iterator[None]:
    """The processes that this thread starts inherit that, as do theirs. A handler of their own does not undo it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * blocks)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def _auth_token() -> str:
    """What keeps this machine's other users out. Ray reads one token a process, so the user's own comes first."""
    with contextlib.suppress(OSError):
        return (Path.home() / ".ray" / "auth_token").read_text().strip()
    return secrets.token_hex(32)


def _is_ray(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return str(Path(ray.__file__).parent) in " ".join(process.cmdline())
    return False


def _family(daemons: set[psutil.Process]) -> set[psutil.Process]:
    processes = set(daemons)
    for daemon in daemons:
        with contextlib.suppress(psutil.Error):
            processes |= set(daemon.children(recursive=True))
    return processes


def _stop(daemons: set[psutil.Process]) -> None:
    """Ray waits for its daemons, but not for the workers and agents that they started."""
    processes = _family(daemons)
    ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
