"""The C `choose` skips most tokens' noise, and must still draw what `top_scores` ranks first."""

import pytest
import torch

from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.interface import Draw

pytestmark = pytest.mark.parametrize(
    "backend", [*library.supported_targets(), *(["avx2x2"] if library.supported_targets() else [])]
)


def draws(rows):
    noise_scales = torch.tensor([0, 1, 1, 0.3]).repeat(rows // 4)
    return Draw(torch.rand(rows) + 0.5, noise_scales, torch.randint(2**63 - 1, (rows,)), noisy=True)


@pytest.mark.parametrize("width", [1, 63, 64, 333, 49152])
@pytest.mark.parametrize("spread", [0, 0.1, 4])
def test_choose_gives_the_first_of_top_scores_bit_for_bit(backend, width, spread):
    torch.manual_seed(width)
    rows = 64 if width > 1000 else 2000
    kernels, draw = CpuKernels(backend, torch.float32, 2), draws(rows)
    logits = (torch.randn(rows, width) * spread).round(decimals=1)  # With ties.
    logits[torch.rand(rows, width) < 0.2] = -torch.inf
    best, tokens = kernels.choose(logits, draw, None, 100)
    expected = kernels.top_scores(logits, draw, 100, 1)
    assert torch.equal(best, expected[0]) and torch.equal(tokens, expected[1])


@pytest.mark.parametrize("broken", [-torch.inf, torch.nan])
def test_broken_logits_still_give_a_token(backend, broken):
    _, tokens = CpuKernels(backend, torch.float32, 2).choose(torch.full((4, 100), broken), draws(4), None, 7)
    assert tokens.flatten().tolist() == [7] * 4
