import pytest
import torch

from draftwood.kernels.layout import HOST
from draftwood.kernels.quantize import quantize
from draftwood.kernels.stacks import Coding, Stack


def weights(columns):
    """Rows of very different sizes, one of them all zeros."""
    values = torch.randn(3, 10, columns, generator=torch.Generator().manual_seed(0))
    return values * torch.tensor([0, *(10.0**power for power in range(-6, 3))])[:, None]


def test_int8_is_within_half_a_step_in_every_row():
    values = weights(70)
    errors = (quantize(Stack.plain(values), Coding.INT8, HOST).unpack() - values).abs()
    assert (errors <= values.abs().amax(dim=2, keepdim=True) / 127 * 0.5001).all()


@pytest.mark.parametrize("columns", [64, 45])
def test_int4_takes_the_nearest_of_each_groups_16_values(columns):
    values = weights(columns)
    stack = quantize(Stack.plain(values), Coding.INT4, HOST)
    grid = stack.scales.float().repeat_interleave(32, dim=2)[..., :columns, None] * torch.arange(-8, 8)
    errors = (stack.unpack() - values).abs()
    torch.testing.assert_close(errors, (grid - values[..., None]).abs().amin(dim=3))
    assert (errors.norm(dim=2) <= 0.13 * values.norm(dim=2)).all()
    assert stack.codes.shape == (3, 10, -(-columns // 2))


@pytest.mark.parametrize("coding", [Coding.INT8, Coding.INT4])
@pytest.mark.parametrize("piece", [1, 200, 1500])
def test_the_size_of_the_pieces_changes_nothing(coding, piece, monkeypatch):
    source = quantize(Stack.plain(weights(70)), Coding.INT8, HOST)
    whole = quantize(Stack.plain(source.unpack()), coding, HOST)
    monkeypatch.setattr("draftwood.kernels.quantize._PIECE", piece)
    assert torch.equal(quantize(source, coding, HOST).unpack(), whole.unpack())


def test_int4_fits_better_than_a_scale_from_the_largest_value():
    groups = torch.randn(1, 200, 32, generator=torch.Generator().manual_seed(0))
    scales = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True)) / -8
    simple = (groups / scales).round().clamp(-8, 7) * scales
    assert (quantize(Stack.plain(groups), Coding.INT4, HOST).unpack() - groups).norm() < 0.97 * (simple - groups).norm()


def test_fp8_keeps_three_bits_of_mantissa_in_any_shard():
    values = weights(70)
    whole = quantize(Stack.plain(values), Coding.FP8, HOST).unpack()
    assert ((whole - values).abs() <= values.abs() / 16 + values.abs().amax(dim=2, keepdim=True) / 1e5).all()
    assert (quantize(Stack.plain(values[..., :20]), Coding.FP8, HOST).unpack() == whole[..., :20]).float().mean() > 0.99
