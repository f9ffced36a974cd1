"""Best-first trees that grow a depth with each pass of a drafter, in tensors of fixed shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.drafts import Drafts
from draftwood.core.tree import Source
from draftwood.drafters.trees.ranking import Ranker, Search
from draftwood.kernels.layout import Tensors

_PLACE_BITS = 20

# Gives the logits of nodes at a level, from their tokens and their parents' places in the call before.
Expand = Callable[[int, Tensor, Tensor], Tensor]


class Level(NamedTuple):
    """The candidates at one depth, best first. All are [rows, nodes]."""

    tokens: Tensor
    logs: Tensor  # The log probability of the whole path, or -inf where there is no node.
    parents: Tensor  # Places in the level above.


def grow(search: Search, inputs: Tensors, ranker: Ranker, logits: Tensor, expand: Expand) -> list[Tensor]:
    """From the roots' logits."""
    levels: list[Level] = []
    rows, branches = torch.arange(len(logits), device=logits.device)[:, None], None
    by_node = functools.cache(functools.partial(ranker.by_node, search, inputs))
    is_too_deep = inputs["depths"][:, None] <= torch.arange(search.depth, device=logits.device)
    for level in range(search.depth):
        fan = len(logits) // len(rows)
        tokens, logs = ranker.rank(search, by_node(fan), logits, range(level, level + 1), branches, search.width)
        k = logs.shape[2]
        logs = (logs + levels[-1].logs[:, :fan, None] if levels else logs).flatten(1)
        logs, picks = logs.masked_fill_(is_too_deep[:, level, None], -torch.inf).topk(min(search.nodes, fan * k))
        levels.append(Level(tokens.flatten(1).gather(1, picks), logs, picks // k))
        count = min(search.width, logs.shape[1]) if level + 1 < search.depth else 0
        if not (count := search.fan([each.logs for each in levels], count) if search.fan and count else count):
            break
        parents = torch.add(levels[-1].parents[:, :count], rows, alpha=fan).flatten()
        tokens = levels[-1].tokens[:, :count].flatten().contiguous()
        if search.penalizes:
            branches = tokens[:, None] if branches is None else torch.cat([branches[parents], tokens[:, None]], dim=1)
        logits = expand(level + 1, tokens, parents)
    return best_nodes(levels, search.nodes)


def best_nodes(levels: Sequence[Level], count: int) -> list[Tensor]:
    """The likeliest nodes of all levels, best first, as the tensors [rows, nodes] that `unpack_trees` takes."""
    # On a tie a parent stays ahead of its child.
    logs, order = torch.cat([level.logs for level in levels], dim=1).sort(dim=1, descending=True, stable=True)
    order, tokens = order[:, :count], torch.cat([level.tokens for level in levels], dim=1)
    parents = torch.cat([torch.add(level.parents, depth << _PLACE_BITS) for depth, level in enumerate(levels)], dim=1)
    return [logs[:, :count], tokens.gather(1, order), parents.gather(1, order)]


def unpack_trees(logs: NDArray, tokens: NDArray, parents: NDArray, limits: NDArray) -> Drafts:
    """At most so many of each row's nodes. Each names its level, and its parent's place in the level above."""
    rows, nodes = ((logs > -np.inf) & (np.arange(logs.shape[1]) < limits[:, None])).nonzero()
    codes = parents[rows, nodes]
    levels = rows << 12 | codes >> _PLACE_BITS
    # A level's nodes are still in their own order, so its n-th here is the one at place n.
    by_level = levels.argsort(kind="stable")
    above = by_level.take(levels[by_level].searchsorted(levels - 1) + (codes & (1 << _PLACE_BITS) - 1), mode="clip")
    depths = (codes >> _PLACE_BITS) + 1
    return Drafts.of(
        rows, tokens[rows, nodes], np.where(depths > 1, above, -1), depths, Source.MODEL, np.exp(logs[rows, nodes])
    )
