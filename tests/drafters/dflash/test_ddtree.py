import itertools
import math
import random

import numpy as np
import pytest
import torch

from draftwood import build_ddtree_tree_from_topk
from draftwood.drafters.dflash.beams import Beams
from draftwood.drafters.trees.growth import unpack_trees
from tests.support.trees import tree_of

CHANCES = [[0.6, 0.3, 0.1], [0.7, 0.2, 0.1], [0.55, 0.4, 0.05]]
IDS = [[10, 11, 12], [20, 21, 22], [30, 31, 32]]


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, list])
def test_a_worked_example(wrap):
    tree = build_ddtree_tree_from_topk(wrap(np.log(CHANCES).tolist()), wrap(IDS), 8)
    assert tree.token_ids == (10, 20, 11, 30, 20, 31, 21, 30)
    assert tree.depths == (1, 2, 1, 3, 2, 3, 2, 3)
    assert tree.parents == (-1, 0, 1, 0, 2, 3, 2, 1, 5)
    assert np.exp(tree.log_probs) == pytest.approx([0.6, 0.42, 0.3, 0.231, 0.21, 0.168, 0.12, 0.1155])


def test_it_equals_exhaustive_enumeration():
    for seed in range(300):
        rng = random.Random(seed)
        depth, k, budget = rng.randrange(5), rng.randint(1, 4), rng.randint(-1, 60)
        # Ties, or none.
        values = [0.0, -0.5, -1.0, -math.inf] if seed % 2 else [-rng.expovariate(1) for _ in range(20)]
        logs = [sorted(rng.choices(values, k=k), reverse=True) for _ in range(depth)]
        ids = [rng.sample(range(99), k) for _ in range(depth)]
        paths = [path for size in range(1, depth + 1) for path in itertools.product(range(k), repeat=size)]
        costs = sorted((-sum(logs[level][rank] for level, rank in enumerate(path)), path) for path in paths)
        best = [(), *(path for cost, path in costs[: max(budget, 0)] if cost < math.inf)]

        tree = build_ddtree_tree_from_topk(logs, ids, budget)
        assert tree.token_ids == tuple(ids[len(path) - 1][path[-1]] for path in best[1:])
        assert tree.parents == (-1, *(best.index(path[:-1]) for path in best[1:]))
        assert tree.depths == tuple(map(len, best[1:]))


@pytest.mark.parametrize(
    ("logs", "ids", "message"),
    [
        (IDS, np.log(CHANCES), "come first"),
        (CHANCES, IDS, "log-probabilities"),
        ([[-2.0, -1.0]], [[1, 2]], "greatest down"),
        ([[math.nan]], [[1]], "log-probabilities"),
        ([-1.0], [1], "same shape"),
        ([[-1.0]], [[1, 2]], "same shape"),
    ],
)
def test_other_input_is_refused(logs, ids, message):
    with pytest.raises(ValueError, match=message):
        build_ddtree_tree_from_topk(logs, ids, 4)


@pytest.mark.parametrize("seed", range(40))
def test_the_beam_search_of_a_batch_finds_the_same_trees(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    depth, k, budget = rng.randint(1, 15), rng.randint(1, 9), rng.randint(9, 60)
    logs, ids = (rng.choice([1, 9]) * torch.randn(3, depth, 30, generator=generator)).log_softmax(2).topk(k)
    drafts = unpack_trees(*(each.numpy() for each in Beams().best_tree(ids.int(), logs, budget)), np.full(3, budget))
    for row in range(3):
        found, expected = tree_of(drafts, row), build_ddtree_tree_from_topk(logs[row], ids[row], budget)
        assert (found.tree.tokens[1:], found.tree.parents) == (expected.token_ids, expected.parents)
        assert found.accept_probs[1:] == pytest.approx(np.exp(expected.log_probs), rel=1e-4)
