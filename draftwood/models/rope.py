"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from draftwood.errors import ConfigError


def rope_frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """The angle per position of each pair, from either spelling of a config's RoPE settings."""
    rope = {"rope_theta": config.get("rope_theta") or 10000.0}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)) != 1.0:
        raise ConfigError("partial_rotary_factor is not supported for this architecture; choose another model.")
    # In float32 and in this order, as the models were trained.
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies = frequencies / rope["factor"]
    elif kind == "llama3":
        # Pairs that turn often within the original context keep their pace, slow ones are stretched.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    elif kind != "default":
        raise ConfigError(
            f"RoPE scaling {kind!r} is not supported, only 'linear' and 'llama3'. "
            "Remove it from config.json to run at the model's native context length."
        )
    return tuple(frequencies.tolist())


def rotary(positions: Tensor, frequencies: Tensor) -> Tensor:
    """[tokens, head_dim]: cosines, then sines. Computed once for all the layers of a pass."""
    angles = positions[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)
