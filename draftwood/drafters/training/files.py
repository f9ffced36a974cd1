"""Writes what training makes, so that a reader or a crash finds each file whole."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def write_whole(path: Path, content: bytes, *, syncs: bool = True) -> None:
    """Or not at all. The libraries' own writers would make the file private, and hide a full disk in their errors."""
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.write(content)
        if syncs:
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, content: Any) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def serialize(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: each.cpu().contiguous() for name, each in tensors.items()}, {"format": "pt"})


def publish(folder: Path, config: Mapping[str, Any], weights: bytes) -> None:
    """The config comes last, and so says that there is a drafter."""
    write_whole(folder / WEIGHTS, weights)
    write_json(folder / CONFIG, config)
