"""Every back end against torch's and transformers' own functions."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from draftwood.core.messages.step import Sampling
from draftwood.kernels.check import disagreements
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.interface import Norm, TokenMasks
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.sampling.noise import gumbel
from tests.support import trees as plain_trees
from tests.support.builds import EVERY, TUNED
from tests.support.sampling import build_draw, build_filters
from tests.support.trees import random_candidates

CPU = torch.device("cpu")
backends = pytest.mark.parametrize("backend", ["reference", *TUNED])
tuned = pytest.mark.parametrize("backend", TUNED)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(backend, dtype=torch.float32):
    return ReferenceKernels(CPU, dtype) if backend == "reference" else CpuKernels(backend, dtype, threads=3)


class Scene:
    """Requests with scattered pages and random trees, and what each node sees."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.heads, self.group, self.dim = rng.choice([1, 2, 5]), rng.choice([1, 3, 4, 7]), rng.choice([6, 16, 24, 64])
        self.norms = (Norm(torch.randn(self.dim), 1e-6), Norm(torch.randn(self.dim), 1e-6)) if seed % 2 else None
        self.frequencies = torch.rand(self.dim // 2)
        pages, scratch = rng.sample(range(24), 24), 24 * 16
        self.first, self.second, self.views = [], [], []
        first_inputs, second_inputs = [], []
        for row in range(4):
            cached, fresh = rng.choice([0, 1, 15, 16, 17, 50]), rng.choice([1, 1, 2, 16, 19])
            tree = random_candidates(rng, rng.choice([1, 2, 9, 20])).tree
            qkv = torch.randn(cached + fresh + len(tree) - 1, (self.group + 2) * self.heads * self.dim)
            paths, mine = plain_trees.paths(tree)[1:], pages[6 * row : 6 * row + 6]
            if cached:
                self.first.append(RowInput(mine, 0, [0] * cached))
            slots = [[scratch + node - 1 for node in path] for path in paths]
            self.second.append(RowInput(mine, cached, [0] * fresh, [0] * len(paths), slots))
            scratch += len(paths)
            first_inputs.append(qkv[:cached])
            second_inputs.append(qkv[cached:])
            self.views += [qkv[: end + 1] for end in range(cached, cached + fresh)]
            self.views += [qkv[[*range(cached + fresh), *(cached + fresh - 1 + n for n in path)]] for path in paths]
        self.inputs = torch.cat(first_inputs), torch.cat(second_inputs)

    def attend(self, kernels, cache, rows, qkv):
        batch = build_batch(rows, [], CPU)
        angles = batch.positions[:, None] * self.frequencies
        return kernels.attend(qkv.clone(), cache, batch, torch.cat([angles.cos(), angles.sin()], dim=1), self.norms)

    def run(self, kernels):
        cache = kernels.new_cache(30, self.heads, self.dim)
        if self.first:
            self.attend(kernels, cache, self.first, self.inputs[0])
        return self.attend(kernels, cache, self.second, self.inputs[1])

    def dense(self, qkv):
        """The last token's output by scaled_dot_product_attention, with rotation as a complex product."""
        q, k, v = qkv.view(len(qkv), -1, self.dim).split([self.group * self.heads, self.heads, self.heads], dim=1)
        if self.norms:
            q, k = (
                F.rms_norm(x, [self.dim], norm.weight, norm.eps) for x, norm in zip((q, k), self.norms, strict=True)
            )
        turn = torch.polar(torch.ones(()), torch.arange(len(qkv))[:, None, None] * self.frequencies)
        q, k = (torch.view_as_real(torch.complex(*x.chunk(2, dim=-1)) * turn).flatten(-2) for x in (q, k))
        return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q[-1:], k, v)), enable_gqa=True).flatten()


