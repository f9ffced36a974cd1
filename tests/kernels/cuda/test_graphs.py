"""What the graphs record: no value read on the host, fixed buffers and collectives, and no write from padding."""

import random
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Masks
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Source, TokenTree
from draftwood.kernels.graphs import Graph
from draftwood.kernels.group import Group, LoneRank
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from draftwood.workers.target.runner import StepRunner
from tests.support.launches import BIG, DEVICE, Recording, Trace, decoding, full_size, graph_runner, graphs_of
from tests.support.trees import drafts_of, random_candidates

kinds = pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "kimi"])


def spec_of(model):
    return ModelSpec.read(Checkpoint.locate(model), "float32", "auto")


def tensors_of(model):
    held = (getattr(cache, "states", None) or cache.entries for cache in model.caches)
    names = "keys", "values", "matrices", "inputs"
    return [
        t
        for each in held
        for t in ([each] if torch.is_tensor(each) else (getattr(each, n) for n in names if hasattr(each, n)))
    ]


@pytest.mark.parametrize("name", BIG)
def test_every_rank_captures_on_meta_tensors_with_the_same_collectives(name):
    """A meta tensor has no values, so any reading of one on the host would raise."""
    groups, spec = [Recording(rank, 8) for rank in range(8)], full_size(name, 4)
    for group in groups:
        graph_runner(spec, "meta", group, rows=2, tree_size=16, sizes=(1, 32), taps=(2,) * (group.rank == 0))
    assert len(groups[0].calls) == 2 * (1 + 2 * 4 + 1)
    assert all(group.calls == groups[0].calls for group in groups)


@kinds
def test_different_trees_in_one_bucket_issue_the_same_operations_on_the_same_buffers(families, family):
    spec, traces = spec_of(families[family]), []
    with Trace():  # Only for speed.
        runner, _ = graph_runner(spec, "cpu", LoneRank(0, 2), rows=3, tree_size=12, sizes=(12,), taps=(1,))
    for lengths, sizes in ([5], [12]), ([16, 1, 40], [1, 7, 2]):
        drafts = drafts_of(random_candidates(random.Random(1), size) for size in sizes)
        plan = decoding(lengths, 4, spec.architecture.is_recurrent)
        with mock.patch.object(Graph, "replay", lambda graph: graph.outputs):
            runner.sample(runner.forward(plan, runner.follow(plan), drafts), None)
        with Trace() as trace:
            for graph in graphs_of(runner, 12):
                graph.function()
        traces.append(trace)  # Which keeps its tensors alive, so that no address is used twice.
    assert len(traces[0].triton()) > 20
    assert describe(traces[0]) == describe(traces[1])


def describe(trace):
    """A tensor that the trace made goes by when it was made, and any other by its address."""
    made, calls = {}, []

    def place(tensor):
        storage = tensor.untyped_storage().data_ptr()
        return made.get(storage, storage), tensor.storage_offset(), tensor.shape, tensor.stride()

    for function, arguments, results in trace.calls:
        calls.append((function, [place(each) if torch.is_tensor(each) else each for each in arguments]))
        read = {each.untyped_storage().data_ptr() for each in arguments if torch.is_tensor(each)}
        for result in filter(torch.is_tensor, results):
            if (storage := result.untyped_storage().data_ptr()) not in read:
                made.setdefault(storage, f"made by call {len(calls)}")
    return calls


@kinds
@pytest.mark.parametrize("has_prompt", [False, True])
def test_a_padded_step_leaves_what_an_eager_one_does_and_no_other_page(families, family, has_prompt):
    spec, recurrent = spec_of(families[family]), family == "qwen3_5_moe"
    graphed, model = graph_runner(spec, DEVICE, Group(), rows=3, tree_size=4, sizes=(12,), prompt=4, taps=(1,))
    assert not any(tensor.any() for tensor in tensors_of(model)), "capturing, which is all padding, wrote something"
    twin, _ = spec.load(kernels := ReferenceKernels(DEVICE, torch.float32), Group())
    eager = StepRunner(twin, kernels, Group(), RequestTable(3, 64), Allocate(12, 7 * recurrent), 12, (1,))
    for ours, theirs in zip(tensors_of(model), tensors_of(twin), strict=True):
        theirs.copy_(ours.normal_(std=0.3))
    before = [tensor.clone() for tensor in tensors_of(twin)]

    # The second child of the root and its child are accepted, across a page boundary.
    plan = decoding([15, 20, 18], 4, recurrent)
    rows, admissions = (
        [replace(plan.rows[0], masked=True, page_snapshot=4 if recurrent else None), plan.rows[1]],
        [*plan.admissions],
    )
    if has_prompt:
        rows.append(replace(plan.rows[2], chunk=(13, 17), snapshots=((16, 5),) * recurrent))
        admissions[2] = replace(admissions[2], cached=13)
    plan = replace(plan, rows=tuple(rows), admissions=tuple(admissions))
    drafts = drafts_of([TokenTree((7, 1, 2, 2), (-1, 0, 0, 2), (Source.MODEL,) * 4)])
    masks = Masks(0, 0, (b"\4" + bytes(35),), ((0, 0, 0, -1), (), ()))
    with mock.patch.object(StepRunner, "_forward", side_effect=AssertionError("it launched kernels one by one")):
        verdict = graphed.verify(plan, drafts, masks)
    expected = eager.verify(plan, drafts, masks)
    assert verdict.news.tolist() == expected.news.tolist() and verdict.nodes.tolist() == [0, 2, 3, 4]
    torch.testing.assert_close(verdict.hidden, expected.hidden, atol=1e-4, rtol=1e-4)
    for ours, theirs, old in zip(tensors_of(model), tensors_of(twin), before, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        assert torch.equal(ours[theirs == old], old[theirs == old])


def test_a_graph_can_be_recorded_inside_the_warm_up_of_another():
    """As the autotuner does."""
    gpu, inner = torch.device("cuda"), []

    def outer():
        if not inner:
            inner.append(Graph(lambda: ["inner"], gpu))
        return ["outer"]

    with mock.patch("torch.cuda.CUDAGraph"), mock.patch("torch.cuda.graph"):
        assert (Graph(outer, gpu).outputs, inner[0].outputs) == (["outer"], ["inner"])
