"""What is trained: a drafter's dimensions, and the config under which it is published."""

from dataclasses import dataclass
from typing import Any

from draftwood.models.base import Architecture

EPS, ROPE_THETA = 1e-5, 1e6


@dataclass(frozen=True, kw_only=True)
class Recipe:
    algorithm: str  # "EAGLE3", "DFLASH" or "DSPARK"
    taps: tuple[int, ...]
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    draft_vocab_size: int
    depth: int  # Drafting steps that are trained, or a block's mask tokens.
    batch_tokens: int
    learning_rate: float
    seed: int

    @staticmethod
    def default(algorithm: str, target: Architecture, on_gpu: bool) -> "Recipe":
        """The published sizes for a GPU. For a CPU, one that trains in minutes and drafts in a few milliseconds."""
        hidden, count, is_eagle = target.hidden_size, target.num_layers, algorithm == "EAGLE3"
        head_dim = min(128 if on_gpu else 64, max(hidden // 16 * 2, 4))
        heads = _divisor(hidden, hidden // head_dim if on_gpu else hidden * 2 // 3 // head_dim)
        return Recipe(
            algorithm=algorithm,
            taps=(0 if is_eagle else min(2, count - 1), count * 3 // 4, max(count - 3, count * 3 // 4 + 1)),
            layers=1 if is_eagle else 5 if on_gpu else 2,
            heads=heads,
            kv_heads=_divisor(heads, max(heads // 4, 8)) if on_gpu else heads,
            head_dim=head_dim,
            mlp_width=3 * hidden if on_gpu else hidden * 3 // 2 if is_eagle else hidden,
            draft_vocab_size=min(target.vocab_size, 32000 if on_gpu else 8192),
            depth=(7 if is_eagle else 15) if on_gpu else 3,
            batch_tokens=(4096 if is_eagle else 1024) if on_gpu else 320 if is_eagle else 192,
            learning_rate=(0.4 if is_eagle else 0.25) / max(hidden, 100),
            seed=0,
        )

    def layer_config(self, target: Architecture) -> dict[str, Any]:
        return {
            "hidden_size": target.hidden_size,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": EPS,
            "rope_theta": ROPE_THETA,
            "max_position_embeddings": target.max_positions,
            "vocab_size": target.vocab_size,
            "draft_vocab_size": self.draft_vocab_size,
            "num_target_layers": target.num_layers,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }


def _divisor(number: int, most: int) -> int:
    return next(count for count in range(max(most, 1), 0, -1) if number % count == 0)
