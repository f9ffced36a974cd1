"""The drafters that come with the package."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from draftwood.core.errors import ConfigError
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.stored import SafetensorsWeights
from draftwood.models.registry import ModelSpec

_ROOT = Path(__file__).parent
_TARGET, _DIMENSIONS = "smollm2-360m-instruct", (49152, 960, 32)
_NORM, _NORM_DIGEST = "model.norm.weight", "da0b559bcdc1ca28"
_FOLDERS = {"auto": "eagle3", "EAGLE3": "eagle3", "DSPARK": "dspark", "DDTREE": "dspark", "DFLASH": "dspark"}


@dataclass(frozen=True)
class _Bundled(Checkpoint):
    def path(self, file: str) -> Path:
        """Wherever this node has the package."""
        return _ROOT / self.name / file


def find_bundled(target: ModelSpec, algorithm: str) -> Checkpoint | None:
    if algorithm not in _FOLDERS or not _is_their_target(target):
        return None
    found = _Bundled(f"{_TARGET}-{_FOLDERS[algorithm]}", frozenset({"config.json", "model.safetensors"}))
    if not (weights := found.path("model.safetensors")).exists():
        raise ConfigError(f"This install lacks {weights}; install again, or pass --speculative-algorithm NGRAM.")
    return found


def _is_their_target(target: ModelSpec) -> bool:
    """By its name, which also admits a fine-tune, or else by its weights, since a folder may be named anything."""
    arch, checkpoint = target.architecture, target.checkpoint
    if target.load_format == "dummy" or (arch.vocab_size, arch.hidden_size, arch.num_layers) != _DIMENSIONS:
        return False
    if _TARGET in checkpoint.name.lower():
        return True
    if checkpoint.commit or not (weights := SafetensorsWeights(checkpoint.weight_files())).has(_NORM):
        return False
    bits = weights.tensor(_NORM, [arch.hidden_size]).bfloat16().view(torch.int16)
    return hashlib.sha256(bits.numpy().tobytes()).hexdigest().startswith(_NORM_DIGEST)
