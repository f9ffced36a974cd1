"""Writes what training makes, so that a reader or a crash finds each file whole."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def write_whole(path: Path, content: bytes) -> None:
    """Or not at all. The libraries' own writers would make the file private, and hide a full disk in their errors."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # Replicas may share a folder.
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def publish(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The config comes last, and so says that there is a drafter."""
    write_whole(
        folder / WEIGHTS, save({name: each.cpu().contiguous() for name, each in tensors.items()}, {"format": "pt"})
    )
    write_json(folder / CONFIG, config)
