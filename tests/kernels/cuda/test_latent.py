"""Latent attention in Triton against the reference, and what it asks of a GPU at Kimi's shapes."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from draftwood.kernels import check
from draftwood.kernels.cuda import autotune
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.cuda.latent import expanded
from draftwood.kernels.cuda.latent.plan import Limits, plan
from draftwood.kernels.cuda.vllm.flash import FlashPrefix, import_flash_attention
from draftwood.kernels.graphs import Buffers
from draftwood.kernels.layout import HOST, RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.latent import MIXED, SLOTS, SMALL, attend, operands, traced
from tests.support.launches import DEVICE, ROOT, SM120_SHARED_BYTES
from tests.support.trees import ragged_rows

FP8 = torch.float8_e4m3fn


def kernels_with(limits):
    kernels = TritonKernels(DEVICE, torch.float32)
    kernels.latent.limits = limits
    return kernels


def error(kernels, batch, **options):
    expected = attend(ReferenceKernels(DEVICE, torch.float32), batch, **options)
    return max(map(check.error_of, attend(kernels, batch, **options), expected))


@pytest.mark.parametrize("interleaved", [False, True])
def test_absorbed_trees(interleaved):
    rows = ragged_rows(1, 40)[0][: 1 + 2 * interleaved]
    batch = build_batch(rows, [], DEVICE)
    assert (len(batch.tokens) > 32) == interleaved, "both tiles have to run"
    assert error(kernels_with(Limits()), batch, interleaved=interleaved, rank=136) < 2e-5


def test_a_tree_over_more_splits_than_one_step_of_the_merge_and_with_heads_that_straddle_tiles():
    chain = [[*range(SLOTS - 11, SLOTS - 10 + node)] for node in range(11)]
    batch = build_batch([RowInput([*range(39, -1, -1)] * 3, 1900, [], [0] * 11, chain)], [], DEVICE)
    assert error(kernels_with(Limits()), batch, heads=3, rank=40) < 2e-5


def test_inputs_of_any_strides():
    kernels, batch = kernels_with(SMALL), build_batch(MIXED[:2], [], DEVICE)
    queries, entries, rule, cache, rotary = operands(kernels, len(batch.tokens))
    queries, entries = queries.mT.contiguous().mT, entries.T.contiguous().T
    found = kernels.attend_latents(queries, entries, rule, cache, batch, rotary), cache
    assert all(map(torch.equal, found, attend(kernels, batch)))


@pytest.mark.parametrize("cache_dtype", [torch.float32, FP8], ids=str)
def test_expanded_prompts_beside_trees(cache_dtype):
    batch = build_batch(MIXED, [], DEVICE)
    runs = plan(batch, 2, SMALL)
    assert [(len(run.batch.extents), len(run.pieces)) for run in runs] == [(1, 0), (2, 1), (1, 3), (2, 0)]
    limit = 0.15 if cache_dtype is FP8 and DEVICE.type == "cuda" else 2e-5  # A GPU may round an entry the other way.
    assert error(kernels_with(SMALL), batch, cache_dtype=cache_dtype) < limit


def test_both_forms_read_an_fp8_cache_alike():
    batch = build_batch(MIXED[2:4], [], DEVICE)
    found = [attend(kernels_with(limits), batch, cache_dtype=FP8)[0] for limits in (SMALL, Limits())]
    assert 0 < check.error_of(*found) < 2e-5


def test_expanded_attention_takes_prefix_lengths_as_data():
    batch = build_batch(MIXED[3:4], [], DEVICE)
    lengths = torch.randint(1, 110, batch.slots.shape, generator=torch.Generator().manual_seed(0))
    assert error(kernels_with(SMALL), replace(batch, prefix_lengths=lengths.int().to(DEVICE))) < 2e-5


def test_padding_writes_no_entry_and_yields_zeros():
    batch, kernels = build_batch([RowInput([3], 4, [0] * 3)], [], DEVICE), kernels_with(SMALL)
    given = check.Inputs(kernels)
    padding = {"slots": given.ints(52, -1, -1), "prefix_lengths": given.ints(5, 0, 0), "row_starts": given.ints(0, 1)}
    padded = replace(batch, **padding, extents=(), causal_rows=())
    out, cache = attend(kernels, padded)
    _, entries, rule, stored, rotary = operands(kernels, 3)
    before = stored.clone()
    kernels.store_latents(entries, rule, stored, padded, rotary)
    assert torch.equal(stored, cache) and (cache != before).any(dim=1).nonzero().tolist() == [[52]]
    assert check.error_of(out[0], attend(ReferenceKernels(DEVICE, torch.float32), batch)[0][0]) < 2e-5
    assert not out[1:].any()


def poisoned(*given, empty=torch.Tensor.new_empty, **named):
    made = empty(*given, **named)
    return made.fill_(torch.nan if made.is_floating_point() else torch.iinfo(made.dtype).max // 2)


@pytest.mark.parametrize("count", [0, 7], ids=["blank", "trees"])
def test_a_graphs_batch_of_mostly_empty_rows_reads_no_memory_that_was_not_written(count, monkeypatch):
    plain = build_batch(
        [MIXED[0], RowInput([], 0, [], [0], [[643]]), RowInput(range(30, 39), 130, [0] * 2)], [], DEVICE
    )
    blanks = {"slots": np.full(24, -1), "prefix_lengths": np.full(24, 0), "paths": np.full((24, 3), -1)}
    blanks |= {"page_table": np.full((130, 9), 0), "row_starts": np.full(131, 0), "tokens": np.full(24, 0)}
    arrays = {name: getattr(plain, name).cpu().numpy() for name in blanks}
    # The last row comes after more empty ones than are searched at once.
    arrays["row_starts"] = np.insert(arrays["row_starts"], 2, [5] * 127)
    arrays["page_table"] = np.insert(arrays["page_table"], [2] * 127, 0, axis=0)
    (buffers := Buffers(blanks, DEVICE)).fill(arrays if count else {})
    batch, kernels = replace(plain, **buffers.tensors, extents=(), causal_rows=(), row_bound=16), kernels_with(SMALL)
    queries, entries, rule, cache, rotary = operands(kernels, 24)
    reference = ReferenceKernels(DEVICE, torch.float32)
    expected = reference.attend_latents(queries[:7], entries[:7], rule, cache.clone(), plain, rotary[:7])
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    found = kernels.attend_latents(queries, entries, rule, cache, batch, rotary)
    assert check.error_of(found[:count], expected[:count]) < 2e-5 and not found[count:].any()


def unpaged_flash(q, k, v, out, cu_seqlens_q, max_seqlen_q, cu_seqlens_k, max_seqlen_k, softmax_scale, causal, **rest):
    """What FA2's `mha_varlen_fwd` asks for and does without a block table."""
    assert rest == {"return_softmax_lse": True} and q.itemsize == 2 and q.dtype == k.dtype == v.dtype == out.dtype
    assert k.shape == v.shape == (cu_seqlens_k[-1], *q.shape[1:]) and out.shape == q.shape and q.shape[2] % 8 == 0
    for each in q, k, v, out:  # It copies 16 bytes at a time.
        assert each.stride(2) == 1 and each.stride(0) % 8 == each.stride(1) % 8 == each.storage_offset() % 8 == 0
    for starts, longest in (cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k):
        assert starts.dtype is torch.int32 and starts[0] == 0 < starts.diff().min() <= starts.diff().max() <= longest
    log_totals = torch.full(q.shape[1::-1], torch.nan, device=q.device)
    for row in range(len(cu_seqlens_q) - 1):
        own, seen = (slice(*starts[row : row + 2].tolist()) for starts in (cu_seqlens_q, cu_seqlens_k))
        scores = torch.einsum("thd,phd->htp", q[own].float(), k[seen].float()) * softmax_scale
        if causal:
            _, tokens, length = scores.shape
            scores.masked_fill_(scores.new_ones(tokens, length).triu(length - tokens + 1) > 0, -torch.inf)
        out[own] = torch.einsum("htp,phd->thd", scores.softmax(dim=2), v[seen].float())
        log_totals[:, own] = scores.logsumexp(dim=2)
    return out, log_totals


