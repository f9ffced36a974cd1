"""Autoscaling defaults that suit an engine. Serve's own add a replica for every two requests."""

from typing import Any

from draftwood.cluster.ray_runtime import ray_internals
from draftwood.core.config import EngineConfig
from draftwood.launch.serve import DEPLOYMENT, is_ours

_FULL = 0.75  # Of a batch. The rest is for what arrives while a new replica loads.


def autoscales(options: dict[str, Any]) -> bool:
    return options.get("num_replicas") == "auto" or bool(options.get("autoscaling_config"))


def defaults_for(options: dict[str, Any], config: EngineConfig) -> dict[str, Any]:
    """What to change in a deployment's options."""
    if not autoscales(options):
        return {}
    target = {"target_ongoing_requests": _FULL * config.max_running_requests}
    return {"autoscaling_config": target | (options.get("autoscaling_config") or {})}


def install() -> None:
    """Serve's controller calls this. It applies a config's `deployments` where an application's builder cannot see."""
    ray_internals.amend_serve_configs(_amended)


def _amended(application: Any) -> Any:
    if not is_ours(application.import_path or ""):
        return application
    config, deployments = EngineConfig.from_keywords(application.args, as_text=True), []
    for deployment in application.deployments:
        options = deployment.model_dump(exclude_unset=True) if deployment.name == DEPLOYMENT else {}
        deployments.append(deployment.model_copy(update=defaults_for(options, config)))
    return application.model_copy(update={"deployments": deployments})
