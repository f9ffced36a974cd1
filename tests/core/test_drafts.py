"""The operations on whole batches, against each tree's texts as Python objects."""

import random

import numpy as np
import pytest

from draftwood.core.drafts import Drafts, concatenate, merge, rank, select
from tests.support.trees import branches, drafts_of, paths, random_candidates, scores_by_text, tree_of

pytestmark = pytest.mark.parametrize("seed", range(25))


def random_batch(rng, rows=4, **shape):
    return drafts_of(random_candidates(rng, rng.randint(1, 14), **shape) for _ in range(rows))


def texts(drafts):
    """The score of each row and text."""
    trees = drafts.candidates(dict.fromkeys(drafts.rows.tolist(), 0))
    found = {(row, text): score for row in trees for text, score in scores_by_text(trees[row]).items() if text}
    assert len(found) == len(drafts) and sorted(len(text) for _, text in found) == sorted(drafts.depths)
    return found


@pytest.mark.parametrize("rows", [1, 200])
def test_merge_is_the_union_with_the_best_scores(seed, rows):
    rng = random.Random(seed)
    parts = [random_batch(rng, rows, vocab_size=3) for _ in range(3)]
    for source, part in enumerate(parts, 1):
        part.sources[:] = source
    found, merged = [*map(texts, parts)], merge(concatenate(parts))
    assert texts(merged) == {key: max(part.get(key, 0) for part in found) for each in found for key in each}
    assert all(score in parts[source - 1].scores for score, source in zip(merged.scores, merged.sources, strict=True))


def test_prune_drops_whole_subtrees(seed):
    drafts = random_batch(random.Random(seed))
    assert texts(drafts.prune(drafts.tokens != 3)) == {key: p for key, p in texts(drafts).items() if 3 not in key[1]}


def test_select_equals_sorting_all_nodes(seed):
    rng = random.Random(seed)
    drafts, budget, row_budget = (
        merge(concatenate([random_batch(rng), random_batch(rng)])),
        rng.randint(0, 25),
        rng.randint(1, 8),
    )
    ordered = sorted(texts(drafts), key=texts(drafts).get, reverse=True)
    allowed = {key for row in range(4) for key in [key for key in ordered if key[0] == row][:row_budget]}
    chosen = select(drafts, rank(drafts, row_budget), budget)
    assert {*texts(chosen)} == {*[key for key in ordered if key in allowed][:budget]}
    assert sorted(chosen.rows) == [*chosen.rows]


def test_equal_scores_never_part_a_node_from_its_parent(seed):
    rng = random.Random(seed)
    drafts = (drafts := random_batch(rng)).with_scores(np.ones(len(drafts)))
    assert texts(select(drafts, rank(drafts, rng.randint(1, 8)), rng.randint(0, 20))).keys() <= texts(drafts).keys()


def test_lineages_and_sums_follow_the_paths(seed):
    rng = random.Random(seed)
    tree = random_candidates(rng, rng.randint(2, 40), vocab_size=1 + seed % 2).tree
    drafts = drafts_of([tree])
    assert [tuple(node + 1 for node in row if node >= 0) for row in drafts.lineages().tolist()] == paths(tree)[1:]
    assert drafts.sum_paths(drafts.tokens + 1).tolist() == [sum(text) + len(text) for text in branches(tree)[1:]]


def test_trees_survive_packing(seed):
    trees = [random_candidates(rng := random.Random(seed), 1).tree, *(random_candidates(rng, 9).tree for _ in "ab")]
    unpacked = Drafts.unpack(drafts_of(trees).pack())
    assert [tree_of(unpacked, row).tree for row in range(3)] == trees
