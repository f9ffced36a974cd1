from dataclasses import replace

import pytest
import torch

from draftwood.core.messages.step import Sampling
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.sampling import build_draw

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(("width", "k"), [(5, 9), (258, 1), (2050, 4), (3000, 40)])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_it_equals_the_reference_with_noise_ties_and_forbidden_tokens(width, k, is_reduced):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(5, width, generator=generator)
    logits[1] = logits[1].round()
    logits[2, :-2], logits[3] = -torch.inf, -torch.inf
    logits[4, -3:] += 50
    draw = build_draw([Sampling(1, 0.8), *[Sampling()] * 3, Sampling(2, 1.3)], range(5), DEVICE)
    if is_reduced:
        draw = replace(draw, token_ids=torch.randperm(9000, generator=generator)[:width].to(DEVICE, torch.int32))
    found, expected = (
        kind(DEVICE, torch.float32).top_scores(logits.to(DEVICE), draw, 7, k)
        for kind in (TritonKernels, ReferenceKernels)
    )
    torch.testing.assert_close(found, expected)


def test_logits_that_are_not_numbers_give_real_tokens_and_no_total():
    logits = torch.full((2, 1500), torch.nan, device=DEVICE)
    logits[1, 1200] = 1
    draw = build_draw([Sampling()] * 2, range(2), DEVICE)
    _, tokens, log_totals = TritonKernels(DEVICE, torch.float32).top_scores(logits, draw, 0, 3)
    assert tokens.tolist() == [[0, 1, 2], [1200, 0, 1]] and log_totals.isnan().all()
