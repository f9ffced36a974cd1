"""A batch of token trees as a few arrays, and the operations that merge, prune and select whole batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwood.core.tree import Candidates, Source, TokenTree

Ints = NDArray[np.int32]

_ROW, _TOKEN, _PARENT, _DEPTH, _SOURCE, _SCORE = range(6)
_INDEX_BITS, _DEPTH_BITS, _HASH_BITS = 20, 12, 38
MOST_ROWS = 1 << 63 - _DEPTH_BITS - _HASH_BITS  # That the keys of a sort have room for.
_INDEX = (1 << _INDEX_BITS) - 1
_ONE = int(np.float32(1).view(np.int32))  # Floats that are not negative order as their bits do.
_SPREAD, _STIR = np.int64(-0x61C8864680B583EB), np.int64(-0x40A7B892E31B1A47)


@dataclass(frozen=True, slots=True)
class Drafts:
    """The nodes below the roots. Parents precede their children, and no score exceeds its parent's."""

    fields: Ints  # [6, nodes]. One array, so that a selection is one gather and a message is one copy.

    @staticmethod
    def of(rows: Any, tokens: NDArray, parents: Any, depths: Any, sources: Any, scores: Any) -> "Drafts":
        fields = np.empty((6, len(tokens)), np.int32)
        fields[_ROW], fields[_TOKEN], fields[_PARENT], fields[_DEPTH] = rows, tokens, parents, depths
        fields[_SOURCE], fields[_SCORE].view(np.float32)[:] = sources, scores
        return Drafts(fields)

    @staticmethod
    def unpack(data: bytes) -> "Drafts":
        return Drafts(np.frombuffer(data, np.int32).reshape(6, -1))

    def pack(self) -> bytes:
        return self.fields.tobytes()

    def __len__(self) -> int:
        return self.fields.shape[1]

    @property
    def rows(self) -> Ints:
        return self.fields[_ROW]

    @property
    def tokens(self) -> Ints:
        return self.fields[_TOKEN]

    @property
    def parents(self) -> Ints:
        """Indices among these nodes, or -1 for the row's root."""
        return self.fields[_PARENT]

    @property
    def depths(self) -> Ints:
        """1 for a root's child."""
        return self.fields[_DEPTH]

    @property
    def sources(self) -> Ints:
        return self.fields[_SOURCE]

    @property
    def scores(self) -> NDArray[np.float32]:
        """The estimated probability that the whole path down to a node is accepted."""
        return self.fields[_SCORE].view(np.float32)

    def step_scores(self) -> NDArray:
        """Each node's score given that its parent is accepted."""
        return self.scores / np.maximum(_with_root(self.scores, 1)[self.parents], 1e-30)

    def with_rows(self, rows: NDArray) -> "Drafts":
        (changed := Drafts(self.fields.copy())).rows[:] = rows
        return changed

    def with_scores(self, scores: NDArray) -> "Drafts":
        (changed := Drafts(self.fields.copy())).scores[:] = scores
        return changed

    def take(self, nodes: NDArray) -> "Drafts":
        """These nodes in this order, which must put each after its parent."""
        numbers, order = np.full(len(self) + 1, len(self), np.int32), np.arange(len(nodes))
        numbers[nodes], numbers[-1] = order, -1
        taken = Drafts(self.fields.take(nodes, axis=1))
        taken.parents[:] = numbers[taken.parents]
        assert (taken.parents < order).all(), "a node has lost its parent"
        return taken

    def prune(self, keep: NDArray[np.bool_]) -> "Drafts":
        """Drops the other nodes, with everything below them."""
        return self if keep.all() else self.take((self.sum_paths((~keep).astype(np.int32)) == 0).nonzero()[0])

    def sum_paths(self, values: NDArray) -> NDArray:
        """For each node, the sum of its own value and its ancestors'. Each round doubles the levels that are summed."""
        sums, above = _with_root(values, 0), _with_root(self.parents, -1).astype(np.intp)
        for _ in range(max(int(self.depths.max(initial=0)) - 1, 0).bit_length()):
            sums, above = sums + sums[above], above[above]
        return sums[:-1]

    def lineages(self) -> NDArray[np.intp]:
        """[nodes, greatest depth]: each node's ancestors from the top, then itself, then -1."""
        count, depth = len(self), int(self.depths.max(initial=0))
        upwards, above = np.empty((2 * depth + 1, count + 1), np.intp), _with_root(self.parents, -1).astype(np.intp)
        upwards[0], known = np.arange(count + 1), 1
        while known < depth:
            upwards[known : 2 * known], above, known = above[upwards[:known]], above[above], 2 * known
        upwards[depth:] = -1  # Where the negative heights below point.
        return upwards[self.depths[:, None] - np.arange(1, depth + 1), upwards[0, :-1, None]]

    def candidates(self, roots: Mapping[int, int]) -> dict[int, Candidates]:
        """The trees of some rows as Python objects, given the tokens at their roots."""
        nodes = np.isin(self.rows, [*roots]).nonzero()[0]
        trees = {row: [(token, -1, int(Source.TARGET), 1.0)] for row, token in roots.items()}
        numbers = {-1: 0}
        columns = self.fields[[_ROW, _TOKEN, _PARENT, _SOURCE]][:, nodes].tolist()
        for node, score, row, token, parent, source in zip(
            nodes.tolist(), self.scores[nodes].tolist(), *columns, strict=True
        ):
            numbers[node] = len(trees[row])
            trees[row].append((token, numbers[parent], source, score))
        parts = {row: [*zip(*tree, strict=True)] for row, tree in trees.items()}
        return {row: Candidates(TokenTree(*part[:3]), part[3]) for row, part in parts.items()}

    @staticmethod
    def from_candidates(trees: Iterable[tuple[int, Candidates]]) -> "Drafts":
        """From rows and their trees."""
        nodes: list[tuple[int, int, int, int, int]] = []
        scores: list[float] = []
        for row, each in trees:
            tree, offset = each.tree, len(nodes) - 1
            for token, parent, source in zip(tree.tokens[1:], tree.parents[1:], tree.sources[1:], strict=True):
                above, depth = (offset + parent, nodes[offset + parent][_DEPTH] + 1) if parent else (-1, 1)
                nodes.append((row, token, above, depth, source))
            scores += each.accept_probs[1:]
        rows, tokens, parents, depths, sources = np.array(nodes, np.int32).reshape(-1, 5).T
        return Drafts.of(rows, tokens, parents, depths, sources, scores)


