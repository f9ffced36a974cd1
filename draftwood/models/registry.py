"""From a checkpoint's config to a model on one rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from draftwood.core.errors import ConfigError
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import HOST
from draftwood.models.architectures.deepseek_v3 import read_deepseek_v3
from draftwood.models.architectures.llama import Config, read_llama
from draftwood.models.architectures.qwen import read_qwen2, read_qwen3, read_qwen3_moe
from draftwood.models.architectures.qwen3_5 import read_qwen3_5, read_qwen3_5_moe
from draftwood.models.base import Architecture, Model
from draftwood.models.layers.rounding import open_loader
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.quantization import Quantization, read_quantization
from draftwood.models.loading.rounded import ROUNDINGS, Rounding
from draftwood.models.loading.stored import SafetensorsWeights, StoredWeights
from draftwood.models.loading.weights import DummyWeights, HollowWeights, Naming, Weights

_FAMILIES: dict[str, tuple[Callable[[Config], Architecture], Naming]] = {
    "LlamaForCausalLM": (read_llama, Naming.TEXT),
    "Qwen2ForCausalLM": (read_qwen2, Naming.TEXT),
    "Qwen3ForCausalLM": (read_qwen3, Naming.TEXT),
    "Qwen3MoeForCausalLM": (read_qwen3_moe, Naming.TEXT),
    "Qwen3_5ForCausalLM": (read_qwen3_5, Naming.TEXT),
    "Qwen3_5ForConditionalGeneration": (read_qwen3_5, Naming.QWEN),
    "Qwen3_5MoeForCausalLM": (read_qwen3_5_moe, Naming.TEXT),
    "Qwen3_5MoeForConditionalGeneration": (read_qwen3_5_moe, Naming.QWEN),
    "DeepseekV3ForCausalLM": (read_deepseek_v3, Naming.TEXT),
    "KimiK25ForConditionalGeneration": (read_deepseek_v3, Naming.KIMI),
}
MODELOPT_FILE = "hf_quant_config.json"

# What changes nothing when it is left out: RoPE's frequencies, a packed matrix's shape, the scales of activations,
# which stay unquantized here, and those of an FP8 cache that is not in use.
SPARE_TENSORS = r"(rotary_emb\.inv_freq|\.weight_shape|\.input(_global)?_scale|\.[kvq]_scale)$"
VOCABULARY_TENSORS = r"embed_tokens\.|lm_head\.|model\.norm\."  # What a drafter may borrow.
_OTHER_PARTS = r"^(model\.)?(visual|vision_tower|mm_projector|multi_modal_projector)\.|^mtp\.|lm_head\.weight$"


@dataclass(frozen=True)
class ModelSpec:
    """A model that is known to be supported, and not yet loaded."""

    checkpoint: Checkpoint
    architecture: Architecture
    dtype: torch.dtype
    load_format: str  # As the setting, or "hollow" for shapes alone.
    quantization: Quantization
    naming: Naming
    rounding: Rounding | None = None

    @staticmethod
    def read(checkpoint: Checkpoint, dtype: str, load_format: str) -> "ModelSpec":
        outer = checkpoint.read_json("config.json")
        with checkpoint.reading_config():
            name = (outer.get("architectures") or ["(none)"])[0]
            if name not in _FAMILIES:
                raise ConfigError(f"it has the architecture {name}; choose one of {', '.join(_FAMILIES)}.")
            read, naming = _FAMILIES[name]
            config = outer | (outer.get("text_config") or {})
            config["tie_word_embeddings"] = bool(outer.get("tie_word_embeddings", config.get("tie_word_embeddings")))
            declared = outer.get("quantization_config") or config.get("quantization_config")
            if not declared and MODELOPT_FILE in checkpoint.files:
                declared = checkpoint.read_json(MODELOPT_FILE).get("quantization")
            architecture, quantization = read(config), read_quantization(declared)
        if dtype == "auto":
            dtype = "float16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "bfloat16"
        return ModelSpec(checkpoint, architecture, getattr(torch, dtype), load_format, quantization, naming)

    def quantized(self, setting: str) -> "ModelSpec":
        """With a value of `--quantization`. Launch lines also give `fp8` to say what a checkpoint is already."""
        return self if setting == "fp8" and self.quantization.rules else replace(self, rounding=ROUNDINGS.get(setting))

    def check_files(self) -> None:
        """That a folder's are whole, or that the Hub lists some. Only the nodes that load weights download them."""
        if self.checkpoint.commit is None:
            self.open_weights()
        elif self.load_format == "auto":
            self.checkpoint.weight_names()

    def open_weights(self, device: torch.device = HOST, tensors: str | None = None) -> Weights:
        """Dummy weights are drawn on `device`. `tensors` is a regex of all that will be read."""
        if self.load_format == "auto":
            return SafetensorsWeights(self.checkpoint.weight_files(tensors), self.quantization)
        made_up = DummyWeights if self.load_format == "dummy" else HollowWeights
        return made_up(self.quantization, self.naming, device)

    def load(
        self,
        kernels: Kernels,
        group: Group,
        fp8_cache: bool = False,
        report: Callable[[float], object] = lambda _: None,
    ) -> tuple[Model, int]:
        """This rank's shard, and the bytes of its matrices."""
        loader = open_loader(weights := self.open_weights(kernels.device), kernels, group, self.rounding)
        loader.fp8_cache, loader.report = fp8_cache, report
        model, mtp = self.architecture.build(loader), self.architecture.mtp
        if isinstance(weights, StoredWeights):
            weights.require_all_read(but="|".join([SPARE_TENSORS, _OTHER_PARTS, *([mtp.tensors] if mtp else [])]))
        return model, loader.loaded_bytes
