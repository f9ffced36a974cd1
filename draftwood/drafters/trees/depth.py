"""How deep a drafter grows its trees: a depth further while that brings more tokens than its pass costs."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.drafts import Drafts
from draftwood.core.messages.step import Budget

_BEST_CHILD = 0.7  # The score that a model typically gives it.
_RETRY = 16  # Shallow proposals after which a deep one is tried again.


class DepthPolicy:
    """Where reading a tensor costs nothing, it decides after each pass. For a graph it decides beforehand."""

    def __init__(self, deepest: int, decides_beforehand: bool) -> None:
        self.choices = sorted({deepest, -(-deepest // 2)}, reverse=True) if decides_beforehand else [deepest]
        self._pass_seconds, self._passed = 0.0, 0.0
        self._deep_profit, self._shallow_run = 1.0, 0  # For a row, what the deeper choice adds.

    def choose(self, budget: Budget, rows: int) -> int:
        deep, shallow = self.choices[0], self.choices[-1]
        pays = rows * self._deep_profit >= budget.rate * self._pass_seconds * (deep - shallow)
        return deep if pays or self._shallow_run >= _RETRY else shallow

    def observe(self, budget: Budget, rows: int, depth: int, drafts: Drafts, seconds: float | None) -> None:
        if len(self.choices) == 1:
            return
        if seconds is not None:
            self._pass_seconds += 0.1 * (seconds / depth - self._pass_seconds)
        if depth <= self.choices[-1]:
            self._shallow_run += 1
            return
        profits = np.minimum(drafts.scores * budget.trust**drafts.depths, 1) - budget.min_accept_prob
        profit = float(profits[(drafts.depths > self.choices[-1]) & (profits > 0)].sum())
        self._deep_profit += (0.5 if self._shallow_run else 0.1) * (profit / rows - self._deep_profit)
        self._shallow_run = 0

    def fan(self, budget: Budget, depths: NDArray, logs: Sequence[Tensor], most: int) -> int:
        """Given the scores of the levels so far, how many of the last one's nodes in each row get children."""
        level, now = len(logs), time.perf_counter()
        if level > 1:
            self._pass_seconds += 0.1 * (now - self._passed - self._pass_seconds)
        self._passed = now
        scores, newest = np.concatenate([each.numpy() for each in logs], axis=1), logs[-1].numpy()[:, :most]
        has_room = (scores[:, None] > newest[..., None]).sum(axis=2) < budget.row_nodes - 1  # For a child of its own.
        profits = np.minimum(np.exp(newest) * _BEST_CHILD * budget.trust ** (level + 1), 1) - budget.min_accept_prob
        pays = has_room & (profits >= 0) & (newest > -np.inf) & (depths[:, None] > level)
        if pays.any() and profits[pays].sum() < budget.rate * self._pass_seconds:
            self._pass_seconds *= 0.98 if level == 1 else 1  # Or one slow pass would be the last ever timed.
            return 0
        return int(pays.sum(axis=1).max())
