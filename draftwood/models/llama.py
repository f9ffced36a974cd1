"""Llama: pre-norm layers of grouped-query attention and a gated MLP."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwood.errors import ConfigError
from draftwood.kernels.layout import Batch
from draftwood.kernels.reference import Norm
from draftwood.models.base import Architecture, Model
from draftwood.models.caches import AttentionCache, LayerCache
from draftwood.models.layers import ColumnLinear, GatedMlp, Loader, RowLinear, VocabularyTable
from draftwood.models.rope import rope_frequencies, rotary
from draftwood.models.sharding import length, scaled, share_heads
from draftwood.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class LlamaArchitecture(Architecture):
    query_heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    eps: float
    frequencies: tuple[float, ...]
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool = False

    def build(self, loader: Loader) -> Model:
        return Llama(self, loader)

    def read_embedding(self, weights: Weights) -> Tensor:
        return weights.read("model.embed_tokens.weight", [self.vocab_size, self.hidden_size])

    def read_head(self, weights: Weights) -> Tensor:
        if self.tied:
            return self.read_embedding(weights)
        return weights.read("lm_head.weight", [self.vocab_size, self.hidden_size])

    def read_final_norm(self, weights: Weights) -> Norm:
        return Norm(weights.read("model.norm.weight", [self.hidden_size]), self.eps)


def read_llama(config: Mapping[str, Any]) -> LlamaArchitecture:
    if config.get("hidden_act", "silu") != "silu":
        raise ConfigError(f"hidden_act {config['hidden_act']!r} is not supported, only 'silu'; choose another model.")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    if heads % kv_heads or head_dim % 2:
        raise ValueError(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    return LlamaArchitecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        max_positions=config["max_position_embeddings"],
        max_tp_size=min(heads, config["intermediate_size"], config["vocab_size"]),
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=config["intermediate_size"],
        eps=config.get("rms_norm_eps", 1e-6),
        frequencies=rope_frequencies(config, head_dim),
        tied=config.get("tie_word_embeddings", False),
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


class Attention:
    def __init__(self, arch: LlamaArchitecture, loader: Loader, layer: str, *, inputs: int | None = None) -> None:
        """With `inputs`, it reads that many features, which the caller normalizes, and not the residual stream."""
        name, dim = f"{layer}.self_attn", arch.head_dim
        heads = share_heads(arch.query_heads, arch.kv_heads, loader.group.rank, loader.group.size)
        q_width, q_rows = arch.query_heads * dim, scaled(heads.query, dim)
        parts = [(f"{name}.q_proj", q_width, q_rows)]
        parts += [(f"{name}.{part}_proj", arch.kv_heads * dim, scaled(heads.kv, dim)) for part in "kv"]
        norm = None if inputs else loader.norm(f"{layer}.input_layernorm", arch.hidden_size, arch.eps)
        self._qkv = ColumnLinear(loader, parts, inputs or arch.hidden_size, norm, bias=arch.qkv_bias)
        self._out = RowLinear(loader, f"{name}.o_proj", (arch.hidden_size, q_width), q_rows, bias=arch.out_bias)
        self._qk_norms = (
            (loader.norm(f"{name}.q_norm", dim, arch.eps), loader.norm(f"{name}.k_norm", dim, arch.eps))
            if arch.qk_norm
            else None
        )
        self.cache = AttentionCache(loader.kernels, length(heads.kv), dim)

    def __call__(self, residual: Tensor, batch: Batch, angles: Tensor, inputs: Tensor | None = None) -> Tensor:
        qkv = self._qkv(residual if inputs is None else inputs)
        return self._out(self.cache.verify(batch, qkv, angles, self._qk_norms), residual)

    def store(self, kv: Tensor, batch: Batch, angles: Tensor) -> None:
        self.cache.store(batch, kv, angles, self._qk_norms and self._qk_norms[1])


def load_mlp(arch: LlamaArchitecture, loader: Loader, layer: str) -> GatedMlp:
    norm = loader.norm(f"{layer}.post_attention_layernorm", arch.hidden_size, arch.eps)
    return GatedMlp(loader, f"{layer}.mlp", arch.hidden_size, arch.mlp_width, norm, bias=arch.mlp_bias)


class Llama:
    def __init__(self, arch: LlamaArchitecture, loader: Loader) -> None:
        hidden = arch.hidden_size
        self._embedding = VocabularyTable(loader, "model.embed_tokens", arch.vocab_size, hidden)
        layers = (f"model.layers.{index}" for index in range(arch.num_layers))
        self._layers = [(Attention(arch, loader, layer), load_mlp(arch, loader, layer)) for layer in layers]
        self._norm = loader.norm("model.norm", hidden, arch.eps)
        self._frequencies = torch.tensor(arch.frequencies, dtype=torch.float32, device=loader.kernels.device)
        self.head = self._embedding if arch.tied else VocabularyTable(loader, "lm_head", arch.vocab_size, hidden)
        self.caches: Sequence[LayerCache] = [attention.cache for attention, _ in self._layers]

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> tuple[Tensor, Tensor | None]:
        angles = rotary(batch.positions, self._frequencies)
        x = self._embedding.embed(batch.tokens)
        tapped = {}
        for index, (attention, mlp) in enumerate(self._layers):
            if index in taps:
                tapped[index] = x
            x = mlp(attention(x, batch, angles))
        tapped[len(self._layers)] = x
        logits = self.head.logits(x.index_select(0, batch.outputs), self._norm)
        return logits, torch.stack([tapped[tap] for tap in taps], dim=1) if taps else None