@backends
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)], ids=str)
def test_tree_attention_equals_dense_attention_on_each_path(backend, seed, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("draftwood.kernels.reference.attention._MAX_SCORES", 2000)
    scene = Scene(seed)
    expected = torch.stack([scene.dense(view) for view in scene.views])
    torch.testing.assert_close(scene.run(make(backend, dtype)), expected, atol=tolerance, rtol=tolerance)


@tuned
@pytest.mark.parametrize("seed", range(6))
def test_a_tree_node_gets_the_same_bits_as_its_path_alone(backend, seed):
    scene, kernels = Scene(seed), make(backend, torch.bfloat16)
    cache = kernels.new_cache(6, scene.heads, scene.dim)
    for found, view in zip(scene.run(kernels), scene.views, strict=True):
        assert torch.equal(found, scene.attend(kernels, cache, [RowInput(range(6), 0, [0] * len(view))], view)[-1])


@backends
@pytest.mark.parametrize(("width", "k"), [(1, 1), (3, 5), (37, 1), (5000, 6)])
def test_top_scores(backend, width, k):
    logits = torch.randn(5, width) * 3
    samplings = [Sampling(noise_seed=row, temperature=row / 2) for row in range(5)]
    draw = build_draw(samplings, range(5), CPU)
    scores = logits * draw.scales[:, None] + gumbel(draw.keys, torch.arange(width) + 100) * draw.noise_scales[:, None]
    best, tokens, log_totals = make(backend).top_scores(logits, draw, 100, k)
    expected = scores.topk(min(k, width))
    assert torch.equal(tokens.long(), expected.indices + 100)
    torch.testing.assert_close((best, log_totals), (expected.values, scores.logsumexp(dim=1)))


@backends
def test_ties_go_to_the_lower_token_and_broken_logits_still_give_a_token(backend):
    logits = torch.stack([torch.zeros(40), torch.full((40,), -torch.inf), torch.full((40,), torch.nan)])
    logits[0, [33, 9, 21]] = 1
    _, tokens, _ = make(backend).top_scores(logits, build_draw([Sampling()] * 3, range(3), CPU), 0, 1)
    assert tokens.flatten().tolist() == [9, 0, 0]


@backends
@pytest.mark.parametrize("seed", range(20))
def test_filters_equal_those_of_transformers(backend, seed):
    rng = random.Random(seed)
    logits = torch.randn(1, rng.choice([10, 333, 4000])) * rng.choice([0.5, 3])
    logits[0, ::7] = -torch.inf
    sampling = Sampling(
        temperature=rng.choice([0.3, 1.0, 1.7]),
        top_k=rng.choice([0, 1, 7, 200]),
        top_p=rng.choice([1.0, 1e-9, 0.5, 0.95]),
        min_p=rng.choice([0.0, 0.0, 0.05, 1.0]),
    )
    expected = TemperatureLogitsWarper(sampling.temperature)(None, logits.double())
    for warper in (
        TopKLogitsWarper(sampling.top_k or 10**6),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        expected = warper(None, expected)
    found = make(backend).truncate(logits.clone(), build_filters([sampling], CPU))
    assert torch.equal(found, logits.masked_fill(expected.isinf(), -torch.inf))


@backends
def test_filters_split_equal_logits_exactly(backend):
    samplings = [Sampling(temperature=1.0, top_p=0.75), Sampling(temperature=1.0, top_k=3)]
    logits = torch.zeros(2, 50_000)
    logits[:, ::2] = -0.0
    kept = make(backend).truncate(logits, build_filters(samplings, CPU)).isfinite()
    assert torch.equal(kept, torch.arange(50_000) < torch.tensor([[37_500], [3]]))


@backends
@pytest.mark.parametrize(("first", "width"), [(0, 1), (0, 328), (3, 325), (64, 101), (321, 7)])
def test_masks_equal_unpacked_bits(backend, first, width):
    table, choices = torch.randint(256, (3, 41), dtype=torch.uint8), torch.tensor([2, -1, 0, 2], dtype=torch.int32)
    legal = torch.from_numpy(np.unpackbits(table.numpy(), axis=1, bitorder="little"))[choices, first : first + width]
    legal[1] = 1
    logits = torch.randn(4, width)
    expected = logits.masked_fill(legal == 0, -torch.inf)
    make(backend).mask(logits, TokenMasks(table, choices), first)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("backend", EVERY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_build_passes_the_start_up_check(backend, dtype):
    assert disagreements(CpuKernels(backend, dtype, 2)) == []
