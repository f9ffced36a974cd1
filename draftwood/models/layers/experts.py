"""A mixture of experts. Each rank holds a slice of every expert's width, so the ranks' loads are always equal."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.kernels.interface import Experts, Norm, Routing, SharedExpert
from draftwood.models.layers.linear import GatedMlp, Loader
from draftwood.models.loading.weights import ALL


@dataclass(frozen=True, kw_only=True)
class MoeShape:
    routing: Routing
    width: int
    layers: frozenset[int]  # The others have a dense MLP.
    shared_width: int = 0
    shared_name: str = "shared_experts"
    shared_gate: bool = False  # A sigmoid of the token scales the shared expert.
    choice_bias: bool = False


class MixtureOfExperts:
    def __init__(self, loader: Loader, name: str, hidden: int, shape: MoeShape, norm: Norm) -> None:
        self._kernels, self._leads, self._norm, self._routing = loader.kernels, loader.leads, norm, shape.routing
        weights, count, width, part = loader.weights, shape.routing.experts, shape.width, loader.share(shape.width)
        router = weights.unpacked(f"{name}.gate", (count, hidden))
        if shape.shared_gate:
            router = torch.cat([router, weights.unpacked(f"{name}.{shape.shared_name}_gate", (1, hidden))])
        self._router, self._bias, shared = loader.pack(router), None, None
        if shape.choice_bias:
            self._bias = loader.exact(weights.read(f"{name}.gate.e_score_correction_bias", [count]))
        if shape.shared_width:
            mlp = GatedMlp(loader, f"{name}.{shape.shared_name}", hidden, shape.shared_width, None)
            shared = SharedExpert(mlp.gate_up.matrix, mlp.down.matrix)
        experts = Experts(
            loader.keep(weights.experts(f"{name}.experts", "gate_proj", count, (width, hidden), part, ALL)),
            loader.keep(weights.experts(f"{name}.experts", "up_proj", count, (width, hidden), part, ALL)),
            loader.keep(weights.experts(f"{name}.experts", "down_proj", count, (hidden, width), ALL, part)),
            shared,
        )
        self._experts = loader.settle_experts(experts, shape.routing.per_token)

    def __call__(self, residual: Tensor) -> Tensor:
        """The residual has the same bits on every rank, so all choose the same experts."""
        x, choices, weights = self._kernels.route(residual, self._router, self._routing, self._bias, self._norm)
        return self._kernels.mix_experts(x, self._experts, choices, weights, residual if self._leads else None)
