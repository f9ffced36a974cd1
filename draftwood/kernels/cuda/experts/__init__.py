"""A mixture of experts, by whichever kernels are fastest for its weights and its number of tokens."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.cuda import products
from draftwood.kernels.cuda.autotune import Autotuner, Trial, random_tensor
from draftwood.kernels.cuda.dense import DenseKernels
from draftwood.kernels.cuda.experts import few_tokens, fp4
from draftwood.kernels.cuda.experts.combine import combine
from draftwood.kernels.cuda.launching import block_for
from draftwood.kernels.cuda.tiles import can_pair, name_of
from draftwood.kernels.cuda.vllm import marlin
from draftwood.kernels.interface import Experts, SharedExpert

_MARLIN_TIMED, _MARLIN_CHECKED = 16, (1, 128, 1024)  # Tokens. It has other kernels for each.
_FP4_ABOVE, _FP4_TIMED = 16, 64  # Tokens for each expert.

Version = Callable[[Tensor, Experts, Tensor, Tensor, Tensor | None], Tensor]  # With the arguments of `mix`.


@dataclass(frozen=True, slots=True)
class _Repacked:
    mix: marlin.Mixture
    shared: SharedExpert | None


class ExpertKernels:
    def __init__(self, autotuner: Autotuner, dense: DenseKernels, counters: Tensor, dtype: torch.dtype) -> None:
        self._autotuner, self._dense, self._dtype, self._device = autotuner, dense, dtype, counters.device
        self.tries_marlin = False
        self.versions: dict[str, Version] = {
            "grouped Triton": functools.partial(self._grouped, _unpacking),
            "fused Triton": functools.partial(few_tokens.mix, counters=counters),
            "FP4 tensor cores": functools.partial(self._grouped, fp4.outputs_of),
        }

    def settle(self, experts: Experts, per_token: int) -> Experts | _Repacked:
        """Marlin has an order of its own, and there is no room for both, so it takes all sizes or none."""
        if not (self.tries_marlin and marlin.may_take(experts)):
            return experts

        def repack() -> _Repacked:
            return _Repacked(marlin.repack(experts, self._dtype), experts.shared)

        def trial() -> Trial:
            repacked = repack()
            versions = {"Triton": self.mix, "Marlin": lambda x, _, *rest: self.mix(x, repacked, *rest)}
            return self._trial(versions, experts, per_token, _MARLIN_TIMED, _MARLIN_CHECKED)

        return repack() if self._autotuner.choose(_name(experts, per_token), "Triton", trial) == "Marlin" else experts

    def mix(
        self, x: Tensor, experts: Experts | _Repacked, choices: Tensor, weights: Tensor, residual: Tensor | None
    ) -> Tensor:
        x, choices, weights = x.contiguous(), choices.contiguous(), weights.contiguous()
        residual, per_token = None if residual is None else residual.contiguous(), choices.shape[1]
        if isinstance(experts, _Repacked):
            total = experts.mix(x, choices, weights[:, :per_token].contiguous())
            return combine(total, weights, per_token, self._shared(x, experts.shared), residual, summed=True)
        return self.versions[self._choose(experts, *choices.shape)](x, experts, choices, weights, residual)

    def _choose(self, experts: Experts, tokens: int, per_token: int) -> str:
        count = len(experts.gate.codes)
        if tokens <= few_tokens.MOST_TOKENS and few_tokens.may_take(experts):
            rival, timed = "fused Triton", block_for(tokens, 1)
        elif tokens * per_token > _FP4_ABOVE * count and fp4.may_take(experts, self._device):
            rival, timed = "FP4 tensor cores", _FP4_TIMED * count // per_token
        else:
            return "grouped Triton"
        versions = {label: self.versions[label] for label in ("grouped Triton", rival)}
        trial = functools.partial(self._trial, versions, experts, per_token, timed)
        return self._autotuner.choose(f"{_name(experts, per_token)}, at {timed} tokens", rival, trial)

    def _grouped(
        self,
        outputs_of: Callable[[Tensor, Experts, Tensor], Tensor],
        x: Tensor,
        experts: Experts,
        choices: Tensor,
        weights: Tensor,
        residual: Tensor | None,
    ) -> Tensor:
        outputs, shared = outputs_of(x, experts, choices), self._shared(x, experts.shared)
        return combine(outputs, weights, choices.shape[1], shared, residual, summed=False)

    def _shared(self, x: Tensor, shared: SharedExpert | None) -> Tensor | None:
        return self._dense.linear(self._dense.linear(x, shared.gate_up), shared.down) if shared else None

    def _trial(
        self, versions: Mapping[str, Version], experts: Experts, per_token: int, timed: int, checked: Sequence[int] = ()
    ) -> Trial:
        """Each seed chooses other experts, and so reads other memory."""
        count = len(experts.gate.codes)

        def inputs(seed: int, tokens: int = timed) -> tuple[object, ...]:
            x = random_tensor((tokens, experts.gate.columns), seed, self._device, self._dtype)
            choices = random_tensor((tokens, count), seed, self._device, torch.float32).topk(per_token).indices.int()
            return x, experts, choices, torch.full_like(choices, 1 / per_token, dtype=torch.float32), None

        read = 3 * experts.gate.nbytes * min(timed * per_token, count) // count
        return Trial(versions, inputs, read, (inputs(0, tokens) for tokens in checked))


def _unpacking(x: Tensor, experts: Experts, choices: Tensor) -> Tensor:
    """Each choice's output, as [tokens * per token, hidden]."""
    groups = products.group(choices.flatten(), len(experts.gate.codes))
    if can_pair(experts.gate, experts.up):
        inner = products.multiply(x, experts.gate, groups, up=experts.up)
    else:
        inner = F.silu(products.multiply(x, experts.gate, groups)) * products.multiply(x, experts.up, groups)
    return products.multiply(inner, experts.down, groups)


def _name(experts: Experts, per_token: int) -> str:
    gate, shared = experts.gate, " and a shared one" if experts.shared else ""
    return f"{per_token} of {len(gate.codes)} experts of {name_of(gate)}{shared}"