NO_DRAFTS = Drafts.unpack(b"")


def concatenate(parts: Sequence[Drafts]) -> Drafts:
    whole, start = Drafts(np.concatenate([part.fields for part in parts], axis=1)), 0
    for part in parts:
        if start:
            whole.parents[start : start + len(part)] += (part.parents >= 0) * start
        start += len(part)
    return whole


def merge(drafts: Drafts) -> Drafts:
    """Makes one node of those that spell the same text in a row. It keeps the highest score, and that one's source."""
    if len(drafts) < 2:
        return drafts
    # A key is a row, a depth and a hash of the text. Should two hashes collide, what is left is still a tree.
    hashes = (drafts.tokens.astype(np.int64) << _DEPTH_BITS | drafts.depths) * _SPREAD
    hashes = drafts.sum_paths((hashes ^ hashes >> 32) * _STIR >> 64 - _HASH_BITS) & (1 << _HASH_BITS) - 1
    keys = (drafts.rows.astype(np.int64) << _DEPTH_BITS | drafts.depths) << _HASH_BITS | hashes
    order = keys.argsort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = (keys := keys[order])[1:] != keys[:-1]
    starts = is_first.nonzero()[0]
    if len(starts) == len(keys):
        return drafts
    firsts = np.minimum.reduceat(order, starts)
    best = np.maximum.reduceat((drafts.fields[_SCORE].astype(np.int64) << 8 | drafts.sources)[order], starts)
    stand_ins = np.full(len(keys) + 1, -1)
    stand_ins[order] = firsts[is_first.cumsum() - 1]
    fields = drafts.fields.copy()
    fields[_PARENT], fields[_SCORE, firsts], fields[_SOURCE, firsts] = stand_ins[drafts.parents], best >> 8, best & 255
    return Drafts(fields).take(np.sort(firsts))


def rank(drafts: Drafts, row_nodes: int | NDArray) -> NDArray[np.int64]:
    """The likeliest `row_nodes` of each row: row after row, the best first. On a tie, a parent comes first."""
    keys = np.sort(drafts.rows.astype(np.int64) << 30 + _INDEX_BITS | _by_score(drafts.fields[_SCORE]))
    rows = keys >> 30 + _INDEX_BITS
    most = row_nodes if isinstance(row_nodes, int) else row_nodes[rows]
    return keys[np.arange(len(keys)) - rows.searchsorted(rows) < most] & _INDEX


def select(drafts: Drafts, ranked: NDArray[np.int64], budget: int) -> Drafts:
    """The `budget` likeliest of the ranked nodes, in their order."""
    if budget < len(ranked):
        ranked = ranked[np.sort(np.sort(_by_score(drafts.fields[_SCORE, ranked]))[:budget] & _INDEX)]
    return drafts.take(ranked)


def _by_score(bits: Ints) -> NDArray[np.int64]:
    """Keys that end in their own indices, since sorting values is several times faster than a stable `argsort`."""
    assert len(bits) <= _INDEX
    return (_ONE - bits).astype(np.int64) << _INDEX_BITS | np.arange(len(bits))


def _with_root(values: NDArray, root: float) -> NDArray:
    """With one more entry, which the parent -1 reads."""
    longer = np.empty(len(values) + 1, values.dtype)
    longer[:-1], longer[-1] = values, root
    return longer
