"""Qwen3.5, dense and MoE: layers of Gated DeltaNet, and every few a layer of gated attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.kernels.interface import DeltaRule
from draftwood.kernels.layout import Batch
from draftwood.models.architectures.llama import Config, read_llama
from draftwood.models.architectures.qwen import QwenMoeArchitecture, read_routing
from draftwood.models.base import Mixer, MtpNames
from draftwood.models.layers.caches import DeltaCache
from draftwood.models.layers.experts import MoeShape
from draftwood.models.layers.linear import ColumnLinear, Loader, RowLinear
from draftwood.models.layers.sharding import length, scaled, share_heads

_MTP = MtpNames(
    tensors=r"^mtp\.",
    token_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    layer="mtp.layers.0",
    final_norm="mtp.norm",
)


@dataclass(frozen=True, kw_only=True)
class Qwen35Architecture(QwenMoeArchitecture):
    delta_layers: frozenset[int]
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    convolution_taps: int

    def mixer(self, loader: Loader, layer: str, index: int) -> Mixer:
        return GatedDeltaNet(self, loader, layer) if index in self.delta_layers else self.attention(loader, layer)


def read_qwen3_5(config: Config, moe: MoeShape | None = None) -> Qwen35Architecture:
    base = read_llama({"head_dim": 256, "partial_rotary_factor": 0.25, **config}, partial_rope=True)
    interval = config.get("full_attention_interval", 4)
    kinds = config.get("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(base.num_layers)
    ]
    if len(kinds) != base.num_layers or set(kinds) - {"linear_attention", "full_attention"}:
        raise ValueError("layer_types must name linear_attention or full_attention for each layer")
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if value_heads % key_heads:
        raise ValueError(f"{value_heads} value heads cannot share {key_heads} key heads")
    changes = {
        "max_tp_size": min(base.max_tp_size, value_heads),
        "zero_centred": True,
        "qk_norm": True,
        "gated": config.get("attn_output_gate", True),
        "is_recurrent": "linear_attention" in kinds,
        "mtp": _MTP if config.get("mtp_num_hidden_layers") or config.get("num_mtp_layers") else None,
    }
    return Qwen35Architecture(
        **vars(base) | changes,
        moe=moe,
        delta_layers=frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention"),
        key_heads=key_heads,
        key_dim=config["linear_key_head_dim"],
        value_heads=value_heads,
        value_dim=config["linear_value_head_dim"],
        convolution_taps=config["linear_conv_kernel_dim"],
    )


def read_qwen3_5_moe(config: Config) -> Qwen35Architecture:
    moe = MoeShape(
        routing=read_routing(config, normalizes=True),
        width=config["moe_intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"] + 1)),
        shared_width=config["shared_expert_intermediate_size"],
        shared_name="shared_expert",
        shared_gate=True,
    )
    return read_qwen3_5({**config, "intermediate_size": min(moe.width, moe.shared_width)}, moe)


class GatedDeltaNet:
    def __init__(self, arch: Qwen35Architecture, loader: Loader, layer: str) -> None:
        name, weights, self._kernels = f"{layer}.linear_attn", loader.weights, loader.kernels
        shard = share_heads(arch.value_heads, arch.key_heads, loader.group.rank, loader.group.size)
        heads, keys, values = shard.query, scaled(shard.kv, arch.key_dim), scaled(shard.query, arch.value_dim)
        key_width, value_width = arch.key_heads * arch.key_dim, arch.value_heads * arch.value_dim
        # One tensor holds all queries, then all keys, then all values, and a rank needs its part of each.
        channels = 2 * key_width + value_width
        own = [
            slice(i * key_width + part.start, i * key_width + part.stop) for i, part in enumerate([keys, keys, values])
        ]
        parts = [(f"{name}.in_proj_qkv", channels, rows) for rows in own]
        parts += [(f"{name}.in_proj_{part}", arch.value_heads, heads) for part in "ab"]
        parts += [(f"{name}.in_proj_z", value_width, values)]
        self._in = ColumnLinear(loader, parts, arch.hidden_size, arch.norm(loader, f"{layer}.input_layernorm"))

        taps = weights.read(f"{name}.conv1d.weight", [channels, 1, arch.convolution_taps])
        rule = DeltaRule(
            length(shard.kv),
            arch.key_dim,
            length(heads),
            arch.value_dim,
            loader.exact(torch.cat([taps[rows, 0] for rows in own]).T),
            -loader.exact(weights.read(f"{name}.A_log", [arch.value_heads], heads)).exp(),
            loader.exact(weights.read(f"{name}.dt_bias", [arch.value_heads], heads)),
        )
        self._norm, self._value_width = loader.norm(f"{name}.norm", arch.value_dim, arch.eps), length(values)
        self._out = RowLinear(loader, f"{name}.out_proj", (arch.hidden_size, value_width), values)
        self.cache = DeltaCache(loader.kernels, rule)

    def __call__(self, residual: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        x, gates = self._in(residual).tensor_split([-self._value_width], dim=1)
        return self._out(self._kernels.normalize_gated(self.cache.verify(batch, x), gates, self._norm), residual)
