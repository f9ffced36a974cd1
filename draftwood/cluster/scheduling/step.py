"""A step that is in flight, as the scheduler remembers it."""

from typing import NamedTuple

from draftwood.cluster.scheduling.entry import Entry, Share
from draftwood.cluster.speculation.budget import Load
from draftwood.core.messages.step import StepPlan


class Step(NamedTuple):
    plan: StepPlan
    shares: list[Share]  # For each row.
    admitted: list[Entry]
    load: Load
    swapped_out: list[int]  # Pages that it reads, and that their requests have since exchanged for twins.
