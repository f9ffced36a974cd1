"""The configs of DFlash, and of DSpark and DFlash2, which add to it."""

from dataclasses import dataclass

from draftwood.core.errors import ConfigError
from draftwood.drafters.formats import DraftFormat, read_llama_layers, read_sizes, read_taps, taps_of
from draftwood.models.architectures.llama import Config, LlamaArchitecture

_EXTRAS = ("attention_sink_bias", "attention_value_scale", "causal_head", "backbone_rotary_base")


@dataclass(frozen=True, slots=True)
class BlockMask:
    """What a row of a DFlash block sees in one layer."""

    causal: bool
    window: int | None


@dataclass(frozen=True, slots=True)
class MarkovShape:
    rank: int
    gated: bool


@dataclass(frozen=True, slots=True)
class SelectorShape:
    rank: int
    candidates: int


@dataclass(frozen=True, slots=True)
class ConvolutionShape:
    taps: int
    group: int  # Channels that share a token's change to the kernel.


@dataclass(frozen=True, kw_only=True)
class DFlashFormat(DraftFormat):
    layers: LlamaArchitecture
    block_size: int  # Anchor included.
    mask_token: int
    masks: tuple[BlockMask, ...]
    anchor_predicts: bool  # Each row then gives the token after its own position.
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    is_dspark: bool
    transition: MarkovShape | SelectorShape | None  # How a depth's logits depend on the token above.
    convolution: ConvolutionShape | None

    @property
    def depth(self) -> int:
        return self.block_size - (not self.anchor_predicts)

    @property
    def algorithms(self) -> tuple[str, ...]:
        return (*["DSPARK"] * self.is_dspark, "DDTREE", "DFLASH")


def read_dflash(settings: Config, layers: Config, target_layers: int, *, is_dspark: bool) -> DFlashFormat:
    extras = [key for key in _EXTRAS if settings.get(key)]
    extras += ["no_rope_layers"] * bool(layers.get("no_rope_layers"))
    extras += ["rope_is_neox_style false"] * (settings.get("rope_is_neox_style") is False)
    if extras:
        raise ConfigError(f"DFlash with {', '.join(extras)} is not supported; choose another drafter.")
    count, taps = layers["num_hidden_layers"], settings.get("conv_kernel_size")
    spread = [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)] if count > 1 else None
    if (anchor_predicts := settings.get("sample_from_anchor")) is None:
        anchor_predicts = is_dspark and "speculators_model_type" not in settings
    found = DFlashFormat(
        **read_sizes(settings, read_llama_layers(layers, qk_norm=True)),
        **(read_taps(settings) or taps_of(spread or [target_layers // 2], outputs=True)),
        block_size=settings.get("block_size") or 16,
        mask_token=settings["mask_token_id"],
        masks=_read_masks(settings, layers),
        anchor_predicts=bool(anchor_predicts),
        embedding_scale=settings.get("input_embedding_scale") or 1.0,
        logit_scale=settings.get("output_multiplier") or 1.0,
        logit_cap=settings.get("final_logit_softcapping") or None,
        is_dspark=is_dspark,
        transition=_read_transition(settings),
        convolution=ConvolutionShape(taps, settings["conv_group_size"]) if taps else None,
    )
    if found.depth < 1 or len(found.masks) != count or not 0 <= found.mask_token < found.layers.vocab_size:
        raise ValueError("block_size, layer_types or mask_token_id is out of range")
    if found.convolution and found.layers.hidden_size % found.convolution.group:
        raise ValueError("conv_group_size does not divide hidden_size")
    return found


def _read_transition(settings: Config) -> MarkovShape | SelectorShape | None:
    if rank := settings.get("selector_rank"):
        return SelectorShape(rank, settings["selector_top_k"])
    if not (rank := settings.get("markov_rank")):
        return None
    if (kind := str(settings.get("markov_head_type") or "vanilla").lower()) not in ("vanilla", "gated"):
        raise ConfigError(f"DSpark with the markov_head_type {kind} is not supported; choose another drafter.")
    return MarkovShape(rank, kind == "gated")


def _read_masks(settings: Config, layers: Config) -> tuple[BlockMask, ...]:
    kinds = layers.get("layer_types") or ["full_attention"] * layers["num_hidden_layers"]
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ConfigError(f"DFlash with {unknown.pop()} layers is not supported; choose another drafter.")
    sliding = BlockMask(not settings.get("sliding_window_non_causal"), layers.get("sliding_window"))
    windows_all = settings.get("use_swa") and "sliding_attention" not in kinds
    full = BlockMask(False, (settings.get("swa_window_size") or sliding.window) if windows_all else None)
    masks = [sliding if kind == "sliding_attention" else full for kind in kinds]
    causal = next((settings[key] for key in ("is_causal", "causal") if settings.get(key) is not None), None)
    return tuple(mask if causal is None else BlockMask(bool(causal), mask.window) for mask in masks)
