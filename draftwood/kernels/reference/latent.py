"""Latent attention in its absorbed form: queries are taken into the latent space, so no key or value is expanded."""

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.interface import PARTIAL_TAIL, LatentRule
from draftwood.kernels.layout import Batch
from draftwood.kernels.reference import attention


def store(latents: Tensor, keys: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
    """The latents are normalized already."""
    rotated = attention.rotate(in_halves(keys, rule)[:, None], rotary)[:, 0]
    entries = torch.cat([latents.float(), rotated], dim=1) / rule.cache_scale
    # No write is that of the last slot onto itself.
    attention.write(cache, batch.slots, torch.where(batch.slots[:, None] < 0, cache[-1].float(), entries))


def absorb(queries: Tensor, rule: LatentRule, rotary: Tensor) -> Tensor:
    """Float32 [tokens, heads, an entry's width]."""
    plain, turning = queries.tensor_split([rule.key_up.shape[1]], dim=2)
    absorbed = torch.einsum("thd,hdr->thr", plain, rule.key_up)
    return torch.cat([absorbed.float(), attention.rotate(in_halves(turning, rule), rotary)], dim=-1)


def attend(queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> Tensor:
    q = absorb(queries, rule, rotary)[:, None] * rule.scale
    return _values(attention.attend(q, cache[:, None], cache[:, None, : rule.rank], batch)[:, 0], rule)


def attend_partial(queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> Tensor:
    q = queries.transpose(0, 1).flatten(1, 2)[:, None].float() * rule.scale
    found = attention.attend(q, cache[:, None], cache[:, None, : rule.rank], batch, with_totals=True)[:, 0]
    mixed, totals = found.tensor_split([-1], dim=2)
    high, is_empty = totals.to(queries.dtype).float(), totals.isneginf()
    partials = torch.cat([mixed.masked_fill(is_empty, 0), high, (totals - high).masked_fill(is_empty, 0)], dim=2)
    partials = F.pad(partials, (0, PARTIAL_TAIL - 2)).to(queries.dtype)
    return partials.unflatten(1, (len(queries), -1)).transpose(0, 1).contiguous()


def merge_partials(partials: Tensor, rule: LatentRule) -> Tensor:
    mixed, tails = partials[:, :, : len(rule.value_up)].float().tensor_split([rule.rank], dim=3)
    totals = tails[..., :2].sum(dim=3, keepdim=True)
    weights = totals.softmax(dim=0).masked_fill(totals.isneginf(), 0)
    return _values((mixed * weights).sum(dim=0), rule)


def _values(mixed: Tensor, rule: LatentRule) -> Tensor:
    return torch.einsum("thr,hdr->thd", mixed.to(rule.value_up.dtype), rule.value_up).flatten(1).contiguous()


def in_halves(x: Tensor, rule: LatentRule) -> Tensor:
    """Each pair as (j, j + width / 2). Queries and keys are both reordered, so their product stays."""
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if rule.interleaved else x
