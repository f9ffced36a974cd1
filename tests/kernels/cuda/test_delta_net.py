"""DeltaNet's chunks, padding, launches and binaries. `test_triton.py` has its short rows and trees."""

import dataclasses
import math
import os
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from draftwood.kernels import check
from draftwood.kernels.cuda import delta_net
from draftwood.kernels.cuda.autotune import Autotuner
from draftwood.kernels.cuda.delta_net import passes
from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.reference import delta_net as reference
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.launches import DEVICE, ROOT, SM120_SHARED_BYTES, Trace, compile_for, specializations

SCRATCH = 1 << 16
CHUNKED = ["_convolve", "_invert_chunks", "_scan_chunks", "_recur"]
META = torch.device("meta")

versions = pytest.mark.parametrize("version", passes.VERSIONS)


def choosing(version):
    return types.SimpleNamespace(choose=lambda *_: version)


def layer(key_heads, key_dim, value_heads, value_dim):
    given = check.Inputs(ReferenceKernels(DEVICE, torch.float32))
    exact, channels = given.exact, 2 * key_heads * key_dim + value_heads * value_dim
    gates = -exact(value_heads).abs() / 40, exact(value_heads)
    rule = DeltaRule(key_heads, key_dim, value_heads, value_dim, exact(4, channels), *gates)
    nodes = exact(8, channels), exact(8, key_heads, key_dim), exact(8, value_heads, value_dim), exact(8, value_heads)
    return given, rule, DeltaStates(exact(10, value_heads, key_dim, value_dim), exact(10, 3, channels), SCRATCH, *nodes)


def row(state, count, paths=(), snapshots=()):
    slots = [[SCRATCH + node for node in path] for path in paths]
    return RowInput(range(300), 0, [0] * count, [0] * len(paths), slots, state, snapshots)


def copy_of(states):
    return dataclasses.replace(states, **{name: tensor.clone() for name, tensor in tensors_of(states).items()})


def tensors_of(states):
    return {name: getattr(states, name) for name in states.__slots__ if name != "first_slot"}


def padded(batch, tokens, rows):
    """As in a graph, where the host knows no row's length."""

    def pad(tensor, size, value=-1):
        return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, size - len(tensor)), value=value)

    old = batch.recurrence
    by_row = {"states": pad(old.states, rows), "counts": pad(old.counts, rows, 0)}
    by_token = {"rows": pad(old.rows, tokens), "snapshots": pad(old.snapshots, tokens)}
    return replace(
        batch,
        extents=(),
        row_bound=tokens,
        slots=pad(batch.slots, tokens),
        paths=pad(batch.paths, tokens),
        row_starts=pad(batch.row_starts, rows + 1, len(batch.slots)),
        recurrence=replace(old, node_bound=15, on_host=((), ()), **by_row, **by_token),
    )


def kernels_of(call, *arguments):
    with Trace() as trace:
        call(*arguments)
    return [function.__name__ for function in trace.launches()]


@versions
def test_prompts_with_snapshots_beside_short_rows_and_trees_in_a_padded_batch(version):
    """Snapshots come at a row's first and last token, twice inside one chunk, and at a chunk's end."""
    given, rule, states = layer(2, 20, 4, 18 if "16" in version else 10)
    batch = given.batch(
        row(0, 1, [[0], [1], [0, 2]]),
        row(1, 67, [[3], [3, 4]], ((1, 4), (20, 5), (64, 6), (67, 7))),
        row(2, 2, snapshots=((1, 8),)),
        row(3, 32),
    )
    count, expected = len(batch.tokens), copy_of(states)
    x = F.pad(given.exact(count, rule.channels + 8), (0, 5, 0, 3), value=torch.nan)[:, :-5]
    arguments = x, rule, states, padded(batch, count + 3, 6), choosing(version)
    assert kernels_of(delta_net.verify, *arguments) == (CHUNKED if "chunks" in version else ["_convolve", "_recur"])
    outputs = delta_net.verify(*arguments)
    assert check.error_of(outputs[:count], reference.verify(x[:count], rule, expected, batch)) < 2e-5
    assert not outputs[count:].any()

    moves = given.ints(0, 1, -1), given.ints(0, 9, -1), given.ints(SCRATCH, SCRATCH + 2, SCRATCH + 3, -1, -1, -1)
    delta_net.commit(states, moves[0], moves[1], moves[2].view(3, 2))
    reference.commit(expected, moves[0][:2], moves[1][:2], moves[2].view(3, 2)[:2])
    for name, tensor in tensors_of(states).items():
        assert check.error_of(tensor, getattr(expected, name)) < 2e-5, name


def hard_prompt(kind, count, key_dim=16, value_dim=8):
    given, rule, states = layer(1, key_dim, 1, value_dim)
    x = given.exact(count, rule.channels + 2)
    if kind == "repeated keys":  # With beta near 1 and no decay, the system is as strongly coupled as it can be.
        x[:, key_dim : 2 * key_dim], x[:, -2], x[:, -1] = x[0, key_dim : 2 * key_dim].clone(), -30, 10
    if kind == "strong decays":  # The weak ones between them must not be lost in their sum.
        x[::11, -2] = 1e6
    return x, rule, states, given.batch(row(0, count))


