"""The drafter's trees as the one tensor that crosses the link."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from draftwood.tree import TokenTree


def pack_trees(trees: Mapping[int, TokenTree]) -> Tensor:
    """int32 [nodes, 4] of (row, parent, token, source). Roots are left out: the ranks know them."""
    nodes = [
        (row, tree.parents[node], tree.tokens[node], tree.sources[node])
        for row, tree in trees.items()
        for node in range(1, len(tree))
    ]
    return torch.from_numpy(np.array(nodes, np.int32).reshape(-1, 4))


def unpack_trees(packed: Tensor, roots: Sequence[TokenTree | None]) -> tuple[TokenTree | None, ...]:
    """Hang the nodes below each row's bare root."""
    nodes = [[(-1, root.tokens[0], root.sources[0])] if root else [] for root in roots]
    for row, parent, token, source in packed.tolist():
        nodes[row].append((parent, token, source))
    columns = [tuple(zip(*row, strict=True)) for row in nodes]
    return tuple(TokenTree(row[1], row[0], row[2]) if row else None for row in columns)
