"""Best-first trees that grow a depth with each pass of a drafter, in tensors of fixed shapes."""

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

# Runs nodes at a level through the model, and gives their logits. It takes their tokens, their parents' places in the
# pass before, and their paths.
Expand = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Level(NamedTuple):
    """The candidates at one depth, best first. All are [rows, nodes]."""

    tokens: Tensor
    logs: Tensor  # The log probability of the whole path, or -inf where there is no node.
    parents: Tensor  # Places in the level above.


def grow(
    search: Search, inputs: Tensors, ranker: Ranker, logits: Tensor, paths: Tensor, expand: Expand, scratch: int
) -> Tensor:
    """From the roots' logits and paths. Nodes take scratch slots from `scratch` on."""
    levels: list[Level] = []
    rows, branches = torch.arange(len(logits), device=logits.device)[:, None], None
    for level in range(search.depth):
        tokens, logs = ranker.rank(search, inputs, logits, range(level, level + 1), branches, search.width)
        _, fan, k = logs.shape
        logs = (logs + levels[-1].logs[:, :fan, None] if levels else logs).flatten(1)
        logs, picks = logs.masked_fill_(inputs["depths"][:, None] <= level, -torch.inf).topk(min(search.nodes, fan * k))
        levels.append(Level(tokens.flatten(1).gather(1, picks), logs, picks // k))
        count = min(search.width, logs.shape[1]) if level + 1 < search.depth else 0
        if not (count := search.fan([each.logs for each in levels], count) if search.fan and count else count):
            break
        parents = torch.add(levels[-1].parents[:, :count], rows, alpha=fan).flatten()
        tokens = levels[-1].tokens[:, :count].flatten().contiguous()
        own = torch.arange(scratch, scratch := scratch + len(tokens), dtype=torch.int32, device=tokens.device)
        paths = torch.cat([paths[parents], own[:, None]], dim=1)
        if search.penalizes:
            branches = tokens[:, None] if branches is None else torch.cat([branches[parents], tokens[:, None]], dim=1)
        logits = expand(level + 1, tokens, parents, paths)
    return best_nodes(levels, search.nodes)


def best_nodes(levels: Sequence[Level], count: int) -> Tensor:
    """[rows, 4, nodes] int32: the likeliest nodes' tokens, parents, depths and the bits of their scores, best first."""
    fields, above, start = [], 0, 0  # Where the level above and this one begin.
    for depth, level in enumerate(levels, 1):
        parents = (level.parents + above).int()
        fields.append(torch.stack([level.tokens, parents, torch.full_like(parents, depth)], dim=1))
        above, start = start, start + parents.shape[1]
    # On a tie a parent stays ahead of its child.
    logs, order = torch.cat([level.logs for level in levels], dim=1).sort(dim=1, descending=True, stable=True)
    tokens, parents, depths = torch.cat(fields, dim=2).gather(2, order[:, None, :count].expand(-1, 3, -1)).unbind(1)
    parents = order.argsort(dim=1).gather(1, parents.long()).int()
    return torch.stack([tokens, parents, depths, logs[:, :count].exp().view(torch.int32)], dim=1)


def unpack_trees(packed: NDArray, limits: NDArray) -> Drafts:
    """At most so many of each row's nodes."""
    scores = packed[:, 3].view(np.float32)
    rows, nodes = ((scores > 0) & (np.arange(packed.shape[2]) < limits[:, None])).nonzero()
    tokens, parents, depths, bits = packed[rows, :, nodes].T
    parents = np.where(depths > 1, np.arange(len(rows)) - nodes + parents, -1)
    return Drafts.of(rows, tokens, parents, depths, Source.MODEL, bits.view(np.float32))
