"""The Ray Serve deployment: each replica owns one engine, inside the placement group that Serve gave it."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import asdict, replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.types import Scope

import draftwood
from draftwood.cluster.ray_runtime import ray_cluster, ray_internals
from draftwood.cluster.ray_runtime.placement import Bundle, bundles_for
from draftwood.cluster.ray_runtime.ray_head import ActorHead, find_heads
from draftwood.core.config import EngineConfig
from draftwood.core.environment import hub_settings, nccl_settings
from draftwood.core.errors import ConfigError, EngineError
from draftwood.core.interpreter import exit_on_sigterm, freeze_gc, shorten_gil_turns
from draftwood.core.requests.notices import warn_once
from draftwood.core.requests.outputs import Delta
from draftwood.launch.api.logs import log_to_stderr
from draftwood.launch.serve import DEPLOYMENT, autoscaling
from draftwood.launch.serve.api import Api, with_bounded_queue
from draftwood.launch.serve.keys import for_serving, with_keys
from draftwood.launch.serve.observability.spans import exporter_class
from draftwood.launch.serve.routes.service import Replicas
from draftwood.launch.serve.routing.router import HINT, Hint, PrefixRouter, tag_of
from draftwood.launch.serve.shared_responses import SharedResponses
from draftwood.models.loading.hub_token import HubToken

# Serve holds back what exceeds a replica's limit. These further places let the engine refuse it with a 429 instead,
# and keep /health and /metrics answering.
_SPARE_PLACES = 64
_REPORTED_PREFIXES, _REPORT_SECONDS = 1024, 1.0


class Replica:
    """Its public methods are those of a deployment handle."""

    def __init__(self, config: EngineConfig, token: HubToken) -> None:
        log_to_stderr(is_stamped=True, is_alone=True)
        exit_on_sigterm()
        token.install()
        if config.otlp_traces_endpoint:
            exporter_class()  # Before the weights load.
        if ray.util.get_node_ip_address() == "127.0.0.1":
            ray_internals.bind_replica_to_loopback()
        config = for_serving(config)  # The deployment's own `runtime_env` may hold the keys.

        class PlacedEngine(draftwood.Engine):
            _group = ray.util.get_current_placement_group()

        context = serve.get_replica_context()
        name = config.name or context.app_name
        self._engine = PlacedEngine(
            **asdict(replace(config, name=f"{name}/{context.replica_id.unique_id}", api_key=None))
        )
        self._prefixes: deque[int] = deque(maxlen=_REPORTED_PREFIXES)
        responses, tag = SharedResponses(context.app_name), tag_of(context.replica_id.unique_id)
        replicas = Replicas(lambda: [*filter(ActorHead.is_alive, find_heads(name))], responses, tag, self._note_prompt)
        self._api = Api(self._engine._dispatcher, replace(config, name=name), replicas)
        freeze_gc()
        shorten_gil_turns()

    def __serve_build_asgi_app__(self) -> Any:
        return self._api.app

    async def check_health(self) -> None:
        """Unlike /health, it passes while the ranks restart: replacing the replica would end the streams."""
        await asyncio.wrap_future(self._engine._dispatcher.head.call("stats"))

    async def record_routing_stats(self) -> dict[str, Any]:
        """For the routers, to which Serve passes it."""
        report = {"capacity": self._engine.config.max_running_requests, "prefixes": [*self._prefixes]}
        try:
            return report | {"load": await asyncio.wrap_future(self._engine._dispatcher.head.call("load"))}
        except EngineError:
            return report | {"is_serving": False}

    async def chat(self, messages: Any, **fields: Any) -> Any:
        return await self._engine.achat(messages, **fields)

    async def generate(self, prompt: Any, **fields: Any) -> Any:
        return await self._engine.agenerate(prompt, **fields)

    async def stream(self, prompt: Any, **fields: Any) -> AsyncGenerator[Delta, None]:
        async with contextlib.aclosing(self._engine.astream(prompt, **fields)) as deltas:
            async for delta in deltas:
                yield delta

    async def stats(self) -> dict[str, Any]:
        return await asyncio.to_thread(self._engine.stats)

    def _note_prompt(self, scope: Scope) -> None:
        """The next turn begins with the whole of it, unless its client rewrites the end of the last message."""
        if HINT not in scope:
            warn_once("Without the controller_options of ray_config.yaml, Serve cannot route a request by its prefix.")
        self._prefixes += Hint(*scope.get(HINT, ())).digests[-2:]

    def __del__(self) -> None:
        if hasattr(self, "_api"):
            self._api.close()
        if hasattr(self, "_engine"):
            self._engine.shutdown()


def read_arguments(given: Mapping[str, Any]) -> EngineConfig:
    """`serve run` gives each value as text."""
    config = with_keys(EngineConfig.from_keywords({str(key): value for key, value in given.items()}, as_text=True))
    if config.executor == "local":
        raise ConfigError("A Serve replica runs its engine on Ray; drop executor, or use `draftwood serve`.")
    return config


def bind(config: EngineConfig, bundles: list[Bundle] | None = None, **options: Any) -> Any:
    """Serve's defaults suit short requests, so they give way to the engine's own limits."""
    config = with_bounded_queue(config)
    assert config.max_queued_requests
    derived = {
        "name": DEPLOYMENT,
        "ray_actor_options": {"num_cpus": 0},
        "placement_group_bundles": bundles or _default_bundles(config),
        "placement_group_strategy": "PACK",
        "max_ongoing_requests": config.max_running_requests + config.max_queued_requests + _SPARE_PLACES,
        "graceful_shutdown_timeout_s": config.watchdog_timeout,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 2.0,
        "health_check_timeout_s": config.watchdog_timeout,
        "max_constructor_retry_count": 1,  # A second try would load the weights again, to fail the same way.
    }
    if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") != "1":  # HAProxy routes by itself, and Serve would refuse ours.
        derived["request_router_config"] = RequestRouterConfig(
            request_router_class=PrefixRouter, request_routing_stats_period_s=_REPORT_SECONDS
        )
    options |= autoscaling.defaults_for(options, config)
    actor = options["ray_actor_options"] = {"num_cpus": 0} | options.get("ray_actor_options", {})
    if variables := nccl_settings() | hub_settings():  # The replica passes them on in its turn.
        given = actor.get("runtime_env") or {}
        actor["runtime_env"] = given | {"env_vars": variables | given.get("env_vars", {})}
    return serve.deployment(serve.ingress()(Replica), **derived | options).bind(config, HubToken.needed_by(config))


def _default_bundles(config: EngineConfig) -> list[Bundle]:
    """The first has a whole CPU, which Serve asks for if a config's `ray_actor_options` leaves out `num_cpus`."""
    first, *others = bundles_for(config.tp_size, on_gpu=True) if _takes_gpus(config) else [Bundle()]
    return [first | {"CPU": 1}, *others]


def _takes_gpus(config: EngineConfig) -> bool:
    if config.device != "auto":
        return config.device == "cuda"
    # `serve run` builds the application before it joins a cluster, which may be one that it starts.
    with (
        contextlib.suppress(ConfigError),
        ray_cluster.connected(ray_cluster.address_to_join(config.ray_address) or "auto", 0),
    ):
        return ray_cluster.gpus_for(config) > 0
    import torch

    return torch.cuda.device_count() > 0
