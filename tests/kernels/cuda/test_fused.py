"""The fused products against the reference, at sizes whose columns are split."""

import random

import pytest
import torch

from draftwood.kernels import check
from draftwood.kernels.cuda import launching
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.interface import Experts, QuantizedMatrix, Routing, SharedExpert
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding
from tests.kernels.cuda.test_triton import compare, dtypes
from tests.support.launches import DEVICE, Trace

codings = pytest.mark.parametrize("coding", Coding, ids=lambda coding: coding.name)
HIDDEN = 208


def matrix_of(given, coding, rows, columns, bias=None, gated=False):
    if coding is Coding.PLAIN:
        return given.kernels.pack(given.random(sum(rows), columns) / 8, bias, gated=gated)
    return QuantizedMatrix(tuple(given.stack(coding, 1, each, columns) for each in rows), bias, gated)


def experts_of(given, coding, shared_coding, shared_width=48):
    stacks = [given.stack(coding, 5, *shape) for shape in [(48, HIDDEN), (48, HIDDEN), (HIDDEN, 48)]]
    if shared_coding is None:
        return Experts(*stacks)
    gate_up = matrix_of(given, shared_coding, [shared_width] * 2, HIDDEN, gated=True)
    return Experts(*stacks, SharedExpert(gate_up, matrix_of(given, shared_coding, [HIDDEN], shared_width)))


def routed(given, tokens, weights=3):
    return given.exact(tokens, 5).argsort(dim=1)[:, :3].int(), given.exact(tokens, weights)


@dtypes
@codings
@pytest.mark.parametrize("tokens", [1, 5, 20, 40])
def test_each_version_of_a_linear_layer(coding, tokens, dtype):
    def trial(given):
        x, norm, results = given.random(tokens, HIDDEN + 8)[:, 8:], given.norm(HIDDEN), []
        plain = matrix_of(given, coding, [40, 8], HIDDEN, given.random(48))
        gated = matrix_of(given, coding, [40, 40], HIDDEN, given.random(80), gated=True)
        for label in ["plain Triton", "fused Triton", *["cuBLAS"] * (coding is Coding.PLAIN)]:
            is_ours = isinstance(given.kernels, TritonKernels)
            linear = given.kernels.dense.versions[label] if is_ours else given.kernels.linear
            results += [linear(x, plain, None, given.random(tokens, 48)), linear(x, gated, norm, None)]
        return results

    compare(trial, dtype)


@dtypes
@pytest.mark.parametrize(
    ("coding", "shared_coding", "shared_width", "weights"),
    [
        (Coding.NVFP4, Coding.PLAIN, 48, 4),
        (Coding.INT4, Coding.PLAIN, 48, 3),
        (Coding.INT4, Coding.INT8, 48, 4),
        (Coding.FP8, Coding.FP8, 48, 4),
        (Coding.PLAIN, None, 0, 3),
        (Coding.PLAIN, Coding.PLAIN, 96, 3),
    ],
)
@pytest.mark.parametrize("tokens", [1, 7, 16, 17])
def test_experts_with_a_shared_one_and_a_residual(coding, shared_coding, shared_width, weights, tokens, dtype):
    def trial(given):
        experts, x = experts_of(given, coding, shared_coding, shared_width), given.random(tokens, HIDDEN)
        residual = given.random(tokens, HIDDEN) if tokens != 7 else None
        return [given.kernels.mix_experts(x, experts, *routed(given, tokens, weights), residual)]

    compare(trial, dtype)


@pytest.mark.parametrize("groups", [(1, 1), (4, 2), (40, 7)])
@pytest.mark.parametrize(("tokens", "sigmoid"), [(1, False), (5, True), (16, False), (17, True), (65, False)])
def test_routing(groups, tokens, sigmoid):
    rule = Routing(
        experts=40, per_token=5, normalizes=sigmoid, sigmoid=sigmoid, groups=groups[0], groups_per_token=groups[1]
    )

    def trial(given):
        router = given.kernels.pack(given.random(40 + (not sigmoid), HIDDEN) / 16)
        bias = given.exact(40) / 4 if sigmoid else None
        return given.kernels.route(given.random(tokens, HIDDEN), router, rule, bias, given.norm(HIDDEN))

    compare(trial)


