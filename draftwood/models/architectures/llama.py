"""Llama: grouped-query attention and a gated MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from draftwood.core.errors import ConfigError
from draftwood.kernels.interface import DenseLayer
from draftwood.kernels.layout import Batch
from draftwood.models.base import Architecture, Mixer, Mlp, PagedMixer
from draftwood.models.layers.caches import AttentionCache
from draftwood.models.layers.linear import ColumnLinear, GatedMlp, Loader, RowLinear
from draftwood.models.layers.rope import read_rope
from draftwood.models.layers.sharding import length, scaled, share_heads

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class LlamaArchitecture(Architecture):
    query_heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool = False
    gated: bool = False  # Each head's queries are followed by as many gates for its output.

    def attention(self, loader: Loader, layer: str) -> PagedMixer:
        return Attention(self, loader, layer)

    def mlp(self, loader: Loader, layer: str, index: int = 0) -> Mlp:
        norm = self.norm(loader, f"{layer}.post_attention_layernorm")
        return GatedMlp(loader, f"{layer}.mlp", self.hidden_size, self.mlp_width, norm, bias=self.mlp_bias)

    def as_dense(self, mixer: Mixer, mlp: Mlp) -> DenseLayer | None:
        if isinstance(mixer, Attention) and isinstance(mlp, GatedMlp) and not self.gated:
            return mixer.with_mlp(mlp)
        return None


def read_llama(config: Config, *, partial_rope: bool = False) -> LlamaArchitecture:
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    if heads % kv_heads or head_dim % 2:
        raise ValueError(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    return LlamaArchitecture(
        **read_common(config, head_dim, partial_rope),
        max_tp_size=min(heads, config["intermediate_size"], config["vocab_size"]),
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=config["intermediate_size"],
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


def read_common(config: Config, head_dim: int, partial_rope: bool = False) -> dict[str, Any]:
    """The fields that all families spell as Llama does."""
    if config.get("hidden_act", "silu") != "silu":
        raise ConfigError(f"hidden_act {config['hidden_act']!r} is not supported, only 'silu'; choose another model.")
    rope = read_rope(config, head_dim, may_be_partial=partial_rope)
    return {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "max_positions": max(config["max_position_embeddings"], rope.reach),
        "tied": config.get("tie_word_embeddings", False),
        "eps": config.get("rms_norm_eps", 1e-6),
        "rope": rope,
    }


class Attention:
    def __init__(self, arch: LlamaArchitecture, loader: Loader, layer: str, *, inputs: int | None = None) -> None:
        """With `inputs`, it reads that many features, which the caller normalizes, and not the residual stream."""
        name, dim = f"{layer}.self_attn", arch.head_dim
        heads = share_heads(arch.query_heads, arch.kv_heads, loader.group.rank, loader.group.size)
        self._gated, self._kv_width = arch.gated, 2 * length(heads.kv) * dim
        q_dim = dim * (1 + arch.gated)
        parts = [(f"{name}.q_proj", arch.query_heads * q_dim, scaled(heads.query, q_dim))]
        parts += [(f"{name}.{part}_proj", arch.kv_heads * dim, scaled(heads.kv, dim)) for part in "kv"]
        norm = None if inputs else arch.norm(loader, f"{layer}.input_layernorm")
        self._qkv = ColumnLinear(loader, parts, inputs or arch.hidden_size, norm, bias=arch.qkv_bias)
        shape = (arch.hidden_size, arch.query_heads * dim)
        self._out = RowLinear(loader, f"{name}.o_proj", shape, scaled(heads.query, dim), bias=arch.out_bias)
        self._qk_norms = (
            (arch.norm(loader, f"{name}.q_norm", dim), arch.norm(loader, f"{name}.k_norm", dim))
            if arch.qk_norm
            else None
        )
        scales = (cache_scale(loader, name, "k"), cache_scale(loader, name, "v")) if loader.fp8_cache else None
        self.cache = AttentionCache(loader.kernels, length(heads.kv), dim, scales)

    def __call__(self, residual: Tensor, batch: Batch, angles: Tensor, inputs: Tensor | None = None) -> Tensor:
        return self.attend(residual if inputs is None else inputs, batch, angles, residual)

    def attend(self, inputs: Tensor, batch: Batch, angles: Tensor, residual: Tensor | None = None) -> Tensor:
        qkv = self._qkv(inputs)
        return self._out(self.cache.verify(batch, qkv, angles, self._qk_norms, gated=self._gated), residual)

    def with_mlp(self, mlp: GatedMlp) -> DenseLayer:
        assert self._qkv.norm and mlp.gate_up.norm
        attention = self._qkv.norm, self._qkv.matrix, self._qk_norms, self.cache.entries, self._out.matrix
        return DenseLayer(*attention, mlp.gate_up.norm, mlp.gate_up.matrix, mlp.down.matrix)

    def remember(self, residual: Tensor, batch: Batch, angles: Tensor) -> None:
        self.store(self._qkv(residual)[:, -self._kv_width :].contiguous(), batch, angles)

    def store(self, kv: Tensor, batch: Batch, angles: Tensor) -> None:
        self.cache.store(batch, kv, angles, self._qk_norms and self._qk_norms[1])


def cache_scale(loader: Loader, attention: str, part: str, *others: str) -> float:
    """What the checkpoint was calibrated to divide its keys or values by, in an FP8 cache.

    `others` are further modules under which it may be kept.
    """
    for module in f"{attention}.{part}_proj", attention, *(f"{attention}.{each}" for each in others):
        if loader.weights.has(name := f"{module}.{part}_scale"):
            return scale if (scale := loader.weights.scalar(name).item()) > 0 else 1.0
    return 1.0
