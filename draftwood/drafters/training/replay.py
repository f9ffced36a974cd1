"""Scores a drafter on recorded answers. The target is not needed: what it would draw is known."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from draftwood.core.config import pages_for
from draftwood.core.drafts import Drafts, rank, select
from draftwood.core.messages.step import Admission, Budget, Row, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.training.recordings import Recording
from draftwood.kernels.interface import Kernels


@dataclass
class Agreement:
    answers: int = 0
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0  # The drafter's, without the prompts.
    reached: Counter[int] = field(default_factory=Counter)  # By depth: steps in which all above it was accepted.
    accepted: Counter[int] = field(default_factory=Counter)

    @property
    def accept_length(self) -> float:
        return self.tokens / self.steps

    def by_depth(self) -> list[float]:
        return [self.accepted[depth] / count for depth, count in sorted(self.reached.items())]


@torch.inference_mode()
def replay(
    drafter: Drafter,
    spec: DrafterSpec,
    kernels: Kernels,
    texts: Sequence[Recording],
    turn: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Agreement:
    """As an engine with a fixed budget would run it. The texts begin with its taps. Each step runs in a `turn`."""
    found, budget = Agreement(), Budget(spec.tree_size - 1, spec.tree_size - 1)
    longest = max(len(text.tokens) for text in texts)
    requests, pages, slot = RequestTable(1, longest), tuple(range(pages_for(longest))), np.zeros(1, int)
    drafter.allocate(requests, len(pages))

    def settle(start: int, end: int) -> None:
        """The target has run these positions, and drawn the token after them."""
        new = np.arange(requests.lengths[0], end + 1)
        requests.extend(slot.repeat(len(new)), new, tokens[new])
        drafter.extend(slot.repeat(len(new)), new, tokens[new])
        if spec.taps:
            drafter.ingest(slot.repeat(end - start), np.arange(start, end), hidden[start:end])
        elif not start:
            drafter.read_prompts(Spans.of([(0, start, end)]))

    def step(known: int) -> None:
        depth, run = min(spec.depth, len(tokens) - known - 1), 1
        if depth:
            drafts = drafter.propose(DraftRows(slot, slot + depth, slot > 0), budget)
            run += _accepted(select(drafts, rank(drafts, budget.row_nodes), budget.nodes), tokens[known:])
        found.reached.update(range(1, min(run, depth) + 1))
        found.accepted.update(range(1, run))
        found.steps, found.tokens = found.steps + 1, found.tokens + run
        drafter.follow(StepPlan(0, 0, ()))  # The next plan comes before this step's outcome.
        settle(known - 1, known - 1 + run)

    for recording in texts:
        tokens, known = recording.tokens.numpy(), recording.num_prompt_tokens
        hidden = recording.hidden[:, : len(spec.taps)].to(kernels.device, kernels.activation_dtype).contiguous()
        admission = Admission(0, tuple(tokens[:known].tolist()), known, len(tokens), recording.sampling)
        requests.apply(plan := StepPlan(0, 0, (Row(0, 0, pages),), (admission,), blank_pages=pages))
        with turn():
            drafter.follow(plan)
            settle(0, known)
        began = time.perf_counter()
        while (known := int(requests.lengths[0])) < len(tokens):
            with turn():
                step(known)
        found.answers, found.seconds = found.answers + 1, found.seconds + time.perf_counter() - began
    return found


def _accepted(drafts: Drafts, following: NDArray) -> int:
    return len(drafts.prune(drafts.tokens == following[drafts.depths - 1]))
