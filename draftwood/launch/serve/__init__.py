"""The HTTP server, and the Ray Serve application around it."""

from collections.abc import Mapping
from typing import Any

IMPORT_PATH = "draftwood.launch.serve:build_app"
DEPLOYMENT = "Draftwood"


def is_ours(import_path: str) -> bool:
    return import_path.replace(":", ".") == IMPORT_PATH.replace(":", ".")


def build_app(args: Mapping[str, Any]) -> Any:
    """The application builder for `serve run` and `serve deploy`. Its arguments are the engine's settings."""
    from draftwood.launch.serve.deployment import bind, read_arguments  # Here, so that `--help` does not load Ray.

    return bind(read_arguments(args))
