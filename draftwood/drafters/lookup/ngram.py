"""Drafts what followed the same words before, in the prompt or in the answer so far."""

import numpy as np
from numpy.typing import NDArray

from draftwood.core.drafts import NO_DRAFTS, Drafts, merge
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Source
from draftwood.drafters.base import Drafter, DraftRows
from draftwood.drafters.lookup.ngram_index import LONGEST_MATCH, NgramIndex


class NgramDrafter(Drafter):
    def __init__(self, width: int, depth: int) -> None:
        self._width, self._steps = width, np.arange(depth)
        matched = np.arange(LONGEST_MATCH + 1)[:, None] + self._steps
        # By a match's length and a draft's depth. The longer a match has held, the likelier it holds once more.
        self._scores = (matched / (matched + 4)).cumprod(axis=1)
        self._weights = np.random.default_rng(0).integers(1 << 62, size=depth)

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._index = NgramIndex(requests)

    def follow(self, plan: StepPlan) -> None:
        """All that is known by now is indexed while the target is busy, and a prompt chunk by chunk."""
        for new in plan.admissions:
            self._index.admit(new.slot)
        lengths = self.requests.lengths.tolist()
        due = [(row.slot, row.chunk[1] if row.chunk else lengths[row.slot]) for row in plan.rows]
        self._index.update_if_due(due, len(self._steps) + 1)

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._index.append(slots, positions, tokens)

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        lengths = self.requests.lengths[rows.slots]
        owners, ends, matched = self._index.matches(rows.slots, lengths)
        if not len(owners):
            return NO_DRAFTS
        # A match that runs into the present is a repeating pattern, which is taken to go on.
        positions = ends[:, None] + self._steps % (lengths[owners] - ends)[:, None]
        tokens, is_allowed = (
            self.requests.tokens[rows.slots[owners, None], positions],
            self._steps < rows.depths[owners, None],
        )
        keys = ((tokens * is_allowed) @ self._weights + owners).tolist()
        chains = np.array(
            sorted(dict(zip(keys[::-1], range(len(keys) - 1, -1, -1), strict=True)).values())
        )  # The first of each.
        owners = owners[chains]
        places = np.arange(len(chains)) - owners.searchsorted(owners)  # Among its row's distinct continuations.
        scores = self._scores[matched[chains]] * (0.5**places * (places < self._width))[:, None]
        # Calibration may yet raise a score.
        chain, step = (is_allowed[chains] & (scores > budget.min_accept_prob / 2)).nonzero()
        parents = np.where(step > 0, np.arange(len(step)) - 1, -1)
        drafts = Drafts.of(
            owners[chain], tokens[chains[chain], step], parents, step + 1, Source.NGRAM, scores[chain, step]
        )
        return merge(drafts) if places[chain].any() else drafts
