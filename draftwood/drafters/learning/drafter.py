"""Wraps a drafter, keeps the hidden states that pass through to it, and runs its learner."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.drafts import Drafts
from draftwood.core.errors import first_line
from draftwood.core.messages.answers import Answer
from draftwood.core.messages.learning import Learning
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.learning.buffer import AnswerBuffer, RecentStates
from draftwood.drafters.learning.folder import LearningFolder
from draftwood.drafters.learning.gate import ClosedError, Gate
from draftwood.drafters.learning.learner import Learner
from draftwood.drafters.lookup.merged import MergedDrafter, MergedSpec
from draftwood.drafters.model_drafter import TappedDrafter
from draftwood.drafters.tapped import TappedSpec
from draftwood.drafters.training.recipe import Recipe
from draftwood.kernels.interface import Kernels

BUFFER_BYTES = {"cpu": 1 << 30, "cuda": 8 << 30}  # Of the host's memory. The ring takes an eighth as much again.
_STEP_BYTES = 4 << 30  # A guess at a GPU's activations in training.


@dataclass(frozen=True, kw_only=True)
class LearningSpec(DrafterSpec):
    """Its taps are the model's, and then the stream before the final norm, which gives the target's distribution."""

    model: TappedSpec
    lookups: MergedSpec | None
    config: Mapping[str, Any]
    recipe: Recipe
    folder: LearningFolder
    learns = True

    @property
    def has_lookups(self) -> bool:  # type: ignore[override]
        return self.lookups is not None

    def load(self, kernels: Kernels) -> Drafter:
        """A drafter that replaces a lost one takes what that one had learned."""
        learned = self.folder.drafter()
        return LearningDrafter(self, replace(self.model, checkpoint=learned) if learned else self.model, kernels)


class LearningDrafter(Drafter):
    def __init__(self, spec: LearningSpec, model: TappedSpec, kernels: Kernels) -> None:
        learning = spec.folder.open(None if model.is_untrained else model.checkpoint.name)
        serving = model.load(kernels)
        assert isinstance(serving, TappedDrafter)
        self._inner = MergedDrafter(serving, spec.lookups) if spec.lookups else serving
        self._kernels, self._taps, self._size = kernels, len(model.taps), BUFFER_BYTES[kernels.device.type]
        self._shape = len(spec.taps), model.format.target_hidden_size
        self._buffer, self._gate = AnswerBuffer(self._size), Gate()
        self._learner = Learner(
            model,
            spec.config,
            spec.recipe,
            spec.folder,
            kernels,
            serving,
            self._buffer,
            self._gate,
            lambda: self._recent.outdate(),
            learning,
        )
        self._thread: threading.Thread | None = None
        self._unseen_bytes = 0  # Of the answers that have come since the engine was last idle.
        self.weight_bytes, self.cache_costs = serving.weight_bytes, serving.cache_costs
        # Weights, gradients and momenta in 32 bits, and copies in 16. The trial and the student each have all tables.
        trainable = sum(each.nbytes for each in serving.trainable) * (2 if model.compression else 1)
        self.idle_bytes = 8 * trainable + 3 * serving.weight_bytes + _STEP_BYTES

    @property
    def learning(self) -> Learning:
        return self._learner.learning

    @property
    def _collects(self) -> bool:
        """An engine that is never idle stops paying for the copies once the buffer is full."""
        return self._unseen_bytes < self._size and not self.learning.problem

    def set_idle(self, is_idle: bool, threads: int) -> None:
        if not is_idle:
            return self._gate.shut()
        if self._thread is None:
            self._thread = threading.Thread(target=self._learn, args=[threads], name="draftwood-learner", daemon=True)
            self._thread.start()
        self._unseen_bytes = 0
        self._gate.open()

    def close(self) -> None:
        self._gate.close()
        if self._thread:
            self._thread.join()

    def limit_pages(self, count: int | None) -> None:
        self._inner.limit_pages(count)

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._inner.allocate(requests, num_pages)
        self._recent = RecentStates(self._kernels, requests, num_pages, self._shape, self._size // 8)

    def capture(self, rows: int) -> None:
        self._inner.capture(rows)

    def release(self, slot: int, length: int) -> None:
        request = self.requests.admissions.get(slot)
        if request and self._collects and (answer := self._recent.answer(slot, length)):
            self._unseen_bytes += answer.hidden.nbytes
            self._buffer.add(answer, self.requests.tokens[slot, : request.num_prompt_tokens])
        self._inner.release(slot, length)

    def follow(self, plan: StepPlan) -> None:
        self._recent.forget([*plan.blank_pages])
        self._inner.follow(plan)
        reading = {row.slot for row in plan.rows if row.drafter_reads} if plan.admissions else ()
        for new in plan.admissions:
            self._recent.admit(new.slot)
            if new.slot in reading and (prefix := self._recent.to_renew(new.slot, new.cached)):
                positions, hidden = prefix
                hidden = hidden.to(self._kernels.device, self._kernels.activation_dtype)
                self.ingest(np.full_like(positions, new.slot), positions, hidden)

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._inner.extend(slots, positions, tokens)

    def ingest(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        self._inner.ingest(slots, positions, hidden[:, : self._taps].contiguous())
        if self._collects:
            self._recent.add(slots, positions, hidden)

    def remember(self, answer: Answer) -> None:
        self._inner.remember(answer)

    def forget_answers(self) -> None:
        self._inner.forget_answers()
        self._recent.forget(slice(None))
        self._buffer.clear()
        self._unseen_bytes = 0

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        drafts = self._inner.propose(rows, budget)
        self.pass_seconds, self.is_catching_up = self._inner.pass_seconds, self._inner.is_catching_up
        return drafts

    def _learn(self, threads: int) -> None:
        """Whatever goes wrong in here, the drafter goes on serving."""
        device = self._kernels.device
        try:
            torch.set_num_threads(threads)  # For this thread, and not for those that have begun their work.
            with torch.cuda.device(device) if device.index else contextlib.nullcontext():
                self._learner.run()
        except ClosedError:
            pass
        except Exception as error:
            self._learner.give_up(f"{type(error).__name__}: {first_line(error)}")
        if device.type == "cuda" and self.learning.problem:  # Only now is the failed step's memory free.
            torch.cuda.empty_cache()