def test_flash_attention_takes_the_pieces(monkeypatch):
    is_real = DEVICE.type == "cuda" and importlib.util.find_spec("vllm")
    function, calls = import_flash_attention() if is_real else unpaged_flash, []
    monkeypatch.setattr(autotune.Autotuner, "choose", lambda *_: "expanded in flash-attention")
    kernels, reference = kernels_with(SMALL), ReferenceKernels(DEVICE, torch.float32)
    kernels.activation_dtype = reference.activation_dtype = torch.float16
    kernels.latent.flash = FlashPrefix(lambda **keywords: calls.append(keywords["causal"]) or function(**keywords))
    batch = build_batch(MIXED, [], DEVICE)
    found, expected = (attend(each, batch, plain=16, value=16)[0] for each in (kernels, reference))
    assert check.error_of(found, expected) < 5e-3 and calls == [True, True, False, False]


def test_flash_attention_declines_what_fa2_cannot_do():
    takes, q = FlashPrefix(unpaged_flash).takes_pieces, torch.zeros(1, 1, 192, dtype=torch.bfloat16)
    assert takes(q, 128) and not any([takes(q.float(), 128), takes(q, 200), takes(q, 12), takes(q.repeat(1, 1, 2), 8)])


@pytest.mark.parametrize("is_right", [True, False])
def test_the_autotuner_drops_a_form_that_is_wrong_only_in_an_earlier_piece(is_right, monkeypatch):
    def attend_piece(q, keys, rule, batch, piece, own=expanded.attend_piece):
        out, log_totals = own(q, keys, rule, batch, piece)
        return out if is_right or piece.causal else -out, log_totals

    monkeypatch.setattr(expanded, "attend_piece", attend_piece)
    monkeypatch.setattr(autotune.Autotuner, "_tune", lambda self, name, _, trial: [*self._agreeing(name, trial)][-1])
    kernels = kernels_with(SMALL)
    kernels.autotuner.is_open = True
    assert error(kernels, build_batch(MIXED[3:4], [], DEVICE)) < 2e-5
    assert len(kernels.fallbacks) == (not is_right)


