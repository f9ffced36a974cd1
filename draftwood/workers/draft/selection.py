"""Which of the drafter's candidates a step verifies."""

import numpy as np
from numpy.typing import NDArray

from draftwood.core.acceptance import best_size, histogram
from draftwood.core.drafts import Drafts, rank, select
from draftwood.core.messages.step import Budget


def choose_drafts(found: Drafts, budget: Budget, depths: NDArray) -> tuple[Drafts, tuple[float, ...]]:
    """Those that are worth their cost, row after row, and the histogram of all that could have been chosen.

    A row may have as many as its depth allows, which for a prediction's run is more than a tree has.
    """
    ranked = rank(found, np.maximum(depths, budget.row_nodes))
    if not budget.rate:
        return select(found, ranked, budget.nodes), ()
    accept_probs = np.sort(found.scores[ranked]).astype(float)
    size = best_size(accept_probs, budget.costs) if budget.costs else budget.nodes
    return select(found, ranked, size), histogram(accept_probs)
