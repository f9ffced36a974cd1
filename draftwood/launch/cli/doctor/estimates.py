"""What the cost model expects of the steps that the trials time on a GPU. It is the model that `plan` prints."""

from typing import Any

from draftwood.cluster.resolve import resolve
from draftwood.core.config import EngineConfig
from draftwood.models.registry import ModelSpec
from draftwood.workers.cost_model.estimate import CostModel
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.target import TargetCosts


def lone_step_seconds(spec: ModelSpec, tp_size: int, nodes: int, depth: int, context: int) -> float:
    """Of one rank without its peers."""
    return TargetCosts(spec, tp_size, Hardware()).step(1, nodes, context, depth=depth, taps=1).of_launches.seconds


def engine_step_seconds(settings: dict[str, Any], nodes: int, context: int) -> float:
    config = EngineConfig(**settings)
    return CostModel(resolve(config, config.tp_size, hollow=True), Hardware(), context).tree(nodes).seconds
