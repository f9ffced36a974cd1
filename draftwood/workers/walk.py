"""The acceptance rule: from the root, descend to the child that carries the target's token, while there is one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftwood.drafters.base import RequestView
from draftwood.kernels.layout import Batch, slot_of, upload
from draftwood.models.caches import AcceptedPaths
from draftwood.tree import TokenTree


@dataclass(frozen=True, slots=True)
class Forest:
    """The trees of a pass, with nodes numbered in the order of `Batch.outputs`."""

    parents: Tensor  # [nodes]; a root is its own parent
    paths: Tensor  # [nodes, depth], the nodes from below the root to each one, padded with -1
    homes: Tensor  # [nodes] int32, the slot that a node's position has in its request's pages


def build_forest(rows: Sequence[tuple[RequestView, TokenTree]], device: torch.device) -> Forest:
    parents: list[int] = []
    paths: list[list[int]] = []
    homes: list[int] = []
    for request, tree in rows:
        first = len(parents)
        parents += [first + max(parent, 0) for parent in tree.parents]
        for path in tree.paths():
            paths.append([first + node for node in path])
            homes.append(slot_of(request.pages, len(request.tokens) - 1 + len(path)))
    depth = max(map(len, paths))
    padded = [path + [-1] * (depth - len(path)) for path in paths]
    return Forest(upload(parents, np.int64, device), upload(padded, np.int64, device), upload(homes, np.int32, device))


def walk(batch: Batch, forest: Forest, target_tokens: Tensor) -> AcceptedPaths:
    """Siblings differ, so the nodes whose whole path carries the target's tokens are one chain in each tree."""
    carries = batch.tokens[batch.outputs] == target_tokens[forest.parents]
    accepted = (carries[forest.paths] | (forest.paths < 0)).all(dim=1)
    sources = batch.slots[batch.outputs]
    return AcceptedPaths(accepted, sources, torch.where(accepted, forest.homes, sources))
