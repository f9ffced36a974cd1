"""A draft model's trees with n-gram matches merged in. The model guesses a few tokens, and a match copies many."""

from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.drafts import Drafts, concatenate, merge
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.lookup.ngram import NgramDrafter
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
        return MergedDrafter(model, NgramDrafter(self.width, self.depth))


class MergedDrafter(Drafter):
    def __init__(self, model: ModelDrafter, ngrams: NgramDrafter) -> None:
        self._model, self._ngrams = model, ngrams
        self.weight_bytes, self.cache_costs = model.weight_bytes, model.cache_costs

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        self._model.allocate(requests, num_pages)
        self._ngrams.allocate(requests, num_pages)

    def capture(self, rows: int) -> None:
        self._model.capture(rows)

    def release(self, slot: int, length: int) -> None:
        self._model.release(slot, length)

    def follow(self, plan: StepPlan) -> None:
        self._model.follow(plan)
        self._ngrams.follow(plan)

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._model.extend(slots, positions, tokens)
        self._ngrams.extend(slots, positions, tokens)

    def read_prompts(self, spans: Spans) -> None:
        self._model.read_prompts(spans)

    def ingest(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        self._model.ingest(slots, positions, hidden)

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        if not budget.uses_model:
            self.pass_seconds, self.is_catching_up = 0.0, False
            return self._ngrams.propose(rows, budget)
        read = self._model.launch(rows, budget)
        matches = self._ngrams.propose(rows, budget)  # While a GPU runs the model.
        guesses = read()
        self.pass_seconds, self.is_catching_up = self._model.pass_seconds, self._model.is_catching_up
        return merge(concatenate([guesses, matches])) if len(matches) else guesses
