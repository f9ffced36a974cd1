"""The configs of EAGLE-3 and 3.1, with Llama's attention or with latent attention."""

from dataclasses import dataclass
from typing import Any

from draftwood.core.errors import ConfigError
from draftwood.drafters.formats import UNBOUNDED, DraftFormat, read_llama_layers, read_sizes, read_taps, taps_of
from draftwood.models.architectures.deepseek_v3 import LatentArchitecture, read_latent
from draftwood.models.architectures.llama import Config, LlamaArchitecture
from draftwood.models.base import Architecture

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Format(DraftFormat):
    layers: LlamaArchitecture | LatentArchitecture
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool
    window: int | None  # All of a tree sees what its root sees: so many positions, its own among them.

    @property
    def algorithms(self) -> tuple[str, ...]:
        return ("EAGLE3",)


def read_eagle3(settings: Config, layers: Config, target: Architecture) -> Eagle3Format:
    slides = layers.get("use_sliding_window") or "sliding_attention" in (layers.get("layer_types") or ())
    if slides and layers["num_hidden_layers"] > 1:
        raise ConfigError("EAGLE-3 with a sliding window and several layers is not supported; choose another drafter.")
    return Eagle3Format(
        **read_sizes(settings, _read_layers(layers)),
        **_read_taps(settings, target),
        norm_before_residual=bool(settings.get("norm_before_residual")),
        norm_before_fc=bool(settings.get("norm_before_fc")),
        fc_norm=bool(settings.get("fc_norm") or settings.get("use_aux_norm")),
        norm_output=bool(settings.get("norm_output")),
        window=layers["sliding_window"] if slides else None,
    )


def _read_layers(config: Config) -> Architecture:
    if not config.get("kv_lora_rank"):
        return read_llama_layers(config, qk_norm=config.get("model_type") == "qwen3")
    fields = read_latent({**UNBOUNDED, **config})
    return LatentArchitecture(**fields, max_tp_size=1, inner_eps=fields["eps"])


def _read_taps(settings: Config, target: Architecture) -> dict[str, Any]:
    nested, count = (settings.get("eagle_config") or {}).get(_TAPS_KEY), target.num_layers
    if not nested or settings.get("target_layer_ids"):
        return read_taps(settings) or taps_of([2, count // 2, count - 3], outputs=False)
    # The nested list names layers by their outputs. Drafters for Kimi and DeepSeek come with either numbering, which
    # shows in the first layer, as SGLang reads them. Those of `distill` give both lists.
    is_known = nested[0] in (-1, 1) or settings.get(_TAPS_KEY) == [layer + 1 for layer in nested]
    return taps_of(nested, outputs=is_known or not isinstance(target, LatentArchitecture))
