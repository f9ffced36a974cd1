"""What Draftwood reads from environment variables in more than one place."""

import os
from pathlib import Path

_HUB_FOLDERS = {"HF_HOME", "HF_HUB_CACHE"}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftwood"


def nccl_settings() -> dict[str, str]:
    """A cluster's processes would not inherit them."""
    return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def hub_settings() -> dict[str, str]:
    """For a cluster's processes too. Ray logs a runtime environment, so tokens are left out."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("HF_") and "TOKEN" not in name}
    return settings | {name: os.path.abspath(os.path.expanduser(settings[name])) for name in _HUB_FOLDERS & {*settings}}
