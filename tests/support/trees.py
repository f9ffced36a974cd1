"""Trees as Python objects, with the plainest versions of what `Drafts` does to them."""

import random

import numpy as np

from draftwood.core.drafts import Drafts
from draftwood.core.tree import Candidates, Source, TokenTree
from draftwood.kernels.layout import RowInput


def paths(tree):
    """For each node, the nodes below the root that lead to it, itself last."""
    found = [()]
    for node in range(1, len(tree)):
        found.append((*found[tree.parents[node]], node))
    return found


def branches(tree):
    return [tuple(tree.tokens[node] for node in path) for path in paths(tree)]


def scores_by_text(candidates):
    return dict(zip(branches(candidates.tree), candidates.accept_probs, strict=True))


def tree_of(drafts, row=0, root=0):
    return drafts.candidates({row: root})[row]


def drafts_of(trees):
    """From a tree or candidates for each row."""
    scored = (each if isinstance(each, Candidates) else Candidates(each, (1.0,) * len(each)) for each in trees)
    return Drafts.from_candidates(enumerate(scored))


def chain(tokens, scores, source=Source.MODEL, row=0):
    steps = np.arange(len(tokens))
    return Drafts.of(row, np.array(tokens, int), steps - 1, steps + 1, source, scores)


def random_candidates(rng, size, root=0, vocab_size=5):
    tokens, parents, accept_probs = [root], [-1], [1.0]
    while len(tokens) < size:
        parent, token = rng.randrange(len(tokens)), rng.randrange(vocab_size)
        if (parent, token) not in zip(parents, tokens, strict=True):
            tokens.append(token)
            parents.append(parent)
            accept_probs.append(accept_probs[parent] * rng.uniform(0.1, 0.99))
    return Candidates(
        TokenTree(tuple(tokens), tuple(parents), (Source.TARGET, *[Source.MODEL] * (size - 1))), tuple(accept_probs)
    )


def ragged_rows(seed, num_pages):
    """Three rows on scattered pages, which begin and end on either side of page boundaries, and their trees."""
    rng = random.Random(seed)
    pages, scratch, rows, trees = rng.sample(range(num_pages), 12), num_pages * 16 - 1, [], []
    starts = [0, [1, 15, 16, 17][seed % 4], rng.choice([31, 32, 45])]
    for start, count, size in zip(starts, rng.sample([1, 2, 17], 3), rng.sample([1, 4, 19], 3), strict=True):
        trees.append(random_candidates(rng, size).tree)
        slots = [[scratch + node for node in path] for path in paths(trees[-1])[1:]]
        rows.append(RowInput([pages.pop() for _ in range(4)], start, [0] * count, trees[-1].tokens[1:], slots))
        scratch += len(slots)
    return rows, trees
