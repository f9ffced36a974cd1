"""Triton's kernels on a split latent cache, against the reference on a whole one."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from draftwood.kernels import check
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.graphs import Buffers
from draftwood.kernels.guard import Guard
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.models.layers.caches import AcceptedPaths
from draftwood.models.layers.sequence_split import SequenceSplit
from draftwood.models.layers.sharding import share
from draftwood.models.layers.split_cache import SplitLatentCache
from tests.kernels.cuda.test_latent import FP8, poisoned
from tests.support.engines import on_threads
from tests.support.latent import MIXED, SLOTS, SMALL, operands, traced_split
from tests.support.launches import DEVICE

PAGES, HEADS = 40, 5
# After those: a prompt too short to gather its context, and a request whose one page leaves other ranks nothing.
ROWS = [*MIXED, RowInput(range(22, 34), 180, [0] * 2), RowInput([6], 2, [0], [0], [[643]])]


def slots_on(rank, size):
    """Of the whole cache, in the order of that rank's."""
    pages = torch.arange(rank, PAGES, size)
    return (16 * pages[:, None] + torch.arange(16)).flatten()


def split_and_whole(size, batch, padded=None, *, dtype=torch.float32, cache_dtype=None, guards=None, **shapes):
    """The outputs and the pages after a commit: as the ranks have them between them, and as the reference has."""
    reference, count, given = ReferenceKernels(DEVICE, torch.float32), len(batch.tokens), padded or batch
    reference.activation_dtype = dtype
    made = operands(reference, len(given.tokens), heads=HEADS, cache_dtype=cache_dtype, **shapes)
    queries, entries, rule, whole, rotary = made
    rule = dataclasses.replace(rule, cache_scale=0.5)
    moves = AcceptedPaths(*torch.tensor([[640, 642, 0], [17, 66, -1]], dtype=torch.int32, device=DEVICE))

    def run(group):
        kernels, heads = TritonKernels(DEVICE, torch.float32), share(HEADS, group.rank, size)
        kernels.latent.limits, kernels.activation_dtype, kernels.cache_dtype = SMALL, dtype, dtype
        own = dataclasses.replace(rule, key_up=rule.key_up[heads].clone(), value_up=rule.value_up[heads].clone())
        (split := SequenceSplit(group, HEADS, 256)).resize(PAGES, ())
        cache = SplitLatentCache(kernels, own, whole.shape[1], cache_dtype is FP8, split)
        cache.allocate(PAGES, SLOTS - 16 * PAGES)
        slots = slots_on(group.rank, size)
        cache.entries[: len(slots)] = whole[slots]
        if guards is not None:
            guards.append(Guard(kernels).__enter__())
        out = cache.verify(given, queries[:, heads], entries, rotary)
        cache.commit(moves)
        return out, cache.entries[: len(slots)].float()

    outputs, caches = zip(*on_threads(size, run), strict=True)
    expected = reference.attend_latents(queries[:count], entries[:count], rule, whole, batch, rotary[:count])
    reference.move_latents(whole, moves.sources, moves.destinations)
    in_order = torch.cat([slots_on(rank, size) for rank in range(size)])
    return (torch.cat(outputs, dim=1), torch.cat(caches)), (expected, whole[in_order].float())


@pytest.mark.parametrize(("size", "cache_dtype"), [(2, None), (3, FP8), (4, None)], ids=str)
def test_trees_and_prompts_on_uneven_heads(size, cache_dtype):
    limit = 0.15 if cache_dtype is FP8 and DEVICE.type == "cuda" else 2e-5  # A GPU may round an entry the other way.
    found, expected = split_and_whole(size, build_batch(ROWS, [], DEVICE), cache_dtype=cache_dtype)
    assert max(map(check.error_of, found, expected)) < limit


def test_many_tokens_on_more_splits_than_a_step_of_the_join():
    rows = [RowInput([*range(39, 7, -1)] * 2, 1000, [], [0] * 34, [[640 + node] for node in range(34)])]
    assert max(map(check.error_of, *split_and_whole(2, build_batch(rows, [], DEVICE), rank=136))) < 2e-5


def test_partials_in_16_bits_keep_their_weights_and_pass_the_guard():
    batch, guards = build_batch([ROWS[0], *ROWS[-2:]], [], DEVICE), []
    assert max(map(check.error_of, *split_and_whole(2, batch, dtype=torch.float16, guards=guards))) < 3e-3
    for guard in guards:
        checked = {name for name, _ in guard.errors}
        assert checked == {"absorb_queries", "attend_partial", "merge_partials", "move_latents"}
        assert guard.kernels.fallbacks == []


@pytest.mark.parametrize("is_blank", [True, False])
def test_a_graphs_padding_reads_no_memory_that_was_not_written_and_yields_zeros(is_blank, monkeypatch):
    plain = build_batch([ROWS[0], *ROWS[-2:]], [], DEVICE)
    blanks = {"slots": np.full(12, -1), "prefix_lengths": np.full(12, 0), "paths": np.full((12, 3), -1)}
    blanks |= {"page_table": np.full((6, 14), 0), "row_starts": np.full(7, 0), "tokens": np.full(12, 0)}
    (buffers := Buffers(blanks, DEVICE)).fill({} if is_blank else {n: getattr(plain, n).cpu().numpy() for n in blanks})
    padded = replace(plain, **buffers.tensors, extents=(), causal_rows=(), host_pages=(), row_bound=4)
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    (found, _), (expected, _) = split_and_whole(3, plain, padded)
    count = 0 if is_blank else len(expected)
    assert check.error_of(found[:count], expected[:count]) < 2e-5 and not found[count:].any()


@pytest.mark.parametrize(("requests", "nodes"), [(1, 1), (1, 16), (64, 8)])
def test_decoding_takes_four_launches(requests, nodes):
    trace = traced_split([RowInput(range(512), 8191, [0], [0] * (nodes - 1), [[9000]] * (nodes - 1))] * requests)
    programs = [torch.Size(given[-2]).numel() for kernel, given, _ in trace.calls if hasattr(kernel, "fn")]
    assert len(trace.launches()) == len(programs) == 4 and min(programs) >= 64
