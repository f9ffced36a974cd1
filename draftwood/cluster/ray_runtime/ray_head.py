"""A controller as a Ray actor: starting one, finding one by name, and calling it."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group

from draftwood.cluster.ray_runtime import ray_cluster, ray_internals
from draftwood.cluster.ray_runtime.actors import START_SECONDS, actor_options, did_not_start
from draftwood.cluster.ray_runtime.placement import Bundle, BundleSlot, Placement, place, place_in
from draftwood.cluster.ray_runtime.ray_metrics import mirrored
from draftwood.core.environment import hub_settings
from draftwood.core.errors import ConfigError, DraftwoodError, EngineError, last_line
from draftwood.core.version import __version__

if TYPE_CHECKING:
    from draftwood.workers.resolved_config import ResolvedConfig

logger = logging.getLogger("draftwood")

NAMESPACE = "draftwood"
_PLACEMENT_SECONDS, _AUTOSCALING_SECONDS = 30.0, 1800.0
_SHUTDOWN_SECONDS = 5.0


class ActorHead:
    def __init__(self, name: str, actor: Any) -> None:
        self.name, self._actor = name, actor

    def is_alive(self) -> bool:
        """Until it is, Ray holds back all calls to it."""
        return ray_internals.is_alive(self._actor)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if self._actor is None or not ray.is_initialized():  # A call would start Ray again, with its defaults.
            raise EngineError("The engine was shut down.")
        if not hasattr(self._actor, method):
            raise EngineError(
                f"This process has Draftwood {__version__}, and the engine has 0.1.0 or another version that cannot "
                f"answer `{method}`; install the same build in both places."
            )
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()

        def settle(done: Future[Any]) -> None:
            if (error := done.exception()) is None:
                result.set_result(done.result())
            elif isinstance(error, RayTaskError) and isinstance(error.cause, DraftwoodError):
                result.set_exception(error.cause)
            elif isinstance(error, RayTaskError):
                result.set_exception(EngineError(f"The controller could not {method}: {error.cause!r}"))
            else:
                result.set_exception(EngineError(f"The controller is gone ({last_line(error)}); start a new engine."))

        getattr(self._actor, method).remote(*arguments).future().add_done_callback(settle)
        return result


def find_heads(name: str) -> list[ActorHead]:
    """The engine with this name, or those of a Serve application's replicas, which are named NAME/REPLICA."""
    heads = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == NAMESPACE and name in (actor["name"], actor["name"].rpartition("/")[0]):
            with contextlib.suppress(ValueError):  # It has just ended.
                heads.append(ActorHead(actor["name"], ray.get_actor(actor["name"], NAMESPACE)))
    return heads


class RayHead(ActorHead):
    """A new controller, in a placement group that holds its workers too: the one given, or else its own."""

    def __init__(self, resolved: "ResolvedConfig", group: Any = None) -> None:
        from draftwood.cluster.controller import Controller  # Those who only call an engine need not load these.
        from draftwood.cluster.ray_runtime.ray_executor import RayExecutor

        name = resolved.config.name or uuid.uuid4().hex
        with contextlib.ExitStack() as resources:
            if group is None:
                group, placement = resources.enter_context(reserved(resolved))
            else:
                placement = place_in(resolved, group.bundle_specs)
            options = actor_options(group, BundleSlot(0)) | {"name": name, "namespace": NAMESPACE}
            if not ray_cluster.is_private() and (variables := hub_settings()):  # The workers inherit them from it.
                options["runtime_env"] = {"env_vars": variables}
            executor = functools.partial(RayExecutor, group, placement, resolved.hub_token)
            try:
                actor = ray.remote(Controller).options(**options).remote(resolved, executor)
            except ValueError as error:
                raise ConfigError(f"Cannot name the engine {name!r}; choose another --name. {error}") from None
            resources.callback(ray.kill, actor)
            try:
                ray.get(actor.__ray_ready__.remote(), timeout=START_SECONDS)
            except RayError as error:
                raise did_not_start("The controller", error) from None
            super().__init__(name, actor)
            resources.enter_context(mirrored(self))
            self._resources = resources.pop_all()

    def close(self) -> None:
        with contextlib.suppress(EngineError, TimeoutError):
            self.call("shutdown").result(_SHUTDOWN_SECONDS)
        self._actor = None
        self._resources.close()


@contextlib.contextmanager
def reserved(resolved: "ResolvedConfig") -> Iterator[tuple[Any, Placement]]:
    placement = place(resolved, int(ray.available_resources().get("GPU", 0)))
    group = placement_group(placement.bundles, strategy="PACK")
    try:
        deadline = time.monotonic() + _AUTOSCALING_SECONDS * ray_cluster.can_grow()
        while not group.wait(_PLACEMENT_SECONDS):
            if time.monotonic() > deadline:
                raise no_room(placement.bundles)
            logger.info(waiting_for_room(placement.bundles))
        yield group, placement
    finally:
        remove_placement_group(group)


def no_room(bundles: list[Bundle]) -> ConfigError:
    return ConfigError(
        f"The Ray cluster has no room for {_needs(bundles)}. Stop what holds the rest, add a node, or lower --tp-size."
    )


def waiting_for_room(bundles: list[Bundle]) -> str:
    has_none = any("GPU" in bundle for bundle in bundles) and not ray.cluster_resources().get("GPU")
    hint = " To run without GPUs, set device to cpu." * has_none
    return f"Waiting for the Ray cluster to have room for {_needs(bundles)}.{hint}"


def _needs(bundles: list[Bundle]) -> str:
    def spelt(*amounts: Bundle) -> str:
        return " and ".join(f"{sum(each.get(kind, 0) for each in amounts):g} {kind}s" for kind in ("GPU", "CPU"))

    return f"{spelt(*bundles)}; it has {spelt(ray.available_resources())} free"
