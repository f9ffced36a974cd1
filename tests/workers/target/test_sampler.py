"""Ranks that each hold a part of the vocabulary sample as one rank would."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from draftwood.core.messages.step import NO_TOKEN, Sampling
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.group import LoneRank
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.workers.target.sampler import Sampler
from tests.support.engines import _ThreadGroup
from tests.support.sampling import build_draw, build_filters, entries_of

CPU, RANKS, WIDTH = torch.device("cpu"), 3, 40
REFERENCE = ReferenceKernels(CPU, torch.float32)


def sampler_for(kernels, group):
    def gather(logits):
        return torch.cat([*group.all_gather(logits)], dim=1)

    tokens = slice(group.rank * WIDTH, (group.rank + 1) * WIDTH)
    head = SimpleNamespace(vocab_size=group.size * WIDTH, tokens=tokens, narrowest=WIDTH, gather=gather)
    return Sampler(kernels, group, head, 1)


def on_each_rank(backend, logits, call):
    offers, barrier = [None] * RANKS, threading.Barrier(RANKS, timeout=60)
    device = torch.device("cuda") if backend == "triton" and torch.cuda.is_available() else CPU
    kernels = choose_kernels(device, torch.float32, 1, backend)

    def run(rank):
        sampler = sampler_for(kernels, _ThreadGroup(rank, offers, barrier))
        return call(sampler, logits.chunk(RANKS, dim=1)[rank].contiguous().to(device)).cpu()

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(run, range(RANKS)))


on_each_backend = pytest.mark.parametrize(
    "backend", ["reference", "auto", pytest.param("triton", marks=pytest.mark.triton)]
)


@on_each_backend
@pytest.mark.parametrize(
    "others", [[], [Sampling(temperature=1.0)], [Sampling(temperature=1.0, top_p=0.8)]], ids=["top-k", "plain", "top-p"]
)
def test_equal_logits_on_several_ranks_are_split_by_token_id(backend, others):
    samplings = others + [Sampling(temperature=1.0, top_k=k, top_p=p) for k in (1, 7, 12) for p in (1.0, 0.6)]
    logits = torch.randn(len(samplings), RANKS * WIDTH, generator=torch.Generator().manual_seed(0)).round()
    logits[-1, :WIDTH], logits[-2, WIDTH + 30 :] = -torch.inf, 3  # One rank has nothing, and one more than k.

    def adjust(sampler, own):
        sampler.adjust(own, {}, entries_of(samplings), None)
        return own

    found = torch.cat(on_each_rank(backend, logits, adjust), dim=1)
    assert torch.equal(found, REFERENCE.truncate(logits, build_filters(samplings, CPU)))


@on_each_backend
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_a_nan_on_one_rank_gives_no_token_on_all(backend, filters):
    logits, samplings = torch.zeros(2, RANKS * WIDTH), [Sampling(temperature=0.01, **filters)] * 2
    logits[:, 5], logits[0, 50], logits[1, 100] = 1, torch.nan, 2

    def sample(sampler, own):
        sampler.adjust(own, {}, entries_of(samplings), None)
        return sampler.choose(own, build_draw(samplings, range(2), own.device), None)

    assert torch.stack(on_each_rank(backend, logits, sample)).tolist() == [[NO_TOKEN, 100]] * RANKS


@pytest.mark.triton
@pytest.mark.parametrize("filters", [{"top_k": 20, "top_p": 0.95}, {"top_p": 0.95}], ids=str)
def test_filters_on_a_gpu_take_few_launches_and_no_sort(filters):
    from tests.support.launches import DEVICE, Trace, TritonKernels

    sampler = sampler_for(TritonKernels(DEVICE, torch.bfloat16), LoneRank(3, 8))
    logits, entries = torch.zeros(4, WIDTH, device=DEVICE), entries_of([Sampling(temperature=0.6, **filters)] * 4)
    with Trace() as trace:
        sampler.adjust(logits, {}, entries, None)
    work = [str(each) for each in trace.launches() if "copy" not in str(each) and "pin" not in str(each)]
    assert len(trace.triton()) == 1 and len(work) <= 6 and not any("sort" in each for each in work)
