"""DeepSeek-V3 and Kimi K2: latent attention, and experts behind a sigmoid router."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from draftwood.core.errors import ConfigError
from draftwood.kernels.group import Group
from draftwood.kernels.interface import LatentRule, Routing
from draftwood.kernels.layout import Batch
from draftwood.models.architectures.llama import Config, cache_scale, read_common
from draftwood.models.base import Architecture, Mixer, Mlp, MtpNames, PagedMixer
from draftwood.models.layers.caches import LatentCache
from draftwood.models.layers.experts import MixtureOfExperts, MoeShape
from draftwood.models.layers.linear import ColumnLinear, GatedMlp, Loader, RowLinear
from draftwood.models.layers.sequence_split import SequenceSplit
from draftwood.models.layers.sharding import length, scaled, share
from draftwood.models.layers.split_cache import SplitLatentCache
from draftwood.models.loading.weights import ALL

_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


@dataclass(frozen=True, kw_only=True)
class LatentArchitecture(Architecture):
    """With dense MLPs, as a drafter has."""

    heads: int
    query_rank: int | None
    latent_rank: int
    plain_dim: int  # The part of a query or key that RoPE leaves alone.
    rope_dim: int
    value_dim: int
    interleaved: bool  # RoPE pairs (2j, 2j + 1).
    mlp_width: int
    inner_eps: float = 1e-6  # Of the two latents' norms. Transformers fixes it, whatever the config's is.
    copies_cache = True

    def attention(self, loader: Loader, layer: str) -> PagedMixer:
        return LatentAttention(self, loader, layer)

    def split_caches(self, mixers: Sequence[Mixer], group: Group, context_length: int) -> SequenceSplit:
        split = SequenceSplit(group, self.heads, context_length)
        for mixer in mixers:
            assert isinstance(mixer, LatentAttention)
            mixer.split_cache(split)
        return split

    def mlp(self, loader: Loader, layer: str, index: int = 0) -> Mlp:
        norm = self.norm(loader, f"{layer}.post_attention_layernorm")
        return GatedMlp(loader, f"{layer}.mlp", self.hidden_size, self.mlp_width, norm)


@dataclass(frozen=True, kw_only=True)
class DeepseekArchitecture(LatentArchitecture):
    moe: MoeShape

    def mlp(self, loader: Loader, layer: str, index: int = 0) -> Mlp:
        if index not in self.moe.layers:
            return super().mlp(loader, layer)
        norm = self.norm(loader, f"{layer}.post_attention_layernorm")
        return MixtureOfExperts(loader, f"{layer}.mlp", self.hidden_size, self.moe, norm)


def read_latent(config: Config) -> dict[str, Any]:
    """The fields of a `LatentArchitecture`, but for `max_tp_size`."""
    if config.get("attention_bias"):
        raise ConfigError("attention_bias True is not supported, only False; choose another model.")
    return {
        **read_common(config, config["qk_rope_head_dim"]),
        "heads": config["num_attention_heads"],
        "query_rank": config["q_lora_rank"],
        "latent_rank": config["kv_lora_rank"],
        "plain_dim": config["qk_nope_head_dim"],
        "rope_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
        "interleaved": config.get("rope_interleave", True),
        "mlp_width": config["intermediate_size"],
    }


def read_deepseek_v3(config: Config) -> DeepseekArchitecture:
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise ConfigError(f"{key} {config[key]!r} is not supported, only {value!r}; choose another model.")
    layers, width = config["num_hidden_layers"], config["moe_intermediate_size"]
    routing = Routing(
        experts=config["n_routed_experts"],
        per_token=config["num_experts_per_tok"],
        normalizes=bool(config.get("norm_topk_prob", True)),
        sigmoid=True,
        scale=config.get("routed_scaling_factor", 2.5),
        groups=config.get("n_group") or 1,
        groups_per_token=config.get("topk_group") or 1,
    )
    moe_layers = frozenset(range(config["first_k_dense_replace"], layers + 1))
    shared_width = width * (config.get("n_shared_experts") or 0)
    return DeepseekArchitecture(
        **read_latent(config),
        max_tp_size=min(config["num_attention_heads"], width, config["intermediate_size"], config["vocab_size"]),
        mtp=_mtp_names(layers, config.get("num_nextn_predict_layers", config.get("num_mtp_layers")) or 0),
        moe=MoeShape(routing=routing, width=width, layers=moe_layers, shared_width=shared_width, choice_bias=True),
    )


def _mtp_names(first: int, count: int) -> MtpNames | None:
    if not count:
        return None
    layer = f"model.layers.{first}"
    return MtpNames(
        tensors=rf"model\.layers\.({'|'.join(map(str, range(first, first + count)))})\.",
        token_norm=f"{layer}.enorm",
        hidden_norm=f"{layer}.hnorm",
        projection=f"{layer}.eh_proj",
        layer=layer,
        final_norm=f"{layer}.shared_head.norm",
    )


class LatentAttention:
    def __init__(self, arch: LatentArchitecture, loader: Loader, layer: str, *, inputs: int | None = None) -> None:
        """With `inputs`, it reads that many features, which the caller normalizes, and not the residual stream."""
        name = f"{layer}.self_attn"
        heads, query_dim = share(arch.heads, loader.group.rank, loader.group.size), arch.plain_dim + arch.rope_dim
        queries, entry = (arch.heads * query_dim, scaled(heads, query_dim)), arch.latent_rank + arch.rope_dim
        self._query_dim, self._entry_width = query_dim, entry
        self._query_up: ColumnLinear | None = None
        first = (f"{name}.q_proj", *queries)
        if arch.query_rank:
            first = (f"{name}.q_a_proj", arch.query_rank, ALL)
            norm = loader.norm(f"{name}.q_a_layernorm", arch.query_rank, arch.inner_eps)
            self._query_up = ColumnLinear(loader, [(f"{name}.q_b_proj", *queries)], arch.query_rank, norm)
        parts = [first, (f"{name}.kv_a_proj_with_mqa", entry, ALL)]
        input_norm = None if inputs else arch.norm(loader, f"{layer}.input_layernorm")
        self._down = ColumnLinear(loader, parts, inputs or arch.hidden_size, input_norm)
        latent_norm = loader.norm(f"{name}.kv_a_layernorm", arch.latent_rank, arch.inner_eps)

        dim = arch.plain_dim + arch.value_dim
        up = loader.weights.unpacked(f"{name}.kv_b_proj", (arch.heads * dim, arch.latent_rank), scaled(heads, dim))
        # [heads, plain dim or value dim, latent rank]
        up_parts = up.unflatten(0, (length(heads), dim)).split([arch.plain_dim, arch.value_dim], dim=1)
        key_up, value_up = map(loader.kernels.vector, up_parts)
        loader.loaded_bytes += key_up.nbytes + value_up.nbytes
        loader.track(key_up, value_up)
        divisor = _entry_scale(loader, name) if loader.fp8_cache else 1.0
        scale = query_dim**-0.5 * arch.rope.score_scale * divisor
        rule = LatentRule(latent_norm, key_up, value_up.mul_(divisor), arch.interleaved, scale, divisor)
        shape = (arch.hidden_size, arch.heads * arch.value_dim)
        self._out = RowLinear(loader, f"{name}.o_proj", shape, scaled(heads, arch.value_dim))
        self._cache_form = loader.kernels, rule, entry, loader.fp8_cache
        self.cache = LatentCache(*self._cache_form)

    def split_cache(self, split: SequenceSplit) -> None:
        self.cache = SplitLatentCache(*self._cache_form, split)

    def __call__(self, residual: Tensor, batch: Batch, angles: Tensor, inputs: Tensor | None = None) -> Tensor:
        q, entries = self._down(residual if inputs is None else inputs).tensor_split([-self._entry_width], dim=1)
        q = (self._query_up(q) if self._query_up else q).unflatten(1, (-1, self._query_dim))
        return self._out(self.cache.verify(batch, q, entries, angles), residual)

    def remember(self, residual: Tensor, batch: Batch, angles: Tensor) -> None:
        self.store(self._down(residual)[:, -self._entry_width :], batch, angles)

    def store(self, entries: Tensor, batch: Batch, angles: Tensor) -> None:
        self.cache.store(batch, entries, angles)


def _entry_scale(loader: Loader, attention: str) -> float:
    """Rounded up to a power of two, by which `value_up` can be multiplied without rounding."""
    return 2.0 ** math.ceil(math.log2(cache_scale(loader, attention, "k", "kv_a_proj_with_mqa", "kv_b_proj")))
