"""All the drafts that need no model: from a request's own text, from earlier answers, and from its prediction."""

from dataclasses import dataclass

from numpy.typing import NDArray

from draftwood.core.drafts import NO_DRAFTS, Drafts, concatenate, merge
from draftwood.core.messages.answers import Answer
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.lookup.answers import AnswerDrafter
from draftwood.drafters.lookup.ngram import NgramDrafter
from draftwood.drafters.lookup.prediction import PredictionDrafter
from draftwood.kernels.interface import Kernels


@dataclass(frozen=True, kw_only=True)
class LookupSpec(DrafterSpec):
    has_model = False
    has_lookups = True

    def load(self, kernels: Kernels) -> Drafter:
        return LookupDrafter(self)


class LookupDrafter(Drafter):
    def __init__(self, spec: DrafterSpec) -> None:
        self._ngrams, self._answers = NgramDrafter(spec.width, spec.depth), AnswerDrafter(spec.depth)
        self._predictions = PredictionDrafter()
        self._sources = self._ngrams, self._answers, self._predictions

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        for source in self._sources:
            source.allocate(requests, num_pages)

    def release(self, slot: int, length: int) -> None:
        self._predictions.release(slot, length)

    def follow(self, plan: StepPlan) -> None:
        for source in self._sources:
            source.follow(plan)

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._ngrams.extend(slots, positions, tokens)

    def remember(self, answer: Answer) -> None:
        self._answers.remember(answer)

    def forget_answers(self) -> None:
        self._answers.forget_answers()

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        found = self.find(rows, budget) or [NO_DRAFTS]
        return merge(concatenate(found)) if found[1:] else found[0]

    def find(self, rows: DraftRows, budget: Budget) -> list[Drafts]:
        """The trees of each source that has some."""
        return [drafts for source in self._sources if len(drafts := source.propose(rows, budget))]
