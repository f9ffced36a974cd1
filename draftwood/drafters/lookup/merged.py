"""A draft model's trees with looked-up text merged in. The model guesses a few tokens, and a match copies many."""

from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.drafts import Drafts, concatenate, merge
from draftwood.core.messages.answers import Answer
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.lookup.drafter import LookupDrafter
from draftwood.drafters.model_drafter import ModelDrafter
from draftwood.kernels.interface import Kernels


@dataclass(frozen=True, kw_only=True)
class MergedSpec(DrafterSpec):
    """Its width is the n-grams'."""

    model: DrafterSpec
    has_lookups = True

    def load(self, kernels: Kernels) -> Drafter:
        model = self.model.load(kernels)
        assert isinstance(model, ModelDrafter)
        return MergedDrafter(model, self)


class MergedDrafter(Drafter):
    def __init__(self, model: ModelDrafter, spec: MergedSpec) -> None:
        self._model, self._lookups = model, LookupDrafter(spec)
        self.weight_bytes, self.cache_costs = model.weight_bytes, model.cache_costs

    def limit_pages(self, count: int | None) -> None:
        self._model.limit_pages(count)

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        self._model.allocate(requests, num_pages)
        self._lookups.allocate(requests, num_pages)

    def state_bytes(self, slots: int) -> int:
        return self._model.state_bytes(slots)

    def capture(self, rows: int) -> None:
        self._model.capture(rows)

    def release(self, slot: int, length: int) -> None:
        self._model.release(slot, length)
        self._lookups.release(slot, length)

    def follow(self, plan: StepPlan) -> None:
        self._model.follow(plan)
        self._lookups.follow(plan)

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._model.extend(slots, positions, tokens)
        self._lookups.extend(slots, positions, tokens)

    def read_prompts(self, spans: Spans) -> None:
        self._model.read_prompts(spans)

    def ingest(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        self._model.ingest(slots, positions, hidden)

    def remember(self, answer: Answer) -> None:
        self._lookups.remember(answer)

    def forget_answers(self) -> None:
        self._lookups.forget_answers()

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        if not budget.uses_model:
            self.pass_seconds, self.is_catching_up = 0.0, False
            return self._lookups.propose(rows, budget)
        read = self._model.launch(rows, budget)
        matches = self._lookups.find(rows, budget)  # While a GPU runs the model.
        guesses = read()
        self.pass_seconds, self.is_catching_up = self._model.pass_seconds, self._model.is_catching_up
        return merge(concatenate([guesses, *matches])) if matches else guesses
