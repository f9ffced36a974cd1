"""Builds layers from weights that are quantized as they load, and multiplies them as integers where kernels can."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from draftwood.kernels.group import Group
from draftwood.kernels.interface import Experts, Kernels, Matrix, QuantizedMatrix
from draftwood.kernels.stacks import Coding, Stack, can_join, join
from draftwood.models.layers.linear import Loader
from draftwood.models.loading.rounded import RoundedWeights, Rounding
from draftwood.models.loading.weights import Weights


def open_loader(weights: Weights, kernels: Kernels, group: Group, rounding: Rounding | None) -> Loader:
    if rounding is None:
        return Loader(weights, kernels, group)
    return RoundingLoader(RoundedWeights(weights, kernels, rounding), kernels, group, rounding=rounding)


@dataclass
class RoundingLoader(Loader):
    rounding: Rounding = field(kw_only=True)

    def linear(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | QuantizedMatrix:
        if matrix := self.kernels.pack_integers(parts, bias, gated=gated):
            self.loaded_bytes += matrix.weight.nbytes
            self.track(matrix.weight, matrix.bias)
            return matrix
        # Queries, keys and values take one launch if they are one stack.
        return super().linear([join(parts)] if not gated and can_join(parts) else parts, bias, gated=gated)

    def head(self, weight: Tensor) -> Matrix | QuantizedMatrix:
        stack, coding = Stack.plain(weight), self.rounding.head
        return self.linear([stack if coding is Coding.PLAIN else self.kernels.quantize(stack, coding)], None)

    def table(self, weight: Tensor) -> Matrix:
        """Only kernels that multiply integers can look rows up in them."""
        if not self.kernels.multiplies_integers or self.rounding.head is Coding.PLAIN:
            return self.pack(weight)
        matrix = self.head(weight)
        assert isinstance(matrix, Matrix)
        return matrix

    def settle_experts(self, experts: Experts, per_token: int) -> Any:
        return self.kernels.pack_integer_experts(experts) or super().settle_experts(experts, per_token)
