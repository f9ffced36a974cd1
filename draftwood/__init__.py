"""Draftwood serves a large language model on Ray, and settles several tokens a pass by verifying trees of drafts."""

from typing import TYPE_CHECKING, Any

from draftwood.config import EngineConfig
from draftwood.drafters.ddtree import DDTree, build_ddtree_tree_from_topk
from draftwood.errors import ConfigError, DraftwoodError, EngineError, QueueFullError, RequestError
from draftwood.requests import Choice, Delta, Logprob, Result, Speculation

if TYPE_CHECKING:
    from draftwood.launch.engine import Engine

__version__ = "0.1.0"
__all__ = [
    "Choice",
    "ConfigError",
    "DDTree",
    "Delta",
    "DraftwoodError",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Logprob",
    "QueueFullError",
    "RequestError",
    "Result",
    "Speculation",
    "build_ddtree_tree_from_topk",
]


def __getattr__(name: str) -> Any:
    """`Engine` brings in torch, which `--help` and the light types should not wait for."""
    if name == "Engine":
        from draftwood.launch.engine import Engine

        return Engine
    raise AttributeError(f"module 'draftwood' has no attribute {name!r}")
