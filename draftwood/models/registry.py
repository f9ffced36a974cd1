"""From a checkpoint's config to a model on one rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from draftwood.errors import ConfigError
from draftwood.kernels.group import Group
from draftwood.kernels.reference import Kernels
from draftwood.models.base import Architecture, Model
from draftwood.models.checkpoint import Checkpoint
from draftwood.models.layers import Loader
from draftwood.models.llama import read_llama
from draftwood.models.qwen import read_qwen2, read_qwen3
from draftwood.models.weights import DummyWeights, SafetensorsWeights, StoredWeights, Weights

_READERS: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    "LlamaForCausalLM": read_llama,
    "Qwen2ForCausalLM": read_qwen2,
    "Qwen3ForCausalLM": read_qwen3,
}
# Some checkpoints store a tied head a second time, or RoPE's frequencies.
_DERIVED_TENSORS = ("lm_head.weight", "rotary_emb.inv_freq")


@dataclass(frozen=True)
class ModelSpec:
    """A model that is known to be supported, and not yet loaded."""

    checkpoint: Checkpoint
    architecture: Architecture
    dtype: torch.dtype
    dummy: bool

    @staticmethod
    def read(checkpoint: Checkpoint, dtype: str, load_format: str) -> "ModelSpec":
        config = checkpoint.read_json("config.json")
        name = (config.get("architectures") or ["(none)"])[0]
        if name not in _READERS:
            raise ConfigError(f"{checkpoint.name} has the architecture {name}; choose one of {', '.join(_READERS)}.")
        if config.get("quantization_config"):
            raise ConfigError(f"{checkpoint.name} is quantized, which is not supported; use its 16-bit release.")
        with checkpoint.reading_config():
            architecture = _READERS[name](config)
        if dtype == "auto":
            dtype = "float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"
        return ModelSpec(checkpoint, architecture, getattr(torch, dtype), load_format == "dummy")

    def fetch(self) -> None:
        """Download the weights, and check that every file is there and whole."""
        self.open_weights()

    def open_weights(self) -> Weights:
        return DummyWeights() if self.dummy else SafetensorsWeights(self.checkpoint.weight_files())

    def load(self, kernels: Kernels, group: Group) -> tuple[Model, int]:
        """This rank's shard, and the bytes of its matrices."""
        loader = Loader(self.open_weights(), kernels, group)
        model = self.architecture.build(loader)
        if isinstance(loader.weights, StoredWeights):
            loader.weights.require_all_read(but=_DERIVED_TENSORS)
        return model, loader.loaded_bytes
