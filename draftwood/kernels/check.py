"""Runs the operations that have a C version on small seeded inputs, to compare them with the reference at start-up."""

import math
from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor

from draftwood.core.errors import last_line
from draftwood.kernels.interface import (
    DeltaRule,
    DeltaStates,
    Draw,
    Experts,
    Filters,
    Kernels,
    Norm,
    Penalties,
    QuantizedMatrix,
    TokenMasks,
)
from draftwood.kernels.layout import Batch, RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding, Stack

_TREE = [0] * 3, [[64], [65], [64, 66]]


def tolerance(dtype: torch.dtype) -> float:
    """Of the largest value. With float32 arithmetic, a float16 cache accounts for a tenth of it."""
    return 5e-3 if dtype is torch.float32 else 4e-2


def error_of(found: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest finite value."""
    found, expected = found.float(), expected.float()
    differences = torch.where(found == expected, 0, found - expected).abs()
    if not differences.any():
        return 0.0
    error = (differences.max() / expected.nan_to_num(0, 0, 0).abs().max()).item()
    return error if math.isfinite(error) else math.inf


def errors(kernels: Kernels) -> dict[str, float | str]:
    """For each trial: its error, or what it raised."""
    reference = ReferenceKernels(kernels.device, kernels.dtype)
    reference.activation_dtype = reference.cache_dtype = kernels.activation_dtype
    return {name: _compare(trial, kernels, reference) for name, trial in TRIALS.items()}


def disagreements(kernels: Kernels) -> list[str]:
    limit = tolerance(kernels.activation_dtype)
    return [name for name, error in errors(kernels).items() if isinstance(error, str) or error > limit]


def _compare(trial: "Trial", kernels: Kernels, reference: Kernels) -> float | str:
    expected = trial(Inputs(reference))
    try:
        return max(map(error_of, trial(Inputs(kernels)), expected))
    except Exception as error:  # A kernel that does not compile here is as useless as a wrong one.
        return f"{type(error).__name__}: {last_line(error)}"


class Inputs:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self._generator = kernels, torch.Generator().manual_seed(0)

    def exact(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.kernels.device)

    def random(self, *shape: int) -> Tensor:
        return self.exact(*shape).to(self.kernels.activation_dtype)

    def bytes(self, *shape: int) -> Tensor:
        return (self.exact(*shape) * 1e4).int().byte()

    def tensor(self, *values: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.kernels.device)

    def ints(self, *values: int) -> Tensor:
        return self.tensor(*values, dtype=torch.int32)

    def norm(self, width: int) -> Norm:
        return Norm(self.kernels.vector(self.exact(width)), 1e-5)

    def batch(self, *rows: RowInput) -> Batch:
        return build_batch(rows, [], self.kernels.device)

    def stack(self, coding: Coding, count: int, rows: int, columns: int) -> Stack:
        if coding is Coding.PLAIN:
            return self.kernels.keep(Stack.plain(self.exact(count, rows, columns) / 8))
        codes = self.bytes(count, rows, columns // coding.per_item) & (0xBF if coding is Coding.FP8 else 0xFF)
        block = {Coding.FP8: (8, 128), Coding.NVFP4: (1, 16), Coding.INT4: (1, 32), Coding.INT8: (1, 128)}[coding]
        scales = self.exact(count, -(-rows // block[0]), -(-columns // block[1])) / 8
        if coding is Coding.NVFP4:
            return self.kernels.keep(
                Stack(coding, columns, codes, scales.to(torch.float8_e4m3fn), self.exact(count), block)
            )
        return self.kernels.keep(Stack(coding, columns, codes, scales, None, block))


def _linear(given: Inputs) -> list[Tensor]:
    kernels, random = given.kernels, given.random
    plain, gated = kernels.pack(random(70, 72), random(70)), kernels.pack(random(100, 72), gated=True)
    heights = [*range(1, 13), 40]  # In C, each tile height is code of its own.
    parts = tuple(given.stack(coding, 1, 10, 88) for coding in (Coding.INT4, Coding.PLAIN))
    return [
        kernels.embed(given.ints(3, 45, 79, 80), plain, 10),
        torch.cat([kernels.linear(random(n, 72), plain, None, random(n, 70)) for n in heights]),
        kernels.linear(random(5, 72), gated, given.norm(72)),
        kernels.linear(random(5, 88), QuantizedMatrix(parts, None, gated=True)),
    ]


def _integers(given: Inputs) -> list[Tensor]:
    """What gets rounded is whole numbers, with the largest code in each group, so rounding changes nothing."""
    kernels, results = given.kernels, []
    for coding in Coding.INT8, Coding.INT4:
        parts, bias = [given.stack(coding, 1, 35, 72) for _ in range(2)], given.random(70)
        for gated, rows in (False, 7), (True, 1):
            matrix = kernels.pack_integers(parts, bias, gated=gated) or QuantizedMatrix(
                (*parts,), kernels.vector(bias), gated
            )
            x = (given.random(rows, 72) * 30).round().clamp(-63, 63)
            x[:, ::32], x[:, 1::32] = 127, 0  # Every build then has a scale of 1, and rounds nothing.
            results.append(kernels.linear(x, matrix))
        most = 127 if coding is Coding.INT8 else 8
        weights = (given.exact(1, 5, 72) * most / 3).round().clamp(1 - most, most - 1)
        weights[..., ::32] = -most
        results.append(kernels.quantize(Stack.plain(weights), coding).unpack())
    return results


def _experts(given: Inputs) -> list[Tensor]:
    results = []
    for coding in Coding:
        gate, up, down = (given.stack(coding, 3, *shape) for shape in [(18, 88), (18, 88), (40, 18)])
        experts = Experts(gate, up, down)
        choices = given.ints(2, 0, 1, 2).view(2, 2)
        results.append(given.kernels.mix_experts(given.random(2, 88), experts, choices, given.exact(2, 2)))
    return results


def _attention(given: Inputs) -> list[Tensor]:
    kernels, results = given.kernels, []
    cache, norm = kernels.new_cache(5, 2, 32), given.norm(32)
    for rows in [RowInput([2, 0], 0, [0] * 19, *_TREE), RowInput([1], 0, [0])], [RowInput([2, 0], 21, [0])]:
        count = len((batch := given.batch(*rows)).tokens)
        results.append(kernels.attend(given.random(count, 320), cache, batch, given.exact(count, 32) / 2, (norm, norm)))
        kernels.move(cache, given.ints(64, 65, 66), given.ints(3, -1, 4))
    kernels.store(given.random(5, 4 * 32), cache, given.batch(RowInput([3], 0, [0] * 5)), given.exact(5, 32) / 2, norm)
    paths = given.ints(49, 64, 65, -1, -1, 64).view(2, 3)
    batch = replace(
        given.batch(RowInput([3], 4, [], [0, 0], _TREE[1][:2])), paths=paths, prefix_lengths=given.ints(0, 4)
    )
    batch = replace(batch, causal_rows=())
    results.append(kernels.attend(given.random(2, 320), cache, batch, given.exact(2, 32) / 2, None))
    # Both round these alike, as long as nothing is turned.
    qkv, unturned = given.random(3, 320).to(torch.float8_e4m3fn).to(kernels.activation_dtype), given.tensor(1, 1, 0, 0)
    small, batch = kernels.new_cache(3, 2, 32, (0.5, 2.0)), given.batch(RowInput([2], 0, [0] * 3))
    return [*results, kernels.attend(qkv, small, batch, unturned.repeat(3, 1), None)]


def _delta_net(given: Inputs) -> list[Tensor]:
    kernels, exact, ints = given.kernels, given.exact, given.ints
    rule = DeltaRule(1, 20, 2, 40, exact(4, 120), -exact(2).abs() / 8, exact(2))
    # A back end lays out states in its own way, so they start blank and only outputs are compared.
    nodes = given.random(3, 120), exact(3, 1, 20), exact(3, 2, 40), exact(3, 2)
    blank = DeltaStates(kernels.zeros((3, 2, 20, 40), torch.float32), given.random(3, 3, 120), 64, *nodes)
    states, results = kernels.settle_states(blank, rule), []
    prompt = [RowInput([0], 0, [0] * 6, *_TREE, state=0, snapshots=((2, 1),))]
    for rows in prompt, [RowInput([0], 0, [0], state=state) for state in range(3)]:
        count = len((batch := given.batch(*rows)).tokens)
        x, gates = given.random(count, 204).tensor_split([124], dim=1)
        results.append(kernels.normalize_gated(kernels.delta_net(x, rule, states, batch), gates, given.norm(40)))
        kernels.advance_states(states, ints(0, 1), ints(2, -1), ints(64, 66, 65, -1).view(2, 2))
    cache, batch = kernels.new_cache(1, 1, 24), given.batch(RowInput([0], 0, [0] * 3))
    return [*results, kernels.attend_gated(given.random(3, 144), cache, batch, exact(3, 8) / 2, None)]


def _sampling(given: Inputs) -> list[Tensor]:
    kernels, tensor = given.kernels, given.tensor
    masks, logits = TokenMasks(given.bytes(2, 43), given.ints(1, -1, 0)), given.exact(3, 333)
    draw = Draw(tensor(1, 0.5, 2), tensor(0, 1, 1), tensor(5, 2**60 + 9, 77, dtype=torch.int64), noisy=True)
    results = [*kernels.choose(logits.clone(), draw, masks, 7), *kernels.top_scores(logits, draw, 7, 3)]
    reduced = Draw(draw.scales, draw.noise_scales, draw.keys, noisy=True, token_ids=given.ints(*range(999, 0, -3)))
    results += kernels.top_scores(logits, reduced, 0, 3)
    history = (given.exact(3, 334) * 9 - 12).clamp(min=0).int()
    terms = tensor(1, 1.3, 0.5, -1, 0, 2, 2, 2, 1, 1, 0, 1).view(3, 4)
    nodes = given.ints(0, 1, 2), given.ints(5, 5, 7, 333, 332, 333).view(3, 2), given.ints(0, 1, 1)
    results.append(kernels.penalize(logits.clone(), Penalties(history, given.exact(3, 334).relu(), terms), *nodes))
    kernels.mask(logits, masks, 7)
    filters = Filters(tensor(1, 2), given.ints(40, 333), tensor(0.8, 1), tensor(0, 0.1))
    return [*results, logits.isfinite(), kernels.truncate(given.exact(2, 333), filters).isfinite()]


Trial = Callable[[Inputs], list[Tensor]]
TRIALS: dict[str, Trial] = {
    "linear": _linear,
    "integers": _integers,
    "experts": _experts,
    "attention": _attention,
    "DeltaNet": _delta_net,
    "sampling": _sampling,
}
