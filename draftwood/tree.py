"""Token trees, and the pure functions that walk, merge, prune and select them."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum


class Source(IntEnum):
    """Who proposed a token first."""

    TARGET = 0
    MODEL = 1
    NGRAM = 2
    FORCED = 3


@dataclass(frozen=True, slots=True)
class TokenTree:
    """Node 0 is the root: a request's newest token, with parent -1. Parents precede their children."""

    tokens: tuple[int, ...]
    parents: tuple[int, ...]
    sources: tuple[int, ...]

    def __post_init__(self) -> None:
        assert len(self.tokens) == len(self.parents) == len(self.sources)
        assert self.parents[0] == -1
        assert all(0 <= self.parents[node] < node for node in range(1, len(self)))
        assert len(set(zip(self.parents, self.tokens, strict=True))) == len(self), "siblings carry the same token"

    def __len__(self) -> int:
        return len(self.tokens)

    @staticmethod
    def root(token: int) -> "TokenTree":
        return TokenTree((token,), (-1,), (Source.TARGET,))

    def paths(self) -> list[tuple[int, ...]]:
        """For each node, the nodes below the root that lead to it, itself last. A path's length is its depth."""
        return self._lineages(range(len(self)))

    def branches(self) -> list[tuple[int, ...]]:
        """`paths`, with each node as its token."""
        return self._lineages(self.tokens)

    def _lineages(self, labels: Sequence[int]) -> list[tuple[int, ...]]:
        lineages: list[tuple[int, ...]] = [()]
        for node in range(1, len(self)):
            lineages.append((*lineages[self.parents[node]], labels[node]))
        return lineages

    def take(self, nodes: Sequence[int]) -> "TokenTree":
        """The tree of these nodes, in this order, which must put each after its parent."""
        if list(nodes) == list(range(len(self))):
            return self
        renumbered = {-1: -1} | {node: index for index, node in enumerate(nodes)}
        return TokenTree(
            tuple(self.tokens[node] for node in nodes),
            tuple(renumbered[self.parents[node]] for node in nodes),
            tuple(self.sources[node] for node in nodes),
        )


def walk(tree: TokenTree, target_tokens: Sequence[int]) -> list[int]:
    """The accepted path, root first: descend while a child carries the token that the target drew at its parent."""
    path = [0]
    for node in range(1, len(tree)):
        if tree.parents[node] == path[-1] and tree.tokens[node] == target_tokens[path[-1]]:
            path.append(node)
    return path


@dataclass(frozen=True, slots=True)
class Candidates:
    """A tree with each node's estimated chance of being accepted, which never exceeds its parent's."""

    tree: TokenTree
    worths: tuple[float, ...]

    @staticmethod
    def root(token: int) -> "Candidates":
        return Candidates(TokenTree.root(token), (1.0,))

    @staticmethod
    def chain(root: int, tokens: Sequence[int], worths: Sequence[float], source: Source) -> "Candidates":
        tree = TokenTree((root, *tokens), tuple(range(-1, len(tokens))), (Source.TARGET, *[source] * len(tokens)))
        return Candidates(tree, (1.0, *worths))


def merge(root: int, proposals: Iterable[Candidates]) -> Candidates:
    """The union of trees that grow from one root. A shared node keeps its best worth, and that proposal's source."""
    nodes = {(-1, root): 0}  # (parent, token) -> node
    best: list[tuple[float, int]] = [(1.0, Source.TARGET)]
    for proposal in proposals:
        tree = proposal.tree
        assert tree.tokens[0] == root
        merged = [0]
        for node in range(1, len(tree)):
            index = nodes.setdefault((merged[tree.parents[node]], tree.tokens[node]), len(nodes))
            offer = (proposal.worths[node], tree.sources[node])
            if index == len(best):
                best.append(offer)
            else:
                best[index] = max(best[index], offer)
            merged.append(index)
    parents, tokens = zip(*nodes, strict=True)
    worths, sources = zip(*best, strict=True)
    return Candidates(TokenTree(tokens, parents, sources), worths)


def prune(candidates: Candidates, keep: Callable[[int], bool]) -> Candidates:
    """Drop each node that `keep` rejects, with everything below it. The root stays."""
    tree = candidates.tree
    kept = {0: 1.0}
    for node in range(1, len(tree)):
        if tree.parents[node] in kept and keep(node):
            kept[node] = candidates.worths[node]
    return Candidates(tree.take(list(kept)), tuple(kept.values()))


def select(rows: Sequence[Candidates], budget: int, row_budget: int) -> list[TokenTree]:
    """Keep the `budget` worthiest nodes of a batch, at most `row_budget` in a row. Roots are free."""
    children: list[list[list[int]]] = []
    for candidates in rows:
        children.append([[] for _ in candidates.worths])
        for node in range(1, len(candidates.tree)):
            children[-1][candidates.tree.parents[node]].append(node)

    frontier = [(-rows[row].worths[node], node, row) for row in range(len(rows)) for node in children[row][0]]
    heapq.heapify(frontier)
    chosen = [[0] for _ in rows]
    while frontier and budget > 0:
        _, node, row = heapq.heappop(frontier)
        if len(chosen[row]) <= row_budget:
            chosen[row].append(node)
            budget -= 1
            for child in children[row][node]:
                heapq.heappush(frontier, (-rows[row].worths[child], child, row))
    return [candidates.tree.take(nodes) for candidates, nodes in zip(rows, chosen, strict=True)]
