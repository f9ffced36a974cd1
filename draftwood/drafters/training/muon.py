"""Muon, which moves a matrix equally far along each direction that its gradient has.

Torch's own always multiplies in bfloat16, which most processors only emulate.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # Keller Jordan's, which lifts small singular values fastest.
_ROUNDS = 5
_ADAM_SIZE = 0.2  # The root mean square of AdamW's typical update, so that both take one learning rate.


@torch.no_grad()
def muon_step(weight: Tensor, gradient: Tensor, momentum: Tensor, rate: float, dtype: torch.dtype) -> None:
    momentum.lerp_(gradient, 1 - _MOMENTUM)
    update = _orthogonalize(gradient.lerp(momentum, _MOMENTUM), dtype)
    weight.sub_(update, alpha=rate * _ADAM_SIZE * max(weight.shape) ** 0.5)


def _orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iterations, which leave its singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T, dtype).T
    (a, b, c), x = _QUINTIC, (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