def test_rows_stay_absorbed_unless_they_are_known_prompts_that_gain():
    def expands(start, count, **changes):
        batch = build_batch([RowInput(range(SLOTS), start, [0] * count)], [], HOST)
        return bool(plan(replace(batch, **changes), 8, Limits())[0].pieces)

    assert expands(0, 256) and expands(9000, 1024)
    assert not expands(0, 255) and not expands(9000, 1000)
    assert not expands(0, 1024, extents=(), causal_rows=()) and not expands(0, 1024, causal_rows=())


@pytest.mark.parametrize(("requests", "nodes"), [(1, 1), (1, 16), (64, 1), (64, 8)])
def test_decoding_takes_three_launches_that_fill_the_card(requests, nodes):
    rows = [RowInput(range(512), 8191, [0], [0] * (nodes - 1), [[9000]] * (nodes - 1))] * requests
    trace = traced(rows)
    programs = [torch.Size(given[-2]).numel() for kernel, given, _ in trace.calls if hasattr(kernel, "fn")]
    assert len(trace.launches()) == len(programs) == 3 and min(programs) >= 128
    assert len(traced(rows, "store_latents").launches()) == 1


def test_a_prompts_memory_does_not_grow_with_its_context():
    def allocations(length):
        trace = traced([RowInput(range(length // 16), length - 1024, [0] * 1024)])
        return {(made[0].shape, made[0].dtype) for name, _, made in trace.calls if "empty" in str(name)}

    assert allocations(262_144) == allocations(1024) and len(allocations(1024)) > 3


def test_each_kernel_compiles_without_spills():
    command = [sys.executable, "-m", "tests.support.latent"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    names = "_prepare_latents", "_attend_splits", "_merge_splits", "_expand", "_attend_piece", "_merge_piece"
    names += "_join_splits", "_merge_partials"
    assert {(name, to) for name, to, *_ in rows} == {(name, to) for name in names for to in ("sm_90", "sm_120")}
    assert [row for row in rows if int(row[2]) > SM120_SHARED_BYTES or int(row[4])] == []
