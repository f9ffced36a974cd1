"""Latent attention in its absorbed form: queries are taken into the latent space, so no key or value is expanded."""

import torch
from torch import Tensor

from draftwood.kernels.interface import LatentRule
from draftwood.kernels.layout import Batch
from draftwood.kernels.reference import attention


def store(latents: Tensor, keys: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
    """The latents are normalized already."""
    rotated = attention.rotate(in_halves(keys, rule)[:, None], rotary)[:, 0]
    attention.write(cache, batch.slots, torch.cat([latents.float(), rotated], dim=1))


def attend(queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> Tensor:
    plain, turning = queries.tensor_split([rule.key_up.shape[1]], dim=2)
    absorbed = torch.einsum("thd,hdr->thr", plain, rule.key_up)
    q = torch.cat([absorbed.float(), attention.rotate(in_halves(turning, rule), rotary)], dim=-1)[:, None] * rule.scale
    mixed = attention.attend(q, cache[:, None], cache[:, None, : rule.rank], batch)[:, 0].to(queries.dtype)
    return torch.einsum("thr,hdr->thd", mixed, rule.value_up).flatten(1).contiguous()


def in_halves(x: Tensor, rule: LatentRule) -> Tensor:
    """Each pair as (j, j + width / 2). Queries and keys are both reordered, so their product stays."""
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if rule.interleaved else x
