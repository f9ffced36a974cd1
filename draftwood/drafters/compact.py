"""Draftwood's own small form of a drafter's file, in which the matrices have 8 bits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from draftwood.models.loading.stored import SafetensorsWeights

# `fc` reads the target's raw hidden states, so its columns differ a thousandfold, and need scales of their own.
_SCALES = "{}.row_scales", "{}.column_scales"


def shrink(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = dict(tensors)
    for name, matrix in ((name, tensor.float()) for name, tensor in tensors.items() if tensor.ndim == 2):
        columns = matrix.square().mean(0, keepdim=True).sqrt().clamp(min=1e-30)
        rows = ((matrix / columns).abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
        found[name] = (matrix / columns / rows).round().to(torch.int8)
        found |= zip((each.format(name) for each in _SCALES), (rows, columns), strict=True)
    return found


class DrafterWeights(SafetensorsWeights):
    """Gives matrices that `shrink` wrote in 16 bits again, and all other tensors as they are."""

    def _find(self, name: str) -> Tensor:
        if (codes := super()._find(name)).dtype is not torch.int8 or codes.ndim != 2:
            return codes
        rows, columns = (each.format(name) for each in _SCALES)
        return (codes * self.tensor(rows, [len(codes), 1]) * self.tensor(columns, [1, codes.shape[1]])).bfloat16()
