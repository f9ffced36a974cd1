"""The drafters that come with the package."""

from dataclasses import dataclass
from pathlib import Path

from draftwood.models.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec

_ROOT = Path(__file__).parent
_TARGET, _DIMENSIONS = "smollm2-360m-instruct", (49152, 960, 32)
_FOLDERS = {"auto": "dflash", "EAGLE3": "eagle3", "DFLASH": "dflash", "DDTREE": "dflash"}


@dataclass(frozen=True)
class _Bundled(Checkpoint):
    def path(self, file: str) -> Path:
        """Wherever this node has the package."""
        return _ROOT / self.name / file


def find_bundled(target: ModelSpec, algorithm: str) -> Checkpoint | None:
    """The target is known by its name, on the Hub or in a folder's path, and by its dimensions."""
    arch = target.architecture
    fits = (arch.vocab_size, arch.hidden_size, arch.num_layers) == _DIMENSIONS
    if target.load_format == "dummy" or not (
        fits and _TARGET in target.checkpoint.name.lower() and algorithm in _FOLDERS
    ):
        return None
    found = _Bundled(f"{_TARGET}-{_FOLDERS[algorithm]}", frozenset({"config.json", "model.safetensors"}))
    return found if found.path("model.safetensors").exists() else None