def by_definition(x, rule, states):
    """One head, one token at a time, in float64."""
    inputs, a, b = x.double().split([rule.channels, 1, 1], dim=1)
    windows = torch.cat([states.inputs[0], inputs]).unfold(0, 4, 1).mT
    q, k, v = F.silu((windows * rule.convolution).sum(1)).split([rule.key_dim, rule.key_dim, rule.value_dim], dim=1)
    q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    state, outputs = states.matrices[0, 0].double(), []
    for token, decay in enumerate((rule.decay_rates * F.softplus(a + rule.decay_bias)).exp()):
        state = decay * state
        state = state + k[token].outer(b[token].sigmoid() * (v[token] - k[token] @ state))
        outputs.append(q[token] @ state * rule.key_dim**-0.5)
    return torch.stack(outputs), state


@versions
@pytest.mark.parametrize("kind", ["repeated keys", "strong decays"])
def test_prompts_keep_the_precision_of_float32(kind, version):
    x, rule, states, batch = hard_prompt(kind, 64)
    outputs, state = by_definition(x, rule, states)
    assert check.error_of(delta_net.verify(x, rule, states, batch, choosing(version))[:, 0], outputs) < 5e-6
    assert check.error_of(states.matrices[0, 0], state) < 5e-6


def test_a_step_without_prompts_takes_two_launches_and_its_commit_one():
    given, rule, states = layer(2, 20, 4, 18)
    batch = replace(padded(given.batch(row(0, 1, [[0], [1]])), 64, 4), row_bound=16)
    x, moves = given.exact(64, rule.channels + 8), given.ints(0)
    assert kernels_of(delta_net.verify, x, rule, states, batch, choosing("chunks of 8 columns")) == [
        "_convolve",
        "_recur",
    ]
    assert kernels_of(delta_net.commit, states, moves, moves, given.ints(SCRATCH)[None]) == ["_advance"]


@pytest.mark.parametrize("depth", [0, 11])
def test_a_commit_follows_a_path_of_any_length(depth):
    given, rule, states = layer(1, 20, 2, 10)
    nodes = {name: tensor.repeat_interleave(2, 0) for name, tensor in tensors_of(states).items() if "node" in name}
    states = dataclasses.replace(states, **nodes)
    x = given.exact(12, rule.channels + 4)
    batch = given.batch(row(0, 1, [range(1 + node) for node in range(11)]))
    expected = copy_of(states)
    assert (
        check.error_of(delta_net.verify(x, rule, states, batch, None), reference.verify(x, rule, expected, batch))
        < 2e-5
    )
    moves = given.ints(0, 0, 0), given.ints(1, 2, 3), batch.paths[[11, 8, 0], :depth]
    delta_net.commit(states, *moves)
    reference.commit(expected, *moves)
    assert check.error_of(states.matrices, expected.matrices) < 2e-5 and torch.equal(states.inputs, expected.inputs)


@pytest.mark.parametrize("lost", [0, 1], ids=["own state", "snapshot"])
def test_the_autotuner_refuses_chunks_that_lose_a_state(lost, monkeypatch):
    def scan(out, convolved, states, batch, columns, right=passes.scan):
        right(out, convolved, states, batch, columns)
        states.matrices[lost] *= columns == 16

    monkeypatch.setattr(passes, "scan", scan)
    monkeypatch.setattr(passes, "_TRIAL_TOKENS", 34)
    given, rule, _ = layer(1, 16, 1, 8)
    agreeing = Autotuner(given.kernels)._agreeing("prompts", passes._trial(rule, torch.float32))
    assert [*agreeing] == ["token by token", "chunks of 16 columns"]


def trace_of_qwen(*rows):
    """One of 8 ranks of Qwen3.5-397B, whose x lies beside the gates. Each row is its tokens and its nodes."""

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=META)

    rule, narrow = DeltaRule(2, 128, 8, 128, empty(4, 1536), empty(8), empty(8)), torch.bfloat16
    nodes = empty(64, 1536, dtype=narrow), empty(64, 2, 128), empty(64, 8, 128), empty(64, 8)
    states = DeltaStates(empty(2, 8, 128, 128), empty(2, 3, 1536, dtype=narrow), SCRATCH, *nodes)
    batches = [build_batch([row(1, count, [[node] for node in range(size)])], [], META) for count, size in rows]
    moves = empty(1, dtype=torch.int32)
    with Trace() as trace:
        for batch in batches:
            for version in passes.VERSIONS:
                x = empty(len(batch.tokens), 2576, dtype=narrow)[:, :1552]
                delta_net.verify(x, rule, states, batch, choosing(version))
        delta_net.commit(states, moves, moves, empty(1, 6, dtype=torch.int32))
    return trace


def test_for_one_request_128_programs_share_the_state():
    launches = [
        (kernel.__name__, given[-2])
        for kernel, given, _ in trace_of_qwen((1, 0), (1, 15)).calls
        if hasattr(kernel, "fn")
    ]
    assert {(name, math.prod(grid)) for name, grid in launches if name != "_convolve"} == {
        ("_recur", 128),
        ("_advance", 128),
    }


def print_binaries():
    trace = trace_of_qwen((1, 0), (1, 15), (2, 15), (1, 31), (1, delta_net.MAX_NODES), (512, 0))
    for each in specializations(trace):
        for target in 90, 120:
            print(each[0].__name__, target, *compile_for(target, *each))


def test_each_kernel_compiles_for_sm_90_and_sm_120_without_spills():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", "from tests.kernels.cuda.test_delta_net import print_binaries; print_binaries()"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [line.split() for line in done.stdout.splitlines()]
    assert {name for name, *_ in binaries} == {*CHUNKED, "_advance"}
    assert all(int(shared) <= SM120_SHARED_BYTES and spilled == "0" for *_, shared, _, spilled in binaries), done.stdout
