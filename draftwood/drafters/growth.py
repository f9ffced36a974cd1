"""Best-first trees that grow a depth with each pass of a drafter."""

import heapq
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from draftwood.drafters.ranking import Ranker
from draftwood.messages import Budget, RequestView
from draftwood.tree import Candidates, Source, TokenTree


class Growth:
    """One row's tree. Every node that was ever scored stays a candidate."""

    def __init__(self, request: RequestView, depth: int) -> None:
        self.request, self.depth = request, depth
        self.tokens, self.parents, self.worths = [request.tokens[-1]], [-1], [1.0]
        self.paths: dict[int, tuple[int, ...]] = {0: ()}  # Scratch slots, for the nodes that went through the model.
        self.frontier = [0]
        self._first_new = 1

    def advance(self, budget: Budget, width: int, slots: Iterator[int]) -> bool:
        """Choose which of the newest nodes to expand: those whose children could still make the final tree."""
        ranked = heapq.nlargest(budget.row_nodes - 1, range(1, len(self.worths)), key=self.worths.__getitem__)
        # A pass costs more than a slot in the tree does, so a node has to clear a higher bar to earn one.
        worthy = [node for node in ranked if node >= self._first_new and self.worths[node] >= 2 * budget.min_worth]
        self.frontier, self._first_new = worthy[:width], len(self.tokens)
        for node in self.frontier:
            self.paths[node] = (*self.paths[self.parents[node]], next(slots))
        return bool(self.frontier)

    def branch(self, node: int) -> tuple[int, ...]:
        return (*self.branch(self.parents[node]), self.tokens[node]) if node else ()

    def candidates(self) -> Candidates:
        sources = (Source.TARGET, *[Source.MODEL] * (len(self.tokens) - 1))
        return Candidates(TokenTree(tuple(self.tokens), tuple(self.parents), sources), tuple(self.worths))


def add_children(trees: Sequence[Growth], logits: Tensor, ranker: Ranker, depth: int, width: int) -> None:
    """`logits` has a row for each frontier node."""
    nodes = [(tree, node) for tree in trees for node in tree.frontier]
    rows = [(tree.request, [tree.branch(node) for node in tree.frontier]) for tree in trees]
    positions = [len(tree.request.tokens) - 1 + depth for tree, _ in nodes]
    for (tree, parent), (tokens, logs) in zip(nodes, ranker.rank(logits, rows, positions, width), strict=True):
        tree.tokens += tokens
        tree.parents += [parent] * len(tokens)
        tree.worths += [tree.worths[parent] * math.exp(log) for log in logs]
