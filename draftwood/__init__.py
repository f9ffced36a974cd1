"""Draftwood serves a large language model on Ray, and settles several tokens a pass by verifying trees of drafts."""

import importlib
from typing import TYPE_CHECKING, Any

from draftwood.core.config import EngineConfig
from draftwood.core.errors import (
    ConfigError,
    DraftwoodError,
    EngineError,
    GenerationError,
    QueueFullError,
    RequestError,
)
from draftwood.core.requests.outputs import (
    Choice,
    Delta,
    Echo,
    Logprob,
    PromptLogprobs,
    Result,
    Speculation,
    Timings,
    ToolCall,
)
from draftwood.core.version import __version__ as __version__
from draftwood.drafters.dflash.ddtree import DDTree, build_ddtree_tree_from_topk

if TYPE_CHECKING:
    from draftwood.launch.api.engine import Engine
    from draftwood.launch.api.handle import Handle, connect

__all__ = [
    "Choice",
    "ConfigError",
    "DDTree",
    "Delta",
    "DraftwoodError",
    "Echo",
    "Engine",
    "EngineConfig",
    "EngineError",
    "GenerationError",
    "Handle",
    "Logprob",
    "PromptLogprobs",
    "QueueFullError",
    "RequestError",
    "Result",
    "Speculation",
    "Timings",
    "ToolCall",
    "build_ddtree_tree_from_topk",
    "connect",
]
_LAZY = {"Engine": "engine", "Handle": "handle", "connect": "handle"}


def __getattr__(name: str) -> Any:
    """`Engine` brings in torch, which `--help` and the light types should not wait for."""
    if name in _LAZY:
        return getattr(importlib.import_module(f"draftwood.launch.api.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'draftwood' has no attribute {name!r}")
