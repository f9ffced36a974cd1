import random

import numpy as np
import pytest
import torch

from draftwood.core.drafts import NO_DRAFTS
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Admission, Masks, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.group import Group, LoneRank
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from draftwood.workers.target.runner import StepRunner
from tests.support.models.checkpoints import FAMILIES, oracle, oracle_greedy, oracle_logits, random_prompts
from tests.support.trees import branches, drafts_of, paths, random_candidates

ONE_TOKEN = tuple((1 << token).to_bytes(36, "little") for token in range(6))  # Masks that force a draw.
EVERYTHING = Sampling(1, 0.7, 5, 0.9, 0.1, 1.2, 0.3, 0.3, ((4, 1.0),), 9, (2,), 3)


def open_runner(model, device="cpu", group=None, taps=()):
    kernels, spec, group = (
        choose_kernels(torch.device(device), torch.float32, 2, "auto"),
        ModelSpec.read(Checkpoint.locate(model), "float32", "auto"),
        group or Group(),
    )
    shard, _ = spec.load(kernels, group)
    return StepRunner(
        shard, kernels, group, RequestTable(4, 128), Allocate(16, 6 * spec.architecture.is_recurrent), 60, taps
    ), shard


def admit(prompts, sampling):
    return tuple(Admission(n, tuple(prompt), 2, 128, sampling, 0, (0, n + 1)) for n, prompt in enumerate(prompts))


def mixed_step(model, device, group):
    """An unfinished prompt, a bare root and two trees."""
    (runner, _), rng, prompts = (
        open_runner(model, device, group, (0, 2)),
        random.Random(0),
        random_prompts([20, 3, 16, 21]),
    )
    rows = [Row(n, 0, (n, 7 - n), (0, len(text) - 5 * (n == 0)), 8, masked=n > 1) for n, text in enumerate(prompts)]
    trees = [random_candidates(rng, size).tree for size in (1, 1, 19, 12)]
    plan = StepPlan(0, 0, tuple(rows), admit(prompts, EVERYTHING))
    return runner, runner.forward(plan, runner.follow(plan), drafts_of(trees)), zip(prompts[1:], trees[1:], strict=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_nodes_logits_equal_those_of_its_path_alone(families, family):
    _, forward, rows = mixed_step(families[family], "cpu", Group())
    expected = [oracle_logits(families[family], text, [*path, 0])[-1] for text, tree in rows for path in branches(tree)]
    torch.testing.assert_close(forward.logits, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("group", [Group(), LoneRank(0, 2)], ids=["tp1", "tp2"])
def test_a_whole_step_is_launched_on_meta_tensors(families, family, group, monkeypatch):
    """A meta tensor has no values, so any reading of one on the host would raise."""
    monkeypatch.setattr("draftwood.kernels.moments.start_copies", list)
    runner, forward, _ = mixed_step(families[family], "meta", group)
    step = runner.sample(forward, Masks(0, 0, (bytes(36),), ((), (), (0,) * 19, (0, -1) * 6)))
    assert [(each.is_meta, *each.shape) for each in step.copies] == [(True, 32), (True, 32), *[(True, 32, 3)] * 2]
    assert step.hidden.shape[:2] == (15 + 3 + 16 + 21 + 29, 2)


@pytest.mark.parametrize("seed", range(20))
def test_the_walk_follows_the_target_as_far_as_each_tree_goes(tiny, seed):
    (runner, _), rng, prompts = open_runner(tiny), random.Random(seed), random_prompts([2, 15, 16])
    trees = [random_candidates(rng, rng.choice([1, 9, 20]), vocab_size=2).tree for _ in prompts]
    targets = [rng.choices(range(2), k=len(tree)) for tree in trees]
    rows = tuple(Row(n, 0, (n, n + 4, n + 8), (0, len(text)), 20, masked=True) for n, text in enumerate(prompts))
    plan = StepPlan(0, 0, rows, admit(prompts, Sampling()))
    verdict = runner.verify(plan, drafts_of(trees), Masks(0, 0, ONE_TOKEN, tuple(map(tuple, targets))))
    expected = []
    for tree, own in zip(trees, targets, strict=True):
        drawn, run = dict(zip(branches(tree), own, strict=True)), ()
        while run in drawn:
            run += (drawn[run],)
        expected.append(run)
    assert [run.tokens for run in verdict.runs(3, runner.requests)] == expected

    # The next step finds its tokens, its positions and the accepted drafts' cache entries on the device.
    after = runner.verify(StepPlan(0, 1, tuple(map(Row, range(3)))), NO_DRAFTS)
    assert after.news[2].tolist() == [
        oracle_greedy(tiny, [*text, *run], 1)[0] for text, run in zip(prompts, expected, strict=True)
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "kimi"])
def test_steps_without_drafts_are_launched_before_any_is_read(families, family):
    (runner, _), prompts = open_runner(families[family]), random_prompts([14, 3])
    rows = tuple(Row(n, 0, (n, n + 4), (0, len(text))) for n, text in enumerate(prompts))
    plans = [StepPlan(0, 0, rows, admit(prompts, Sampling())), *[StepPlan(0, 1, (Row(0), Row(1)))] * 5]
    steps = [runner.sample(runner.forward(plan, runner.follow(plan), NO_DRAFTS), None) for plan in plans]
    answers = np.array([runner.read(step).news[2] for step in steps]).T
    assert answers.tolist() == [oracle_greedy(families[family], text, 6) for text in prompts]


@pytest.mark.parametrize("seed", range(6))
def test_the_state_after_a_commit_and_each_snapshot_equal_transformers(families, seed):
    model, rng = families["qwen3_5_moe"], random.Random(seed)
    (runner, shard), tree = open_runner(model), random_candidates(rng, 25, 0).tree
    (prompt, other), path = (
        random_prompts([rng.choice([15, 79]), 2], seed),
        rng.choice(sorted(paths(tree), key=len)[-6:]),
    )
    text, early, late = [*prompt, *(tree.tokens[node] for node in path)], len(prompt) // 2, len(prompt) + 1
    targets = dict(zip((0, *path), (tree.tokens[node] for node in path), strict=False))
    rows = (
        Row(0, 0, tuple(range(8)), (0, len(prompt)), 8, True, snapshots=((early, 3),), page_snapshot=4),
        Row(1, 0, (8, 9), (0, 2), 8, True, page_snapshot=5),  # It does not get that far.
    )
    masks = Masks(0, 0, ONE_TOKEN, (tuple(targets.get(node, 5) for node in range(25)), (5,) * 25))
    runner.verify(StepPlan(0, 0, rows, admit([prompt, other], Sampling())), drafts_of([tree, tree]), masks)
    for state, length in (1, len(text)), (3, early), (4, late):
        with torch.no_grad():
            expected = oracle(model)(torch.tensor([text[:length]]), use_cache=True).past_key_values
        for layer in 0, 2:
            found = shard.caches[layer].states
            torch.testing.assert_close(found.matrices[state], expected.get_recurrent_state(layer, state_idx=0)[0])
            inputs = expected.layers[layer].conv_states[0][0]
            torch.testing.assert_close(found.inputs[state], inputs.T[-3:], atol=1e-4, rtol=1e-4)
            assert not found.matrices[[0, 5]].any()
