"""Experts on FP4 tensor cores against the reference."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from draftwood.kernels import check
from draftwood.kernels.cuda.experts import fp4
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.cuda.launching import IS_INTERPRETED
from draftwood.kernels.interface import Experts
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding, Stack
from tests.support import launches
from tests.support.launches import DEVICE, ROOT
from tests.support.triton_interpreter import HAS_DOT_SCALED

META, REFERENCE = torch.device("meta"), ReferenceKernels(DEVICE, torch.float32)


def random_experts(given, count, hidden, width, coding=Coding.NVFP4):
    stacks = [given.stack(coding, count, *shape) for shape in [(width, hidden), (width, hidden), (hidden, width)]]
    if coding is Coding.NVFP4:  # A checkpoint's scales are never negative.
        stacks = [replace(each, scales=each.scales.float().abs().to(each.scales.dtype)) for each in stacks]
    return Experts(*stacks)


def routed(tokens, hidden, width):
    given = check.Inputs(REFERENCE)
    experts, scores = random_experts(given, 4, hidden, width), given.exact(tokens, 4)
    if not (HAS_DOT_SCALED if IS_INTERPRETED else fp4.may_take(experts, DEVICE)):
        pytest.skip("it needs an SM120 card, or a newer interpreter")
    weights, choices = scores[:, 1:].softmax(dim=1).topk(2)
    return given.exact(tokens, hidden), experts, choices.int() + 1, weights  # Nobody chooses the first expert.


def errors(found, x, experts, choices, weights):
    """For each token, as a share of its output's length."""
    expected = REFERENCE.mix_experts(x.float(), experts, choices, weights)
    total = (found.float().unflatten(0, choices.shape) * weights[..., None]).sum(dim=1)
    return (total - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize(("tokens", "hidden", "width"), [(5, 384, 144), (110, 128, 32)])
def test_the_error_is_below_that_of_rounding_to_bfloat16(tokens, hidden, width):
    x, *rest = routed(tokens, hidden, width)
    assert errors(fp4.outputs_of(x, *rest[:2]), x, *rest).mean() < 2**-9


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_token_of_any_size_and_with_outliers_is_as_accurate_in_bfloat16():
    x, *rest = routed(6, 256, 128)
    x[:2, 7], x[2], x[3] = 1000, x[2] * 1e-6, x[3] * 1e4
    x = x.bfloat16()
    found = fp4.outputs_of(x, *rest[:2])
    assert found.dtype is torch.bfloat16 and errors(found, x, *rest).max() < 2**-7


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_no_token_depends_on_its_neighbours():
    x, *rest = routed(4, 128, 32)
    before = fp4.outputs_of(x, *rest[:2])
    x[1], x[2], x[3, 5] = 0, x[2] * 1e5, torch.nan
    after = fp4.outputs_of(x, *rest[:2])
    assert torch.equal(after[:2], before[:2]) and not after[2:4].any() and after[6:].isnan().all()


def test_long_passes_take_it(monkeypatch):
    x, *rest = routed(40, 128, 32)
    monkeypatch.setattr(fp4, "is_sm120", lambda _: True)
    kernels = TritonKernels(DEVICE, torch.float32)
    kernels.end_tuning()
    assert check.error_of(kernels.mix_experts(x, *rest, x), REFERENCE.mix_experts(x, *rest, x)) < 2**-8
    for tokens, is_taken in (40, True), (20, False):
        with launches.Trace() as trace:
            kernels.mix_experts(x[:tokens], rest[0], rest[1][:tokens], rest[2][:tokens])
        assert any(kernel is fp4._gate_terms for kernel, *_ in trace.triton()) == is_taken


@pytest.mark.parametrize(("coding", "hidden"), [(Coding.INT4, 128), (Coding.PLAIN, 128), (Coding.NVFP4, 96)])
def test_other_formats_and_shapes_are_declined(coding, hidden):
    assert not fp4.may_take(random_experts(check.Inputs(REFERENCE), 2, hidden, 32, coding), META)


def test_it_compiles_once_for_all_prompts_to_block_scaled_instructions_without_spills():
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def hollow(count, rows, columns):
    codes, scales = (torch.empty(count, rows, columns // each, dtype=torch.uint8, device=META) for each in (2, 16))
    multipliers = torch.empty(count, device=META)
    return Stack(Coding.NVFP4, columns, codes, scales.view(torch.float8_e4m3fn), multipliers, (1, 16))


if __name__ == "__main__":
    for count, hidden, width, per_token in (512, 4096, 128, 10), (384, 7168, 256, 8):  # Qwen3.5 and Kimi at TP=8
        experts = Experts(hollow(count, width, hidden), hollow(count, width, hidden), hollow(count, hidden, width))
        assert fp4.may_take(experts, META)
        with launches.Trace() as trace:
            for tokens in 33, 8192:
                weights = torch.empty(tokens, per_token, device=META)
                fp4.outputs_of(weights.new_empty(tokens, hidden).bfloat16(), experts, weights.int())
        split, gate = (each for each in launches.specializations(trace) if each[0].fn.__module__ == fp4.__name__)
        for variant in split, gate:
            shared, registers, spilled = launches.compile_for(120, *variant)
            print(f"{variant[0].__name__}: {shared} bytes shared, {registers} registers, {spilled} bytes spilled")
            assert shared <= launches.SM120_SHARED_BYTES and not spilled
        compiled = triton.compile(triton.compiler.ASTSource(*gate[:4]), GPUTarget("cuda", 120, 32), gate[4])
        products = [line for line in compiled.asm["ptx"].splitlines() if "mma." in line]
        assert products and all("kind::mxf4nvf4.block_scale" in line for line in products)