def test_a_norm_that_is_too_large_to_fuse_runs_first():
    def trial(given):
        x, router, norm = given.random(9, 2064), given.kernels.pack(given.random(8, 2064) / 64), given.norm(2064)
        rule = Routing(experts=8, per_token=2, normalizes=True)
        return given.kernels.linear(x, router, norm), *given.kernels.route(x, router, rule, None, norm)

    compare(trial)


@dtypes
def test_the_gated_norm(dtype):
    def trial(given):
        return [given.kernels.normalize_gated(given.exact(3, 2, 24), given.random(3, 56)[:, 8:], given.norm(24))]

    compare(trial, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_of_nan_chooses_distinct_experts_and_spoils_no_other():
    given = check.Inputs(kernels := TritonKernels(DEVICE, torch.float32))
    experts, router = experts_of(given, Coding.PLAIN, Coding.PLAIN), kernels.pack(given.random(6, HIDDEN) / 16)
    rule, norm, clean = Routing(experts=5, per_token=3, normalizes=True), given.norm(HIDDEN), given.random(3, HIDDEN)
    results = []
    for residual in clean, clean.index_fill(0, given.ints(0).long(), torch.nan):
        x, choices, weights = kernels.route(residual, router, rule, None, norm)
        assert all(len({*row} & {*range(5)}) == 3 for row in choices.tolist())
        results.append(kernels.mix_experts(x, experts, choices, weights, residual)[1:])
    assert torch.equal(*results)


def layer_of(kernels, tokens):
    given, rule = check.Inputs(kernels), Routing(experts=5, per_token=3, normalizes=True)
    experts, router = experts_of(given, Coding.NVFP4, Coding.PLAIN), kernels.pack(given.random(6, HIDDEN) / 16)
    matrix, norm, x = matrix_of(given, Coding.PLAIN, [HIDDEN], HIDDEN), given.norm(HIDDEN), given.random(tokens, HIDDEN)

    def run():
        residual = kernels.linear(x, matrix, norm, x)
        normalized, choices, weights = kernels.route(residual, router, rule, None, norm)
        return kernels.mix_experts(normalized, experts, choices, weights, residual)

    return run


def test_a_layer_is_four_launches_and_each_but_the_last_splits_its_columns():
    run = layer_of(TritonKernels(DEVICE, torch.float32), 3)
    run()
    with Trace() as traced:
        run()
    assert len(traced.launches()) == 4
    assert [constants.get("SPLITS", 1) > 1 for *_, constants in traced.triton()] == [True, True, True, False]


def test_the_bits_do_not_depend_on_the_order_in_which_programs_run(monkeypatch):
    run = layer_of(TritonKernels(DEVICE, torch.float32), 3)
    expected = run()
    assert check.error_of(expected, layer_of(ReferenceKernels(DEVICE, torch.float32), 3)()) < 2e-5
    if launching.IS_INTERPRETED:  # A GPU has orders of its own.
        from triton.runtime.interpreter import InterpreterBuilder

        shuffler, orders = random.Random(0), []

        def set_grid_dim(self, *sizes):
            self.grid_dim, orders[:] = sizes, [shuffler.sample(range(size), size) for size in sizes]

        def set_grid_idx(self, *place):
            self.grid_idx = tuple(order[at] for order, at in zip(orders, place, strict=True))

        monkeypatch.setattr(InterpreterBuilder, "set_grid_dim", set_grid_dim)
        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", set_grid_idx)
    assert all(torch.equal(run(), expected) for _ in range(3))
