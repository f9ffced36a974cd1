"""Attention over pages and tree paths, in plain torch."""

import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.interface import KeyValues
from draftwood.kernels.layout import Batch

_MAX_SCORES = 2**25  # Held at once, so that a long prompt cannot exhaust the device.
_LARGEST_FP8 = 448.0


def attend(q: Tensor, keys: Tensor, values: Tensor, batch: Batch, *, with_totals: bool = False) -> Tensor:
    """Scaled float32 queries [tokens, heads, group, dim] against a cache [slots, heads, dim].

    `with_totals` appends a column: the log-sum-exp of each query's scores.
    """
    outputs = []
    for row, (first, end, length) in enumerate(batch.extents):
        positions = torch.arange(length, device=q.device)
        prefix = batch.page_table[row, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        prefix_keys, prefix_values = keys[prefix].float(), values[prefix].float()
        step = max(1, _MAX_SCORES // (q.shape[1] * q.shape[2] * max(length + batch.paths.shape[1], 1)))
        for block in (slice(start, min(start + step, end)) for start in range(first, end, step)):
            paths = batch.paths[block]
            hidden = torch.cat([positions >= batch.prefix_lengths[block, None], paths < 0], dim=1)
            paths = torch.where(paths < 0, batch.slots[block, None], paths)  # Padding must read finite values.
            on_prefix = torch.einsum("thgd,phd->thgp", q[block], prefix_keys)
            on_path = torch.einsum("thgd,tphd->thgp", q[block], keys[paths].float())
            scores = torch.cat([on_prefix, on_path], dim=-1).masked_fill(hidden[:, None, None], -torch.inf)
            on_prefix, on_path = scores.softmax(dim=-1).split([length, paths.shape[1]], dim=-1)
            mixed = torch.einsum("thgp,phd->thgd", on_prefix, prefix_values)
            mixed = mixed + torch.einsum("thgp,tphd->thgd", on_path, values[paths].float())
            outputs.append(torch.cat([mixed, scores.logsumexp(dim=-1, keepdim=True)], dim=-1) if with_totals else mixed)
    return torch.cat(outputs)


def write(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    if cache.dtype is torch.float8_e4m3fn:  # It has no infinity, and more would become NaN.
        entries = entries.clamp(-_LARGEST_FP8, _LARGEST_FP8)
    cache[slots] = entries.to(cache.dtype)


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Float32 x [tokens, heads, dim] with the pairs (j, j + width / 2) of its first `width` turned by rotary."""
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    low, high, rest = x.float().split([cos.shape[-1], cos.shape[-1], x.shape[-1] - rotary.shape[1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def split_gates(qkv: Tensor, cache: KeyValues) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries and the gates, each [tokens, heads, dim], and of the keys with the values."""
    gated, kv = qkv.tensor_split([-2 * cache.heads * cache.head_dim], dim=1)
    q, gates = gated.unflatten(1, (-1, 2, cache.head_dim)).unbind(2)
    return q, gates, kv
