"""Shares out the prompt tokens of one step."""

import math
from collections.abc import Iterable, Mapping

from draftwood.cluster.scheduling.entry import Entry


def prompts_of(running: Iterable[Entry]) -> dict[Entry, int]:
    """Those that have a prompt to compute, or a text after preemption, each with the tokens that are left of it."""
    return {entry: pending for entry in running if not entry.decodes and (pending := entry.pending)}


def share_budget(pending: Mapping[Entry, int], budget: int) -> dict[Entry, int]:
    """Half is kept for the first prompt in order, so that it ends. The rest goes to those with the least left to do."""
    if sum(pending.values()) <= budget:
        return dict(pending)
    first, counts = min(pending, key=lambda entry: entry.order), dict.fromkeys(pending, 0)
    counts[first] = min(pending[first], budget - budget // 2)
    budget -= counts[first]
    for entry in sorted(pending, key=lambda entry: (entry.priority, size_of(entry, pending[entry]), entry.order)):
        counts[entry] += (more := min(pending[entry] - counts[entry], budget))
        budget -= more
    return counts


def size_of(entry: Entry, pending: int) -> float:
    return pending if entry.sequence.may_overtake else math.inf
