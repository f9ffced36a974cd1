"""Turns the drafters' scores into acceptance probabilities, and learns from the tokens that really follow.

Candidates are compared with the text whether they were verified or not. So the pass need not be widened to learn,
and what is learned does not depend on what was chosen.
"""

import numpy as np
from numpy.typing import NDArray

from draftwood.core.drafts import NO_DRAFTS, Drafts, concatenate
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Source

_SUREST = 0.995
_TYPICAL = 0.6  # A model's score for its favourite.
_ROWS = 8  # That are learned from in a step.
_PRIOR = np.diag([1.0, 0.1, 0.25])  # The variances of a curve's three terms.
_DRIFT = np.diag([2e-3, 2e-5, 1e-4])  # What a step adds to them.
_LONGEST_GAP = 200  # Steps after which the drift has done all that it will.


class _Curve:
    """logit(p) = a + b logit(score) + c [below another draft], tracked by an extended Kalman filter."""

    def __init__(self) -> None:
        self.mean, self._covariance, self._step = np.array([0.0, 1.0, 0.0]), _PRIOR, 0

    def learn(self, step: int, scores: NDArray, deep: NDArray, came: NDArray) -> None:
        """From drafts' scores, whether they were below other drafts, and whether their tokens came."""
        scores = scores.clip(1 - _SUREST, _SUREST)
        terms = np.stack([np.ones_like(scores), np.log(scores / (1 - scores)), deep], axis=1)
        probabilities = 1 / (1 + np.exp(-terms @ self.mean))
        drifted = self._covariance + _DRIFT * min(abs(step - self._step), _LONGEST_GAP)
        # The floor keeps a curve that is sure, and wrong, from overshooting.
        information = (terms.T * np.maximum(probabilities * (1 - probabilities), 0.05)) @ terms
        self._covariance, self._step = np.linalg.inv(np.linalg.inv(drifted) + information), step
        moved = self.mean + self._covariance @ terms.T @ (came - probabilities)
        self.mean = moved.clip([-6, 0.25, -3], [6, 3, 3])


class Calibration:
    def __init__(self, requests: RequestTable) -> None:
        self._requests, self._curves = requests, [_Curve() for _ in Source]
        self._terms = np.array([curve.mean for curve in self._curves]).T  # [3, sources]
        self.trust = 1.0  # See `Budget.trust`.
        # Earlier candidates that the text has neither reached nor left, with request slots for rows. For each, its
        # position and its score given its parent.
        self._open, self._positions, self._scores = concatenate([NO_DRAFTS]), np.empty(0, int), np.empty(0)

    def apply(self, drafts: Drafts) -> Drafts:
        logs = self._log_probabilities(drafts.sources, drafts.step_scores(), drafts.depths > 1)
        return drafts.with_scores(np.exp(drafts.sum_paths(logs)))

    def learn(self, step: int, slots: NDArray, drafts: Drafts) -> None:
        """Judge the requests' earlier candidates by their newest tokens, and keep these ones for later."""
        requests, old = self._requests, self._open
        is_known = self._positions < requests.lengths[old.rows]
        is_wrong = is_known & (requests.tokens[old.rows, self._positions] != old.tokens)
        is_reached = old.sum_paths(is_wrong.astype(int)) == is_wrong  # No draft above it was wrong.
        for source in np.bincount(old.sources[is_known & is_reached]).nonzero()[0].tolist():
            lessons = is_known & is_reached & (old.sources == source)
            self._curves[source].learn(step, self._scores[lessons], old.depths[lessons] > 1, ~is_wrong[lessons])
            self._terms[:, source] = self._curves[source].mean
        self.trust = float(np.exp(self._log_probabilities(Source.MODEL, np.array(_TYPICAL), True))) / _TYPICAL

        old.parents[is_known[old.parents]] = -1
        self._keep(is_reached & ~is_known & (old.rows[:, None] == slots[:_ROWS]).any(axis=1))
        new = drafts.take((drafts.rows < _ROWS).nonzero()[0])
        self._open = concatenate([self._open, new.with_rows(slots[new.rows])])
        self._positions = np.concatenate([self._positions, requests.lengths[slots[new.rows]] + new.depths - 1])
        self._scores = np.concatenate([self._scores, new.step_scores()])

    def release(self, slot: int) -> None:
        self._keep(self._open.rows != slot)

    def _keep(self, kept: NDArray) -> None:
        nodes = kept.nonzero()[0]
        self._open, self._positions, self._scores = self._open.take(nodes), self._positions[nodes], self._scores[nodes]

    def _log_probabilities(self, sources: NDArray | int, scores: NDArray, deep: NDArray | bool) -> NDArray:
        (a, b, c), scores = self._terms[:, sources], np.minimum(np.maximum(scores, 1e-30), _SUREST)
        return -np.log1p(np.exp(-(a + b * np.log(scores / (1 - scores)) + c * deep)))
