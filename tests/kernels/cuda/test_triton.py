"""Each Triton kernel against the reference: on a GPU if there is one, and otherwise under the interpreter."""

import pytest
import torch
from msgspec.structs import replace

from draftwood.core.messages.step import Sampling
from draftwood.kernels import check
from draftwood.kernels.cuda import attention
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.interface import DeltaRule, DeltaStates, Experts, LatentRule, TokenMasks
from draftwood.kernels.layout import RowInput
from draftwood.kernels.reference.attention import attend
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding
from tests.support.launches import DEVICE
from tests.support.sampling import build_draw
from tests.support.trees import ragged_rows

# The interpreter multiplies 16-bit numbers wrongly.
dtypes = pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * (DEVICE.type == "cuda")], ids=str)
seeds = pytest.mark.parametrize("seed", range(4))
PAGES, SCRATCH = 40, 40 * 16


def compare(trial, dtype=torch.float32):
    found, expected = (
        trial(check.Inputs(kernels)) for kernels in (TritonKernels(DEVICE, dtype), ReferenceKernels(DEVICE, dtype))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert check.error_of(ours, theirs) <= (2e-5 if dtype is torch.float32 else 3e-2)


@dtypes
@seeds
def test_attention(seed, dtype):
    rows, (heads, group, dim, turned) = ragged_rows(seed, PAGES)[0], [(1, 4, 24, 8), (2, 1, 16, 16)][seed % 2]

    def trial(given):
        cache, batch = given.kernels.new_cache(PAGES + 3, heads, dim), given.batch(*rows)
        cache.keys.copy_(given.random(*cache.keys.shape)), cache.values.copy_(given.random(*cache.keys.shape))
        count, norms = len(batch.tokens), (given.norm(dim), given.norm(dim)) if seed < 2 else None
        is_gated = seed in (0, 3)
        qkv = given.random(count, (group * (1 + is_gated) + 2) * heads * dim)
        attend = given.kernels.attend_gated if is_gated else given.kernels.attend
        mixed = attend(qkv, cache, batch, given.exact(count, turned) / 2, norms)
        given.kernels.move(cache, given.ints(SCRATCH, SCRATCH + 2), given.ints(15, 16))
        return mixed, cache.keys, cache.values

    compare(trial, dtype)


def test_a_long_context_is_split_and_an_empty_one_is_no_nan():
    def trial(given):
        keys, values, q = given.exact(SCRATCH + 2, 1, 16), given.exact(SCRATCH + 2, 1, 16), given.exact(2, 3, 16)
        long = RowInput([*range(PAGES)] * 4, 2200, [], [0], [[SCRATCH]])
        batch = given.batch(long, RowInput([0], 0, [], [0], [[641]]))
        if not isinstance(given.kernels, TritonKernels):
            return [attend(q[:, None] / 4, keys, values, batch)[:, 0]]
        prefix = attention.attend_prefix(q, keys, values, batch, 0.25)
        assert prefix[1][:, 0, 0].isfinite().sum() == 35  # More than one round merges.
        return [attention.attend_paths(q, keys, values, batch, prefix, (0.25, 1))]

    compare(trial)


@dtypes
@seeds
def test_latent_attention(seed, dtype):
    def trial(given):
        cache, batch = given.random(SCRATCH + 48, 28), given.batch(*ragged_rows(seed, PAGES)[0])
        count, ups = len(batch.tokens), (given.random(2, 12, 20) / 4, given.random(2, 10, 20) / 4)
        rule, rotary = LatentRule(given.norm(20), *ups, bool(seed % 2), 0.2), given.exact(count, 8) / 2
        queries, entries = given.random(count, 68).tensor_split([40], dim=1)
        return given.kernels.attend_latents(queries.unflatten(1, (2, 20)), entries, rule, cache, batch, rotary), cache

    compare(trial, dtype)


@dtypes
@seeds
def test_delta_net_and_its_commit(seed, dtype):
    rows, trees = ragged_rows(seed, PAGES)
    rows = [replace(row, state=n + 1, snapshots=((len(row.tokens), 4 + n),) * (n % 2)) for n, row in enumerate(rows)]
    paths = [[*max(row.node_paths, key=len, default=[]), *[-1] * 20][:20] for row in rows]

    def trial(given):
        exact, batch = given.exact, given.batch(*rows)
        rule = DeltaRule(1, 20, 2, 8, exact(4, 56), -exact(2).abs() / 4, exact(2))
        nodes = given.random(48, 56), exact(48, 1, 20), exact(48, 2, 8), exact(48, 2)
        states = DeltaStates(exact(7, 2, 20, 8), given.random(7, 3, 56), SCRATCH, *nodes)
        outputs = given.kernels.delta_net(given.random(len(batch.tokens), 60), rule, states, batch)
        moved = torch.tensor(paths, dtype=torch.int32, device=DEVICE)
        given.kernels.advance_states(states, given.ints(1, 2, 3), given.ints(1, 2, 6), moved)
        return outputs, states.matrices, states.inputs

    assert max(map(len, trees)) > 1
    compare(trial, dtype)


@dtypes
@pytest.mark.parametrize("coding", Coding, ids=lambda coding: coding.name)
@pytest.mark.parametrize("tokens", [1, 37])
def test_experts_and_dense_layers(coding, tokens, dtype):
    def trial(given):
        experts = Experts(*(given.stack(coding, 4, *shape) for shape in [(40, 160), (40, 160), (70, 40)]))
        x, choices = given.random(tokens, 160), given.exact(tokens, 4).argsort(dim=1)[:, :3].int()
        dense = given.stack(coding, 1, 70, 160)
        sliced = given.kernels.keep(dense.cut(slice(3, 50), slice(8, 160)))
        return (
            given.kernels.mix_experts(x, experts, choices, given.exact(tokens, 3)),
            given.kernels.multiply(x, dense),
            given.kernels.multiply(x[:, 8:], sliced),
        )

    compare(trial, dtype)


@pytest.mark.parametrize(("first", "width"), [(0, 1), (3, 325), (4000, 9001)])
def test_masked_sampling_draws_the_references_tokens(first, width):
    draw = build_draw([Sampling(noise_seed=row, temperature=row / 4) for row in range(8)], range(8), DEVICE)

    def trial(given):
        masks = TokenMasks(given.bytes(2, (first + width) // 8 + 1) | 1, given.ints(0, 1, -1, 1, 0, -1, -1, 1))
        scores, tokens = given.kernels.choose(given.exact(8, width), draw, masks, first)
        drawn.append(tokens)
        return [scores]

    drawn = []
    compare(trial)
    assert torch.equal(*drawn)


def test_penalties_and_the_noise_of_a_reduced_vocabulary():
    compare(check.TRIALS["sampling"])
