"""Reads slices of a checkpoint's tensors, or makes them up."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwood.errors import ConfigError

_ALL = slice(None)
_REOPEN_BYTES = 64 << 20


class Weights(Protocol):
    def read(self, name: str, shape: Sequence[int], rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """A slice of the tensor that has this whole shape. It may be a view of the file, so copy what you keep."""


class SafetensorsWeights:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = {name: path for path in paths for name in _open(path).offset_keys()}
        self._unread = set(self._paths)
        self._file: Any = None
        self._open_path: Path | None = None
        self._bytes_read = 0

    def read(self, name: str, shape: Sequence[int], rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        if name not in self._paths:
            raise ConfigError(f"The checkpoint lacks the tensor {name}; it is incomplete or has the wrong config.json.")
        # What was read stays resident for as long as its file is mapped.
        if self._paths[name] != self._open_path or self._bytes_read > _REOPEN_BYTES:
            self._file, self._open_path, self._bytes_read = _open(self._paths[name]), self._paths[name], 0
        stored = self._file.get_slice(name)
        if list(stored.get_shape()) != list(shape):
            raise ConfigError(
                f"The tensor {name} has shape {stored.get_shape()}, but config.json implies {list(shape)}; "
                "use the config that came with these weights."
            )
        tensor = stored[rows] if len(shape) == 1 else stored[rows, columns]
        self._unread.discard(name)
        self._bytes_read += torch.Size(shape).numel() * tensor.itemsize
        return tensor

    def require_all_read(self, but: tuple[str, ...]) -> None:
        """A tensor that the model has no place for means that it would compute something else."""
        if extra := sorted(name for name in self._unread if not name.endswith(but)):
            raise ConfigError(
                f"The checkpoint has {len(extra)} tensors that its architecture does not use, such as {extra[0]}; "
                "use the config that came with these weights."
            )


class DummyWeights:
    """Random weights seeded by their names, so that every way of sharding them gives the same model."""

    def read(self, name: str, shape: Sequence[int], rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) == 1:
            return (values * 0.1 + name.endswith("norm.weight"))[rows]
        return values[rows, columns] * shape[1] ** -0.5


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot read {path} ({error}); download or copy it again.") from None
