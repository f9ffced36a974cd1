"""What is trained: a drafter's dimensions, and the config under which it is published."""

from dataclasses import dataclass
from typing import Any

from draftwood.models.base import Architecture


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
    depth: int  # The tokens ahead that it learns to guess.
    sliding_window: int | None = None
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
            draft_vocab_size=min(target.vocab_size, 32000 if on_gpu else 12288),
            depth=(7 if is_eagle else 15) if on_gpu else 5 if is_eagle else 4,
            # With fewer tokens than the width, Muon would take most of the time.
            batch_tokens=(8192 if is_eagle else 2048) if on_gpu else max(hidden * 5 // 4 if is_eagle else hidden, 192),
            learning_rate=0.032 * hidden**-0.5,
            seed=0,
        )

    def config(self, target: Architecture) -> dict[str, Any]:
        own = self._eagle3_config() if self.algorithm == "EAGLE3" else self._dflash_config(target)
        return own | {
            "hidden_size": target.hidden_size,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "max_position_embeddings": target.max_positions,
            "vocab_size": target.vocab_size,
            "draft_vocab_size": self.draft_vocab_size,
            "num_target_layers": target.num_layers,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }

    def _eagle3_config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            # SGLang reads the first and vLLM the second, and they count differently.
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.taps]},
            "eagle_aux_hidden_state_layer_ids": list(self.taps),
            **({"use_sliding_window": True, "sliding_window": self.sliding_window} if self.sliding_window else {}),
        }

    def _dflash_config(self, target: Architecture) -> dict[str, Any]:
        is_dspark = self.algorithm == "DSPARK"
        own: dict[str, Any] = {
            "mask_token_id": target.vocab_size - 1,  # Padding, or else the rarest word.
            "target_layer_ids": [tap - 1 for tap in self.taps],
        }
        if is_dspark:
            own |= {"markov_rank": min(target.hidden_size, 256), "markov_head_type": "gated"}
            own["attention_mode"] = "mha" if self.heads == self.kv_heads else "gqa"
        if self.sliding_window:
            own |= {"use_swa": True, "swa_window_size": self.sliding_window}
        return {
            "architectures": ["DSparkDraftModel" if is_dspark else "DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": self.depth + (not is_dspark),  # DFlash's anchor predicts nothing.
            "dflash_config": own,
        }


def _divisor(number: int, most: int) -> int:
    return next(count for count in range(max(most, 1), 0, -1) if number % count == 0)
