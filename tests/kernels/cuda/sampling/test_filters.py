"""Top-k, top-p and min-p in Triton keep the tokens that a sort keeps."""

import itertools

import pytest
import torch

from draftwood.core.messages.step import Sampling
from draftwood.kernels.cuda import sampling
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.launches import DEVICE
from tests.support.sampling import build_filters


def compare(logits, samplings):
    logits, filters = logits.to(DEVICE), build_filters(samplings, DEVICE)
    expected = ReferenceKernels(DEVICE, torch.float32).truncate(logits.clone(), filters)
    assert torch.equal(sampling.truncate(logits, filters), expected)
    return expected.isfinite().sum(dim=1).tolist()


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1]))


@pytest.mark.parametrize(("width", "dtype"), [(10, torch.float32), (333, torch.bfloat16), (5001, torch.bfloat16)])
def test_filters_alone_and_together(width, dtype):
    mixes = list(itertools.product([0, 1, 7, 1500], [1.0, 1e-9, 0.5, 0.95]))
    samplings = [
        Sampling(temperature=(0.3, 1.0, 1.7)[n % 3], top_k=k, top_p=p, min_p=(0.05, 0, 0, 0, 1, 0, 0)[n % 7])
        for n, (k, p) in enumerate(mixes)
    ]
    logits = (random(len(mixes), width) * 2).to(dtype).float()
    logits[:, ::7] = -torch.inf
    compare(logits, samplings)


def test_a_whole_vocabulary():
    logits = (random(1, 248_320) * 3).bfloat16().float()
    assert compare(logits, [Sampling(temperature=1.0, top_p=0.9)])[0] > 1000


def test_equal_logits_are_split_by_token_id():
    logits = torch.zeros(2, 5000)
    logits[:, ::2] = -0.0
    assert compare(logits, [Sampling(temperature=1.0, top_p=0.75), Sampling(temperature=1.0, top_k=3)]) == [3750, 3]


def test_a_mask_may_leave_fewer_than_k_tokens_or_none():
    logits = torch.full((2, 2000), -torch.inf)
    logits[0, [5, 1029, 1999]] = torch.tensor([-3.0, -3.5, -2.0])
    assert compare(logits, [Sampling(temperature=1.0, top_k=20, top_p=0.99)] * 2) == [3, 0]


def test_a_broken_row_stays_as_it_is_and_harms_no_other():
    logits = random(3, 300).to(DEVICE)
    logits[0, 17], logits[1, 299] = torch.nan, torch.inf
    found = sampling.truncate(logits.clone(), build_filters([Sampling(temperature=1.0, top_k=5)] * 3, DEVICE))
    torch.testing.assert_close(found[:2], logits[:2], equal_nan=True)
    assert torch.equal(found[2].isfinite(), logits[2] >= logits[2].topk(5).values[-1])
