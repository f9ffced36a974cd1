"""The autotuner's times on disk. Each choice has a file of its own, so that ranks can write side by side."""

import contextlib
import functools
import hashlib
import importlib.metadata
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import torch

from draftwood.core.environment import cache_folder
from draftwood.kernels import driver


def path_for(device: torch.device, choice: Sequence[str]) -> Path:
    """Another card, driver, library or source of ours has other files."""
    machine = torch.cuda.get_device_properties(device).name, driver.cuda_version(), _software()
    return cache_folder() / "autotune" / _digest(machine) / f"{_digest(choice)}.json"


def load(path: Path) -> dict[str, float] | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, float])
    except (OSError, msgspec.DecodeError):
        return None


def save(path: Path, times: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError):  # Then the next start times them again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(msgspec.json.encode(times))
        Path(file.name).replace(path)


@functools.cache
def _software() -> str:
    libraries = [each.version for name in ("triton", "vllm") for each in importlib.metadata.distributions(name=name)]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return _digest((torch.__version__, libraries, sources))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
