"""The matrix products of every CPU build against torch's."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.interface import Experts, Norm
from draftwood.kernels.layout import HOST
from draftwood.kernels.quantize import quantize
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding, Stack
from tests.support.builds import EVERY, TUNED

backends = pytest.mark.parametrize("backend", ["reference", *TUNED])
builds = pytest.mark.parametrize("backend", EVERY)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
codings = pytest.mark.parametrize("coding", [Coding.INT8, Coding.INT4], ids=lambda coding: coding.name)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(backend, dtype=torch.float32):
    return ReferenceKernels(HOST, dtype) if backend == "reference" else CpuKernels(backend, dtype, threads=3)


def random_stack(coding, rows, columns, count=1, block=32, dtype=torch.bfloat16):
    """With every code, the most negative too."""
    codes = torch.randint(256, (count, rows, -(-columns // coding.per_item)), dtype=torch.uint8)
    scales = torch.randn(count, rows, -(-columns // block)) / (74 if coding is Coding.INT8 else 5) / columns**0.5
    return Stack(coding, columns, codes, scales.to(dtype), None, (1, block))


def in_8_bits(x, backend, coding):
    groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    sizes = groups.abs().amax(dim=2, keepdim=True)
    if coding is Coding.INT8 and not any("vnni" in name for name in library.BUILDS[backend].extensions):
        sizes = sizes.maximum((groups[..., ::2] + groups[..., 1::2]).abs().amax(dim=2, keepdim=True))
    factors = torch.full_like(sizes, 127) / sizes
    return ((groups * factors).nan_to_num(0).round() * (sizes / 127)).flatten(1)[:, : x.shape[1]]


def signs_and_gains(rows, width):
    """Rows that a norm turns into their signs exactly, so that no value lies on the edge between two roundings."""
    return torch.randn(rows, width).sign() * 2.0 ** torch.randint(-3, 4, (rows, 1)), torch.randn(width)


@backends
@dtypes
@pytest.mark.parametrize(("out", "width"), [(1, 1), (5, 7), (48, 64), (203, 131), (40, 6000)])
def test_floats(backend, dtype, out, width):
    kernels = make(backend, dtype)
    is_paired = dtype is torch.bfloat16 and backend != "reference" and library.BUILDS[backend].pairs_bfloat16
    rounded = (lambda x: x.bfloat16().float()) if is_paired else torch.clone
    weight, bias = (torch.randn(shape).to(dtype).float() for shape in ((2 * out, width), 2 * out))
    plain, gated = kernels.pack(weight, bias), kernels.pack(weight, bias, gated=True)
    for rows in [0, *range(1, 15), 25, 130]:
        x, residual = torch.randn(rows, width) / width**0.5, torch.randn(rows, 2 * out)
        expected = F.linear(rounded(x), weight, bias) + residual
        torch.testing.assert_close(kernels.linear(x, plain, None, residual), expected, atol=1e-4, rtol=1e-4)
        x, gains = signs_and_gains(rows, width)
        gate, up = F.linear(rounded(F.rms_norm(x, [width], gains / width**0.5, 0)), weight, bias).chunk(2, dim=1)
        found = kernels.linear(x, gated, Norm(gains / width**0.5, 0))
        torch.testing.assert_close(found, F.silu(gate) * up, atol=1e-4, rtol=1e-4)


@builds
@codings
@pytest.mark.parametrize("seed", range(8))
def test_integers(backend, coding, seed):
    rng, kernels = random.Random(seed), make(backend)
    out, width = rng.choice([1, 5, 48, 203]), rng.choice([1, 7, 64, 131, 2100])
    form = {
        "block": rng.choice([32, 128, 1 << 30]),
        "dtype": rng.choice([torch.float32, torch.float16, torch.bfloat16]),
    }
    parts = [random_stack(coding, out, width, **form), random_stack(rng.choice([coding, Coding.INT4]), out, width)]
    weight, bias = torch.cat([part.unpack()[0] for part in parts]), torch.randn(2 * out)
    plain, gated = (kernels.pack_integers(parts, bias, gated=gated) for gated in (False, True))
    for rows in [*range(10), 129, 300]:
        x, residual = torch.randn(rows, width), torch.randn(rows, 2 * out)
        x[1::5, :40] = 0
        expected = F.linear(in_8_bits(x, backend, coding), weight, bias) + residual
        torch.testing.assert_close(kernels.linear(x, plain, None, residual), expected, atol=1e-4, rtol=1e-4)
        x, gains = signs_and_gains(rows, width)
        gate, up = F.linear(in_8_bits(x.sign() * gains, backend, coding), weight, bias).chunk(2, dim=1)
        torch.testing.assert_close(kernels.linear(x, gated, Norm(gains, 0)), F.silu(gate) * up, atol=1e-4, rtol=1e-4)


@builds
@codings
@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_codes_and_inputs_do_not_overflow(backend, coding, code):
    kernels, stack = make(backend), random_stack(coding, 3, 64)
    stack.codes.fill_(code)
    x = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 8).repeat(1, 8)
    expected = in_8_bits(x, backend, coding) @ stack.unpack()[0].T
    torch.testing.assert_close(kernels.linear(x, kernels.pack_integers([stack], None)), expected)


@builds
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_no_number_spoils_its_own_row(backend, value):
    kernels, x = make(backend, torch.bfloat16), torch.randn(3, 70)
    x[1, 45] = value
    for matrix in kernels.pack_integers([random_stack(Coding.INT8, 9, 70)], None), kernels.pack(torch.randn(9, 70)):
        assert kernels.linear(x, matrix).isfinite().sum(dim=1).tolist() == [9, 0, 9]


@builds
@codings
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_integer_experts(backend, coding, tokens):
    kernels, shapes = make(backend), [(40, 70), (40, 70), (70, 40)]
    gate, up, down = stacks = [random_stack(coding, *shape, count=4) for shape in shapes]
    x, choices, weights = torch.randn(tokens, 70), torch.rand(tokens, 3).argsort()[:, :2], torch.randn(tokens, 2)
    found = kernels.mix_experts(x, kernels.pack_integer_experts(Experts(*stacks)), choices.int(), weights)

    def alone(x, chosen, parts, gated):
        parts = [part.map(lambda tensor: tensor[chosen : chosen + 1]) for part in parts]
        return kernels.linear(x, kernels.pack_integers(parts, None, gated=gated))

    outputs = torch.stack([alone(alone(x, i, [gate, up], True), i, [down], False) for i in range(3)], dim=1)
    torch.testing.assert_close(found, (outputs.take_along_dim(choices[..., None], 1) * weights[..., None]).sum(dim=1))


@pytest.mark.parametrize("backend", TUNED[:1])
def test_what_integers_cannot_hold_is_declined(backend):
    kernels, fits = make(backend), random_stack(Coding.INT4, 4, 96)
    for other in fits.cut(slice(None), slice(16, 96)), quantize(fits, Coding.FP8, HOST), Stack.plain(fits.unpack()):
        assert kernels.pack_integers([other], None) is None
        assert kernels.pack_integer_experts(Experts(fits, fits, other)) is None


@backends
@dtypes
def test_embedding_reads_its_shard_and_zeros_elsewhere(backend, dtype):
    kernels, weight = make(backend, dtype), torch.randn(70, 9).to(dtype)
    found = kernels.embed(torch.arange(90, dtype=torch.int32), kernels.pack(weight), 10)
    assert torch.equal(found, F.pad(weight.float(), (0, 0, 10, 10)))


@pytest.mark.parametrize("backend", TUNED)
def test_a_table_of_integers_gives_its_rows_and_takes_new_ones(backend):
    kernels, stack, new = make(backend), random_stack(Coding.INT8, 70, 41), random_stack(Coding.INT8, 3, 41)
    table, expected = kernels.pack_integers([stack], None), stack.unpack()[0]
    kernels.write_rows(table, rows := np.array([69, 0, 25]), new)
    expected[rows] = new.unpack()[0]
    assert torch.equal(kernels.embed(torch.arange(90, dtype=torch.int32), table, 10), F.pad(expected, (0, 0, 10, 10)))


@builds
@pytest.mark.parametrize("form", [torch.float32, torch.float16, torch.bfloat16, Coding.INT8, Coding.INT4], ids=str)
def test_a_row_gets_the_same_bits_in_any_batch(backend, form):
    x, norm = torch.randn(140, 77), Norm(torch.randn(77), 1e-5)
    if isinstance(form, Coding):
        matrix = (kernels := make(backend)).pack_integers([random_stack(form, 300, 77)], None, gated=True)
    else:
        matrix = (kernels := make(backend, form)).pack(torch.randn(300, 77), gated=True)
    whole = kernels.linear(x, matrix, norm)
    for rows in range(1, 20):
        assert torch.equal(kernels.linear(x[7 : 7 + rows], matrix, norm), whole[7 : 7 + rows])


@backends
@codings
def test_a_weight_that_is_no_number_stays_none(backend, coding):
    values = torch.randn(1, 3, 64).bfloat16()
    values[0, 1, 40] = torch.nan
    rounded = make(backend).quantize(Stack.plain(values), coding).unpack()
    assert rounded.isnan().any(dim=2).tolist() == [[False, True, False]]


@pytest.mark.parametrize("backend", TUNED)
@dtypes
@pytest.mark.parametrize("columns", [1, 45, 64, 1100])
def test_weights_are_rounded_as_closely_as_torch_rounds_them(backend, dtype, columns):
    values = (torch.randn(2, 9, columns) * torch.tensor([0, *(10.0**power for power in range(-5, 3))])[:, None]).to(
        dtype
    )
    stack, kernels = Stack.plain(values), make(backend)
    sizes = F.pad(values.float(), (0, -columns % 32)).abs().unflatten(2, (-1, 32)).amax(dim=3)
    errors = (kernels.quantize(stack, Coding.INT8).unpack() - values).abs()
    assert (errors <= sizes.repeat_interleave(32, dim=2)[..., :columns] / 127 * 0.505).all()
    ours, torchs = kernels.quantize(stack, Coding.INT4), quantize(stack, Coding.INT4, HOST)
    errors = [(each.unpack() - values).norm(dim=2) for each in (ours, torchs)]
    assert (errors[0] <= 1.01 * errors[1] + 0.005 * values.float().norm(dim=2)).all()
    assert columns < 32 or (ours.codes == torchs.codes).float().mean() > 0.97
