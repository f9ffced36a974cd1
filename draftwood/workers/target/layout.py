"""The shape of a step, as arrays on the host. The device adds what it alone is sure to know: tokens and positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwood.core.config import PAGE_SIZE
from draftwood.core.drafts import Drafts
from draftwood.core.messages.step import Row
from draftwood.core.request_table import RequestTable, ragged
from draftwood.kernels.layout import Arrays


class StepRows(NamedTuple):
    """Some of a plan's rows. All are [rows]."""

    numbers: NDArray  # In the plan.
    slots: NDArray
    counts: NDArray  # Its tokens before any drafts.
    draws: NDArray  # 1 if the last of those is its newest, and so a root.
    snapshots: NDArray  # How many lie inside its chunk.
    page_snapshots: NDArray  # Or -1.
    masked: NDArray
    drafter_reads: NDArray
    scores: NDArray  # 1 if some of its prompt is scored.

    @staticmethod
    def of(rows: Sequence[Row], requests: RequestTable) -> "StepRows":
        fields = [
            (
                number,
                row.slot,
                row.chunk[1] - row.chunk[0] if row.chunk else 1,
                not row.chunk or row.chunk[1] == len((new := requests.admissions[row.slot]).tokens) < new.limit,
                len(row.snapshots),
                -1 if row.page_snapshot is None else row.page_snapshot,
                row.masked,
                row.drafter_reads,
                row.scored is not None,
            )
            for number, row in enumerate(rows)
        ]
        return StepRows(*np.array(fields).T.copy())

    def running(self, requests: RequestTable, *, knows_tokens: bool) -> "StepRows":
        """Without the requests that have ended since the plan was made, as far as every rank is sure to know."""
        goes_on = requests.computed[self.slots] + self.counts + self.draws <= requests.limits[self.slots]
        if knows_tokens:
            goes_on &= ~requests.has_ended[self.slots]
        return self if goes_on.all() else StepRows(*(field[goes_on] for field in self))


