"""Recognises a published drafter by its config."""

from draftwood.core.errors import ConfigError
from draftwood.drafters.dflash.format import DFlashFormat, read_dflash
from draftwood.drafters.eagle.format import Eagle3Format, read_eagle3
from draftwood.models.architectures.llama import Config
from draftwood.models.base import Architecture

_KINDS = "dspark", "dflash2", "dflash", "eagle3"  # These and the next are found in a name, in lower case.
_OTHER_TYPES = {"domino": "Domino", "peagle": "P-EAGLE", "medusa": "Medusa"}
_DSPARKS = "dspark", "dsparkdraftmodel", "qwen3dsparkmodel"  # The others have other layers than Qwen3's.


def read_format(config: Config, target: Architecture) -> Eagle3Format | DFlashFormat | None:
    """`None` for an ordinary language model. A type that is not implemented is refused by name."""
    settings = {**config, **(config.get("dflash_config") or {})}
    layers = config.get("transformer_layer_config") or config
    declared = config.get("speculators_model_type") or " ".join(config.get("architectures") or ())
    name, projector = declared.lower().replace("_", "").replace("-", ""), settings.get("projector_type") or "dflash"
    kind = next((kind for kind in _KINDS if kind in name), "eagle3" if "draft_vocab_size" in config else None)

    other = next((title for mark, title in _OTHER_TYPES.items() if mark in name or mark == projector), None)
    if kind and projector not in ("dflash", "dspark"):
        other = other or projector
    is_strange = ("speculators_model_type" in config and name != kind) or (kind == "dspark" and name not in _DSPARKS)
    if is_strange or (not kind and "eagle" in name):
        other = other or declared
    if kind and kind != "eagle3" and layers.get("kv_lora_rank"):
        other = other or f"{declared} with latent attention"
    if other:
        raise ConfigError(f"its type, {other}, is not supported; choose an EAGLE-3, DFlash or DSpark drafter.")
    if kind is None:
        return None
    if kind == "eagle3":
        return read_eagle3(settings, layers, target)
    return read_dflash(settings, layers, target.num_layers, is_dspark="dspark" in (kind, projector))
