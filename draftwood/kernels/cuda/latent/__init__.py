"""Latent attention, between the query projection and the output projection."""

import torch
from torch import Tensor

from draftwood.kernels.cuda import attention, norms, pointwise
from draftwood.kernels.cuda.autotune import Autotuner
from draftwood.kernels.cuda.vllm.flash import FlashPrefix
from draftwood.kernels.interface import LatentRule
from draftwood.kernels.layout import Batch
from draftwood.kernels.reference.latent import in_halves


class LatentKernels:
    """One for all the layers of a model."""

    def __init__(self, autotuner: Autotuner) -> None:
        self._autotuner = autotuner
        self.flash: FlashPrefix | None = None

    def store(self, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
        latents, keys = entries.tensor_split([rule.rank], dim=1)
        latents, keys = norms.normalize(latents, rule.norm), in_halves(keys, rule)
        pointwise.join(cache, latents[:, None], keys[:, None], rotary, batch.slots)

    def attend(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        self.store(entries, rule, cache, batch, rotary)
        plain, turning = queries.tensor_split([rule.key_up.shape[1]], dim=2)
        absorbed = torch.einsum("thd,hdr->thr", plain, rule.key_up)
        q = absorbed.new_empty(*absorbed.shape[:2], cache.shape[1])
        pointwise.join(q, absorbed, in_halves(turning, rule), rotary, None)
        keys, values = cache[:, None], cache[:, None, : rule.rank]
        prefix = attention.attend_prefix(q, keys, values, batch, rule.scale)
        mixed = attention.attend_paths(q, keys, values, batch, prefix, (rule.scale, 1))
        return torch.einsum("thr,hdr->thd", mixed, rule.value_up).flatten(1).contiguous()
