"""The settings of vLLM that differ from ours in more than their name."""

import logging
import re
from decimal import Decimal
from typing import Any

from draftwood.core.errors import ConfigError
from draftwood.core.setting_types import flag

logger = logging.getLogger("draftwood")

# For each setting that holds a JSON object, our setting for each of its keys. Keys with None have no effect.
OBJECTS: dict[str, dict[str, str | None]] = {
    "speculative_config": {
        "method": "speculative_algorithm",
        "model": "speculative_draft_model_path",
        "num_speculative_tokens": "speculative_num_steps",  # The length of vLLM's chain is the depth of our tree.
        "disable_by_batch_size": "speculative_disable_batch_threshold",
        **dict.fromkeys(["draft_tensor_parallel_size", "draft_decode_context_parallel_size", "max_model_len"]),
        **dict.fromkeys(["attention_backend", "draft_attention_backend", "moe_backend", "enforce_eager"]),
        **dict.fromkeys(["quantization", "kv_cache_dtype", "draft_kv_cache_dtype", "draft_lm_head_quantization"]),
        **dict.fromkeys(["prompt_lookup_min", "prompt_lookup_max", "num_speculative_tokens_per_batch_size"]),
        **dict.fromkeys(["rejection_sample_method", "draft_sample_method", "enable_adaptive_verification"]),
        **dict.fromkeys(["parallel_drafting", "use_local_argmax_reduction", "disable_padded_drafter_batch"]),
    },
    "structured_outputs_config": {"backend": "grammar_backend", "reasoning_parser": "reasoning_parser"},
}
_SIZES = "context_length", "chunked_prefill_size", "max_total_tokens"
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_METHODS = {"draft_model": "STANDALONE", "ngram_gpu": "NGRAM", "suffix": "NGRAM"}
_LOSSY_SAMPLING = "synthetic", "fly"


def our_value(name: str, value: Any) -> Any:
    """Of the setting of ours with this name, from vLLM's way to write it."""
    text = str(value).strip()
    if name == "context_length" and text.lower() in ("auto", "-1"):
        return None  # Our default also is as much of the model's as fits.
    if name in _SIZES and (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text)):
        return int(Decimal(size[1]) * _MULTIPLIERS[size[2]])
    if name == "speculative_algorithm":
        return "MTP" if text.endswith("_mtp") else _METHODS.get(text, value)
    return value


def require_lossless(key: str, value: Any) -> None:
    if key == "rejection_sample_method" and value in _LOSSY_SAMPLING:
        raise ConfigError(
            f"In --speculative-config, the {key} {value} accepts tokens that the model would not write, "
            "which Draftwood never does; drop it."
        )


def split_replicas(settings: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The settings of one engine, and the number of engines."""
    settings = {name: value for name, value in settings.items() if value is not None}  # None restores a default.
    count, shares_experts = settings.pop("data_parallel_size", 1), settings.pop("enable_expert_parallel", False)
    if count == 1 or not shares_experts:
        return settings, count
    # Such ranks hold one copy of the experts between them, so the model may well not fit on fewer GPUs.
    scaled = {"tp_size": count * settings.get("tp_size", 1)}
    if "max_running_requests" in settings:  # vLLM counts them for each rank.
        scaled["max_running_requests"] = count * settings["max_running_requests"]
    spelt = " ".join(f"{flag(name)} {value}" for name, value in scaled.items())
    logger.warning(f"--data-parallel-size {count} with --enable-expert-parallel runs as one engine, with {spelt}.")
    return settings | scaled, 1


def of_one_engine(settings: dict[str, Any]) -> dict[str, Any]:
    settings, count = split_replicas(settings)
    if count > 1:
        raise ConfigError(
            f"--data-parallel-size {count} asks for several engines, and this is one; "
            f"use `draftwood serve --num-replicas {count}`, or num_replicas in a Serve config."
        )
    return settings
