"""Which of the drafter's candidates a step verifies."""

import numpy as np

from draftwood.core.acceptance import best_size, histogram
from draftwood.core.drafts import Drafts, rank, select
from draftwood.core.messages.step import Budget


def choose_drafts(found: Drafts, budget: Budget) -> tuple[Drafts, tuple[float, ...]]:
    """Those that are worth their cost, row after row, and the histogram of all that could have been chosen."""
    ranked = rank(found, budget.row_nodes)
    if not budget.rate:
        return select(found, ranked, budget.nodes), ()
    accept_probs = np.sort(found.scores[ranked]).astype(float)
    size = best_size(accept_probs, budget.costs) if budget.costs else budget.nodes
    return select(found, ranked, size), histogram(accept_probs)
