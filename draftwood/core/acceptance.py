"""Arithmetic on nodes' acceptance probabilities, which the controller and the drafter share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

_THRESHOLDS = np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02])


def histogram(accept_probs: ArrayLike) -> tuple[float, ...]:
    """For each threshold, how many of these ascending probabilities reach it, and then for each, their sum."""
    gains = _gains(accept_probs := np.asarray(accept_probs))
    counts = len(accept_probs) - accept_probs.searchsorted(_THRESHOLDS)
    return (*counts.tolist(), *gains[counts].tolist())


def best_size(accept_probs: NDArray, costs: Sequence[tuple[int, float]]) -> int:
    """How many nodes bring the most tokens beyond their cost, zero included. The probabilities ascend."""
    gains, best, most = _gains(accept_probs), 0, 0.0
    for size, cost in costs:
        if (profit := gains.item(min(size, len(accept_probs))) - cost) > most:
            best, most = size, profit
    return best


def _gains(accept_probs: NDArray) -> NDArray:
    """The tokens to expect from the best so many nodes."""
    gains = np.zeros(len(accept_probs) + 1)
    accept_probs[::-1].cumsum(out=gains[1:])
    return gains
