"""A drafter that drafts nothing, and records each answer with the target's hidden states."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.lifecycle import CacheCosts
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import Drafter, DrafterSpec
from draftwood.drafters.training.recordings import Recording, Recordings
from draftwood.kernels.interface import Kernels

_DTYPE = torch.bfloat16  # Some residual streams outgrow float16.


@dataclass(frozen=True, kw_only=True)
class RecorderSpec(DrafterSpec):
    """It must see every step, so it needs a fixed budget."""

    name: str = "LISTENER"
    tree_size: int = 1
    depth: int = 0
    width: int = 0
    recordings: Recordings
    hidden_size: int
    needs_every_page = True

    def load(self, kernels: Kernels) -> Drafter:
        return Recorder(self)


class Recorder(Drafter):
    """Its cache follows the pages like any drafter's, so a prefix hit is recorded without being computed again."""

    _hidden: Tensor  # [slots, taps, width]

    def __init__(self, spec: RecorderSpec) -> None:
        self._spec = spec
        self._ends: dict[int, int] = {}  # By slot, of its hidden states.
        self.cache_costs = CacheCosts(len(spec.taps) * spec.hidden_size * _DTYPE.itemsize)

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._hidden = torch.empty(num_pages * PAGE_SIZE, len(self._spec.taps), self._spec.hidden_size, dtype=_DTYPE)

    def ingest(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        self._hidden[torch.from_numpy(self.requests.cache_slots(slots, positions))] = hidden.to(_DTYPE)
        self._ends |= zip(slots.tolist(), (positions + 1).tolist(), strict=True)

    def release(self, slot: int, length: int) -> None:
        """Its pages are still as it left them. What is saved of a preempted answer is replaced later."""
        end = min(self._ends.pop(slot, 0), length - 1)
        if end > 0 and end > (request := self.requests.admissions[slot]).num_prompt_tokens:
            tokens = torch.tensor(self.requests.text(slot)[: end + 1], dtype=torch.int64)
            hidden = self._hidden[torch.from_numpy(self.requests.cache_slots(slot, np.arange(end)))]
            self._spec.recordings.save(Recording(tokens, hidden, request.num_prompt_tokens, request.sampling))
