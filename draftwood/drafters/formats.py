"""What the configs of all drafters that read the target's hidden states say.

Tap j is the target's residual stream entering layer j. Some publishers name it j, and others j - 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import ConfigError
from draftwood.models.architectures.llama import Config, LlamaArchitecture, read_llama
from draftwood.models.base import Architecture

UNBOUNDED = {"max_position_embeddings": 1 << 30}  # For a config that leaves it out.


@dataclass(frozen=True, kw_only=True)
class DraftFormat:
    layers: Architecture
    draft_vocab_size: int
    may_borrow_head: bool
    target_hidden_size: int
    target_layers: int | None  # If the config says.
    taps: tuple[int, ...]
    other_numbering: int  # What to add to the taps if the publisher counted the other way.

    @property
    def algorithms(self) -> tuple[str, ...]:
        """Those that it can draft for, the default first."""
        raise NotImplementedError

    def require_fit(self, target: Architecture) -> None:
        for what, ours, theirs in [
            ("tokens", self.layers.vocab_size, target.vocab_size),
            ("hidden features", self.target_hidden_size, target.hidden_size),
            ("layers", self.target_layers or target.num_layers, target.num_layers),
        ]:
            if ours != theirs:
                raise ConfigError(
                    f"it was trained for a model with {ours} {what}, and the target has {theirs}; "
                    "choose a drafter for this target, or train one with `draftwood distill`."
                )
        require_taps(self.taps, target)


def require_taps(taps: Sequence[int], target: Architecture) -> None:
    if stray := [tap for tap in taps if not 0 <= tap <= target.num_layers]:
        raise ConfigError(
            f"the drafter reads the output of layer {stray[0] - 1}, and the target's last is {target.num_layers - 1}; "
            "check --speculative-target-layer-ids, or choose a drafter for this target."
        )


def read_llama_layers(config: Config, *, qk_norm: bool) -> LlamaArchitecture:
    return replace(read_llama({**UNBOUNDED, **({"head_dim": 128} if qk_norm else {}), **config}), qk_norm=qk_norm)


def read_sizes(settings: Config, layers: Architecture) -> dict[str, Any]:
    size = settings.get("draft_vocab_size") or layers.vocab_size
    return {
        "layers": layers,
        "draft_vocab_size": size,
        "may_borrow_head": size == layers.vocab_size or bool(settings.get("lm_head_from_target")),
        "target_hidden_size": settings.get("target_hidden_size") or layers.hidden_size,
        "target_layers": settings.get("num_target_layers"),
    }


def read_taps(settings: Config) -> dict[str, Any] | None:
    if outputs := settings.get("target_layer_ids"):
        return taps_of(outputs, outputs=True)
    inputs = settings.get("eagle_aux_hidden_state_layer_ids") or settings.get("aux_hidden_state_layer_ids")
    return taps_of(inputs, outputs=False) if inputs else None


def taps_of(ids: Sequence[int], *, outputs: bool) -> dict[str, Any]:
    return {"taps": tuple(int(layer) + outputs for layer in ids), "other_numbering": -1 if outputs else 1}
