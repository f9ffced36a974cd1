"""DeltaNet in C against transformers' recurrence and the reference, and against itself bit for bit."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from draftwood.kernels.check import error_of
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.interface import DeltaRule, Norm
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.models.layers.caches import DeltaCache
from tests.support import trees
from tests.support.builds import TUNED
from tests.support.drafters import Scripted
from tests.support.engines import accepted, start
from tests.support.models.checkpoints import random_prompts

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)
SCRATCH = 16


pytestmark = pytest.mark.skipif(not TUNED, reason="the C kernels do not run here")
backends = pytest.mark.parametrize("backend", TUNED)
# Key heads, their size, value heads, their size, and the convolution's taps.
shapes = pytest.mark.parametrize(
    "shape", [(4, 8, 8, 12, 4), (1, 7, 3, 41, 2), (2, 20, 2, 64, 5), (2, 128, 4, 128, 4)], ids=str
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tuned(backend, threads=3):
    return CpuKernels(backend, torch.float32, threads)


def random_rule(key_heads, key_dim, value_heads, value_dim, taps):
    convolution = torch.randn(taps, 2 * key_heads * key_dim + value_heads * value_dim)
    gates = -torch.rand(value_heads) / 8, torch.randn(value_heads)
    return DeltaRule(key_heads, key_dim, value_heads, value_dim, convolution, *gates)


def random_inputs(rule, count):
    return torch.randn(count, rule.channels + 2 * rule.value_heads)


def row(state, count, paths=(), snapshots=()):
    slots = [[SCRATCH + node for node in path] for path in paths]
    return RowInput([0] * 20, 0, [0] * count, [0] * len(paths), slots, state, snapshots)


def random_paths(seed, count, first=0):
    tree = trees.random_candidates(random.Random(seed), count + 1).tree
    return [[first + node - 1 for node in path] for path in trees.paths(tree)[1:]]


class Layer:
    def __init__(self, kernels, rule):
        self.kernels, self.cache = kernels, DeltaCache(kernels, rule)
        self.cache.allocate(num_pages=1, num_nodes=48, num_states=10)

    def run(self, x, *rows):
        beside_gates = F.pad(x, (0, 3), value=torch.nan)[:, :-3]
        return self.cache.verify(build_batch(rows, [], CPU), beside_gates)

    def commit(self, *moves):
        sources, destinations, paths = zip(*moves, strict=True)
        depth = max(map(len, paths))
        slots = [[SCRATCH + node for node in path] + [-1] * (depth - len(path)) for path in paths]
        tensors = (torch.tensor(each, dtype=torch.int32) for each in (sources, destinations, slots))
        self.kernels.advance_states(self.cache.states, *tensors)


@shapes
@backends
def test_prompts_snapshots_trees_and_commits_match_the_reference(backend, shape):
    rule, wide, chain = random_rule(*shape), random_paths(0, 30), [range(30, 31 + node) for node in range(9)]
    rows = [
        row(0, 1, wide),
        row(1, 131, chain, ((1, 4), (20, 5), (84, 6), (131, 7))),
        row(2, 2, snapshots=((1, 8),)),
        row(3, 0, [[39], [40]]),
    ]
    first, second = random_inputs(rule, 175), random_inputs(rule, 20)

    def outputs(kernels):
        layer = Layer(kernels, rule)
        before = layer.run(first, *rows)
        layer.commit((2, 9, []))
        layer.commit((0, 0, max(wide, key=len)), (1, 1, chain[-1]), (2, -1, chain[0]), (3, 3, [40]))
        return before, layer.run(second, *(row(state, 2) for state in range(10)))

    assert max(map(error_of, outputs(tuned(backend)), outputs(REFERENCE))) < 1e-5


@pytest.mark.parametrize("kind", ["ordinary", "repeated keys", "extreme gates"])
@backends
def test_a_long_prompt_matches_transformers(backend, kind):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    rule = random_rule(2, 16, 2, 24, 4)
    x = random_inputs(rule, 300)
    if kind == "repeated keys":  # With beta near 1 and no decay, rounding errors never fade.
        x[:, 32:64], x[:, -4:-2], x[:, -2:] = x[0, 32:64].clone(), -30, 10
    if kind == "extreme gates":
        x[::11, -4:], x[5::11, -4:] = 1e6, -1e6
    inputs, a, b = x.split([rule.channels, 2, 2], dim=1)
    mixed = F.silu(F.conv1d(F.pad(inputs.T, (3, 0)), rule.convolution.T[:, None], groups=rule.channels)).T
    q, k, v = (part.reshape(1, 300, 2, -1) for part in mixed.split([32, 32, 48], dim=1))
    decays = rule.decay_rates * F.softplus(a + rule.decay_bias)
    expected, _ = torch_recurrent_gated_delta_rule(
        q, k, v, decays[None], b.sigmoid()[None], None, False, use_qk_l2norm_in_kernel=True
    )
    assert error_of(Layer(tuned(backend), rule).run(x, row(0, 300)), expected[0]) < 5e-6


@shapes
@backends
def test_a_token_gets_the_same_bits_in_any_chunk_and_batch_and_from_a_snapshot(backend, shape):
    rule = random_rule(*shape)
    x = random_inputs(rule, 150)
    whole = Layer(tuned(backend, threads=1), rule).run(x, row(0, 150))
    layer = Layer(tuned(backend), rule)
    for first, end in itertools.pairwise([0, 1, 2, 4, 7, 8, 77, 78, 150]):
        beside = torch.cat([random_inputs(rule, 3), x[first:end]])
        snapshots = ((33, 2),) if first == 8 else ()
        found = layer.run(beside, row(1, 1, [[0], [1]]), row(0, end - first, snapshots=snapshots))
        assert torch.equal(found[3:], whole[first:end])
    assert torch.equal(layer.run(x[41:], row(2, 109)), whole[41:])


@shapes
@pytest.mark.parametrize("seed", range(2))
@backends
def test_a_node_and_its_commit_get_the_bits_of_plain_text(backend, shape, seed):
    rule, paths = random_rule(*shape), random_paths(seed, 24)
    text, nodes, later = (random_inputs(rule, count) for count in (2, 24, 2))
    layer = Layer(tuned(backend), rule)
    found = layer.run(torch.cat([text, nodes]), row(0, 2, paths))[2:]
    assert max(map(len, paths)) > 3
    for node, path in enumerate(paths):
        x = torch.cat([text, nodes[path], later])
        plain = Layer(layer.kernels, rule).run(x, row(0, len(x)))
        layer.commit((0, 1, path))
        assert torch.equal(found[node], plain[-3]) and torch.equal(layer.run(later, row(1, 2)), plain[-2:])


@pytest.mark.parametrize(("heads", "dim"), [(3, 12), (2, 41), (16, 128)])
@backends
def test_the_gated_norm(backend, heads, dim):
    kernels, x, norm = tuned(backend), torch.randn(20, heads, dim), Norm(torch.randn(dim), 1e-6)
    gates = (torch.randn(20, heads * dim + 5) * 40)[:, 5:]
    found = kernels.normalize_gated(x, gates, norm)
    torch.testing.assert_close(found, F.rms_norm(x, [dim], norm.weight, norm.eps).flatten(1) * F.silu(gates))
    assert torch.equal(kernels.normalize_gated(x[7:8], gates[7:8], norm), found[7:8])


@pytest.mark.parametrize(("heads", "dim"), [(2, 6), (4, 24), (8, 256)])
@backends
def test_gated_attention(backend, heads, dim):
    qkv, rotary = torch.randn(11, (2 * heads + 4) * dim), torch.rand(11, 4)
    batch = build_batch([RowInput([0], 0, [0] * 11)], [], CPU)
    found, expected = (
        kernels.attend_gated(qkv.clone(), kernels.new_cache(1, 2, dim), batch, rotary, None)
        for kernels in (tuned(backend), REFERENCE)
    )
    assert error_of(found, expected) < 1e-5


def test_an_engine_gives_the_same_logprobs_bit_for_bit_with_chunks_trees_and_prefix_hits(families):
    prompts, fields = random_prompts([3, 37, 70]), {"max_tokens": 20, "temperature": 0, "logprobs": True}
    with start(families["qwen3_5"], disable_radix_cache=True) as engine:
        plain = [engine.generate(prompt, **fields) for prompt in prompts]
    texts = [prompt + result.token_ids for prompt, result in zip(prompts, plain, strict=True)]
    with start(families["qwen3_5"], drafter=Scripted(texts=texts, manner="random"), chunked_prefill_size=23) as engine:
        first, again = engine.generate(prompts, **fields), engine.generate(prompts, **fields)
    assert accepted(first) and again[-1].cached_tokens
    for results in first, again:
        assert [result.logprobs for result in results] == [result.logprobs for result in plain]
