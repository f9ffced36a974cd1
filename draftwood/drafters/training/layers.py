"""Differentiable twins of the drafters' layers, with the published tensor names."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftwood.models.architectures.deepseek_v3 import LatentArchitecture
from draftwood.models.architectures.llama import LlamaArchitecture

Layers = LlamaArchitecture | LatentArchitecture
KeyValues = tuple[Tensor, Tensor]  # Each [..., KV heads, dim]


def linear(inputs: int, outputs: int, gain: float = 1.0, *, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


class Sight(NamedTuple):
    """What the rows [anchors, rows] that grow from some anchors attend to."""

    lengths: list[int]  # Of the texts, which lie end to end.
    counts: list[int]  # The anchors in each.
    starts: Tensor  # [anchors, rows or 1]: a row sees its text from this position,
    ends: Tensor  # [anchors]: to just before this one.
    own: Tensor | None = None  # [rows, entries]: which of its anchor's own entries, if not all.


class Attention(nn.Module):
    frequencies: Tensor
    o_proj: nn.Linear

    def __init__(self, arch: Layers) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.tensor(arch.rope.frequencies), persistent=False)
        self._amplitude = arch.rope.amplitude

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """[..., heads, dim], already scaled."""
        raise NotImplementedError

    def key_values(self, x: Tensor, positions: Tensor) -> KeyValues:
        raise NotImplementedError

    def forward(self, x: Tensor, positions: Tensor, own: KeyValues, context: KeyValues, sight: Sight) -> Tensor:
        """x is [anchors, rows, inputs], `own` [anchors, entries, ...], and `context` [positions, ...]."""
        dtype, rows = own[1].dtype, x.shape[1]
        own_keys, own_values, all_keys, all_values = (part.movedim(-2, 0).to(dtype) for part in (*own, *context))
        q = self.queries(x, positions).unflatten(2, (len(own_keys), -1)).movedim(2, 0)
        q = q.to(dtype, memory_format=torch.contiguous_format)  # [KV heads, anchors, rows, group, dim]
        own_scores = (q.flatten(2, 3) @ own_keys.mT).unflatten(2, (rows, -1))
        if sight.own is not None:
            own_scores = own_scores.masked_fill(~sight.own[:, None], -torch.inf)

        by_anchor = [part.split(sight.counts, 1) for part in (q, own_scores)]
        by_anchor += [part.split(sight.counts) for part in (sight.starts, sight.ends)]
        by_position = [part.split(sight.lengths, 1) for part in (all_keys, all_values)]
        mixed, own_weights = [], []
        for queries, scores, starts, ends, keys, values in zip(*by_anchor, *by_position, strict=True):
            if not len(ends):
                continue
            places = torch.arange(keys.shape[1], device=x.device)
            unseen = (places >= ends[:, None, None]) | (places < starts[..., None])
            bias = torch.where(unseen, -torch.inf, 0).to(dtype)[:, :, None].expand(*queries.shape[1:4], -1)
            on_context = torch.baddbmm(bias.flatten(0, 2), queries.flatten(1, 3), keys.mT)
            weights = torch.cat([on_context, scores.flatten(1, 3)], dim=-1).softmax(-1)
            on_context, on_own = weights.split([len(places), scores.shape[-1]], dim=-1)
            mixed.append(on_context @ values)
            own_weights.append(on_own)
        on_own = torch.cat(own_weights, 1).unflatten(1, (len(x), -1)) @ own_values
        result = (torch.cat(mixed, 1).view_as(on_own) + on_own).unflatten(2, (rows, -1))
        return self.o_proj(result.movedim(0, 2).flatten(2))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None, None] * self.frequencies
        (low, high), cos, sin = x.chunk(2, dim=-1), angles.cos() * self._amplitude, angles.sin() * self._amplitude
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class GroupedAttention(Attention):
    def __init__(self, arch: LlamaArchitecture, inputs: int) -> None:
        super().__init__(arch)
        self._dim = dim = arch.head_dim
        self.q_proj = linear(inputs, arch.query_heads * dim, 0.5, bias=arch.qkv_bias)
        self.o_proj = linear(arch.query_heads * dim, arch.hidden_size, 0.3, bias=arch.out_bias)
        self.k_proj, self.v_proj = (linear(inputs, arch.kv_heads * dim, 0.5, bias=arch.qkv_bias) for _ in "kv")
        self.q_norm, self.k_norm = (Norm(dim, arch.eps) if arch.qk_norm else nn.Identity() for _ in "qk")

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotate(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self._dim))), positions) * self._dim**-0.5

    def key_values(self, x: Tensor, positions: Tensor) -> KeyValues:
        keys, values = (projection(x).unflatten(-1, (-1, self._dim)) for projection in (self.k_proj, self.v_proj))
        return self.rotate(self.k_norm(keys), positions), values


class LatentAttention(Attention):
    """Each head's keys and values are made from the latent, since nothing is cached here."""

    def __init__(self, arch: LatentArchitecture, inputs: int) -> None:
        super().__init__(arch)
        self._arch, width = arch, arch.heads * (arch.plain_dim + arch.rope_dim)
        if rank := arch.query_rank:
            self.q_a_proj, self.q_b_proj = linear(inputs, rank), linear(rank, width)
            self.q_a_layernorm = Norm(rank, arch.inner_eps)
        else:
            self.q_proj = linear(inputs, width)
        self.kv_a_proj_with_mqa = linear(inputs, arch.latent_rank + arch.rope_dim)
        self.kv_a_layernorm = Norm(arch.latent_rank, arch.inner_eps)
        self.kv_b_proj = linear(arch.latent_rank, arch.heads * (arch.plain_dim + arch.value_dim))
        self.o_proj = linear(arch.heads * arch.value_dim, arch.hidden_size)

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        arch = self._arch
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if arch.query_rank else self.q_proj(x)
        plain, turning = q.unflatten(-1, (arch.heads, -1)).split([arch.plain_dim, arch.rope_dim], dim=-1)
        q = torch.cat([plain, self.rotate(turning, positions)], dim=-1)
        return q * (q.shape[-1] ** -0.5 * arch.rope.score_scale)

    def key_values(self, x: Tensor, positions: Tensor) -> KeyValues:
        arch = self._arch
        latent, turning = self.kv_a_proj_with_mqa(x).split([arch.latent_rank, arch.rope_dim], dim=-1)
        both = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (arch.heads, -1))
        plain, values = both.split([arch.plain_dim, arch.value_dim], dim=-1)
        turned = self.rotate(turning[..., None, :], positions).expand(*plain.shape[:-1], -1)
        return torch.cat([plain, turned], dim=-1), values

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return super().rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self._arch.interleaved else x, positions)


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(hidden, width, bias=bias), linear(hidden, width, bias=bias)
        self.down_proj = linear(width, hidden, 0.3, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, arch: Layers, inputs: int) -> None:
        super().__init__()
        hidden = arch.hidden_size
        self.input_layernorm, self.post_attention_layernorm = Norm(hidden, arch.eps), Norm(hidden, arch.eps)
        self.self_attn: Attention = (
            LatentAttention(arch, inputs) if isinstance(arch, LatentArchitecture) else GroupedAttention(arch, inputs)
        )
        self.mlp = Mlp(hidden, arch.mlp_width, isinstance(arch, LlamaArchitecture) and arch.mlp_bias)

    def finish(self, x: Tensor) -> Tensor:
        return x + self.mlp(for_products(self.post_attention_layernorm(x)))


def for_products(x: Tensor) -> Tensor:
    """Autocast would convert it again for each matrix that reads it."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