class Layout:
    """Each row is its text and then its drafts. Its *nodes* are its root and its drafts, and have logits."""

    def __init__(self, rows: StepRows, drafts: Drafts, requests: RequestTable, first_scratch_slot: int) -> None:
        """The drafts come row after row, and their rows are numbers in the plan."""
        self.rows, self.drafts, self._requests = rows, drafts, requests
        self.starts = requests.computed[rows.slots]
        self.draft_rows = rows.numbers.searchsorted(drafts.rows)
        self.drafted = np.bincount(self.draft_rows, minlength=len(rows.slots))
        self.row_starts, self.token_rows, offsets = ragged(rows.counts + self.drafted)
        counts, count = rows.counts[self.token_rows], len(offsets)
        self.outputs = (offsets >= (rows.counts - rows.draws)[self.token_rows]).nonzero()[0]
        reaches, (tokens, places) = np.minimum(offsets + 1, counts), np.zeros((2, count), np.int32)
        self._lineages = drafts.lineages() if len(drafts) else np.empty((0, 0), np.intp)
        paths = np.full((count, self._lineages.shape[1]), -1, np.int32)
        self.is_text = offsets < counts
        if len(drafts):
            at = (~self.is_text).nonzero()[0]
            tokens[at], offsets[at] = drafts.tokens, counts[at] - 1 + drafts.depths
            places[at] = np.arange(first_scratch_slot, first_scratch_slot + len(drafts))
            paths[at] = self._lineages + (self._lineages >= 0) * first_scratch_slot
        self.forward_arrays = {
            "row_slots": rows.slots,
            "counts": rows.counts,
            "row_starts": self.row_starts,
            "owners": rows.slots[self.token_rows],  # [tokens], like all below but the outputs
            "offsets": offsets,  # Of its position, from the request's first that is not cached.
            "reaches": reaches,  # Likewise of the end of its prefix.
            "tokens": tokens,  # Of the drafts.
            "places": places,  # A draft's scratch slot, 0 for text, or -1 for padding.
            "paths": paths,
            "outputs": self.outputs,
        }

    def add_recurrence(self, plan_rows: Sequence[Row]) -> None:
        marks = np.full(len(self.token_rows), -1)
        for index in self.rows.snapshots.nonzero()[0].tolist():
            for position, state in plan_rows[self.rows.numbers[index]].snapshots:
                marks[self.row_starts[index] + position - self.starts[index] - 1] = state
        states = self._requests.states[self.rows.slots]
        self.forward_arrays |= {"states": states, "rows": self.token_rows, "snapshots": marks}

    def places(self) -> NDArray[np.int32]:
        """[2, tokens]: each one's request slot and position."""
        given = self.forward_arrays
        return np.array([given["owners"], self.starts[self.token_rows] + given["offsets"]], np.int32)

    def node_arrays(self, places: NDArray) -> dict[str, NDArray]:
        """The inputs of the walk and the commit, from the nodes' `places`. The pass does not wait for them."""
        given, drafts, rows = self.forward_arrays, self.drafts, self.token_rows[self.outputs]
        roots, branches = rows.searchsorted(rows), np.full((len(rows), self._lineages.shape[1] or 1), -1, np.int32)
        arrays = {"slots": places[0], "positions": places[1], "places": given["places"][self.outputs]}
        arrays["branches"] = branches  # [nodes, depth]: the drafts that lead to it, then -1.
        if len(drafts):
            at, above = arrays["places"].nonzero()[0], np.zeros_like(branches)
            branches[at] = np.where(self._lineages < 0, -1, drafts.tokens[self._lineages])
            above[at] = np.where(drafts.parents < 0, roots[at], at[drafts.parents])[self._lineages]
            arrays["above"] = above  # The node at which the target has to draw each of those.
        if "states" in given:
            arrays |= {"roots": roots, "levels": (branches[:, 1:] >= 0).sum(axis=1), **self._state_moves(rows)}
        return arrays

    def _state_moves(self, node_rows: NDArray) -> Arrays:
        """After a pass each state stands at its root. A snapshot from there on is a part of the accepted path."""
        rows, states = self.rows, self.forward_arrays["states"]
        roots, counts = node_rows.searchsorted(np.arange(len(states))), -(self.starts + rows.counts) % PAGE_SIZE
        has_tree, may_save = self.drafted > 0, (rows.page_snapshots >= 0) & (counts <= self.drafted)
        return {
            "tree_roots": roots[has_tree],
            "tree_states": states[has_tree],
            "snapshot_roots": roots[may_save],
            "snapshot_sources": states[may_save],
            "snapshot_states": rows.page_snapshots[may_save],
            "snapshot_counts": counts[may_save],
        }


def blank_forward(tokens: int, rows: int, nodes: int, depth: int, spare: int, *, is_recurrent: bool) -> Arrays:
    """A padding token lies in no row and has no cache slot, so it writes nothing."""
    blanks = {"row_slots": np.full(rows, spare), "counts": np.full(rows, 0), "row_starts": np.full(rows + 1, 0)}
    blanks |= {name: np.full(tokens, 0) for name in ("offsets", "reaches", "tokens")}
    blanks |= {"owners": np.full(tokens, spare), "places": np.full(tokens, -1), "outputs": np.full(nodes, 0)}
    blanks["paths"] = np.full((tokens, depth), -1)
    if is_recurrent:
        blanks |= {"states": np.full(rows, -1), "rows": np.full(tokens, -1), "snapshots": np.full(tokens, -1)}
    return blanks


def blank_nodes(nodes: int, rows: int, depth: int, spare: int, *, is_recurrent: bool) -> Arrays:
    blanks = {"slots": np.full(nodes, spare), "positions": np.full(nodes, 0), "places": np.full(nodes, -1)}
    blanks |= {"branches": np.full((nodes, depth), -1), "above": np.full((nodes, depth), 0)}
    if is_recurrent:
        blanks |= {"roots": np.full(nodes, 0), "levels": np.full(nodes, 0)}
        blanks |= {name: np.full(rows, 0) for name in ("tree_roots", "snapshot_roots", "snapshot_counts")}
        blanks |= {name: np.full(rows, -1) for name in ("tree_states", "snapshot_sources", "snapshot_states")}
    return blanks
