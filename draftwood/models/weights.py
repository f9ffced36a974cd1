"""Reads slices of a checkpoint's tensors, or makes them up."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwood.errors import ConfigError

_ALL = slice(None)
_REOPEN_VALUES = 32 << 20


class Weights(Protocol):
    def read(self, name: str, shape: Sequence[int], rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """A slice of the tensor that has this whole shape. It may be a view of the file, so copy what you keep."""


class StoredWeights:
    """Tensors in files, each of which has to be read with the right shape."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        self._unread = set(self.names)

    def read(self, name: str, shape: Sequence[int], rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        if name not in self.names:
            raise ConfigError(f"The checkpoint lacks the tensor {name}; it is incomplete or has the wrong config.json.")
        stored, stored_shape = self._find(name)
        if list(stored_shape) != list(shape):
            raise ConfigError(
                f"The tensor {name} has shape {list(stored_shape)}, but config.json implies {list(shape)}; "
                "use the config that came with these weights."
            )
        self._unread.discard(name)
        return stored[rows] if len(shape) == 1 else stored[rows, columns]

    def require_all_read(self, but: tuple[str, ...]) -> None:
        """A tensor that the model has no place for means that it would compute something else."""
        if extra := sorted(name for name in self._unread if not name.endswith(but)):
            raise ConfigError(
                f"The checkpoint has {len(extra)} tensors that its architecture does not use, such as {extra[0]}; "
                "use the config that came with these weights."
            )

    def _find(self, name: str) -> tuple[Any, Sequence[int]]:
        """Something to slice, and its shape."""
        raise NotImplementedError


class SafetensorsWeights(StoredWeights):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = {name: path for path in paths for name in _open(path).offset_keys()}
        super().__init__(self._paths)
        self._file: Any = None
        self._open_path: Path | None = None
        self._values_read = 0

    def _find(self, name: str) -> tuple[Any, Sequence[int]]:
        # What was read stays resident for as long as its file is mapped.
        if self._paths[name] != self._open_path or self._values_read > _REOPEN_VALUES:
            self._file, self._open_path, self._values_read = _open(self._paths[name]), self._paths[name], 0
        stored = self._file.get_slice(name)
        self._values_read += math.prod(stored.get_shape())
        return stored, stored.get_shape()


class PickledWeights(StoredWeights):
    def __init__(self, path: Path) -> None:
        self._tensors = unpickle(path)
        if not (isinstance(self._tensors, dict) and all(isinstance(t, Tensor) for t in self._tensors.values())):
            raise ConfigError(f"{path} does not hold named tensors; save the model's state_dict.")
        super().__init__(self._tensors)

    def _find(self, name: str) -> tuple[Any, Sequence[int]]:
        return self._tensors[name], self._tensors[name].shape


def unpickle(path: Path) -> Any:
    """What `torch.save` wrote. It can build tensors and plain containers, and runs no code."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle fails in many ways.
        raise ConfigError(f"Cannot read {path} as plain tensors ({type(error).__name__}); get it again.") from None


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
