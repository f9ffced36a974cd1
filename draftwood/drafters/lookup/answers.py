"""Drafts what followed the same words in earlier answers, scored by counts as in SuffixDecoding (Oliaro et al.)."""

import numpy as np

from draftwood.core.drafts import NO_DRAFTS, Drafts
from draftwood.core.messages.answers import LEAD, Answer
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Source
from draftwood.drafters.base import Drafter, DraftRows
from draftwood.drafters.lookup.answer_index import END, AnswerIndex

# An occurrence votes with the square of its match's length. So many votes go to a token that none of them has.
_UNSEEN_VOTES = 24.0
_BEFORE = np.arange(-LEAD, 0)


class AnswerDrafter(Drafter):
    def __init__(self, depth: int) -> None:
        self._steps, self._weights = np.arange(depth), np.random.default_rng(0).integers(1 << 62, size=depth)
        self._index: AnswerIndex | None = None

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._scopes = np.zeros(len(requests.lengths), np.int64)

    def follow(self, plan: StepPlan) -> None:
        for new in plan.admissions:
            self._scopes[new.slot] = new.answer_scope

    def remember(self, answer: Answer) -> None:
        self._index = self._index or AnswerIndex()
        self._index.add(answer)

    def forget_answers(self) -> None:
        self._index = None

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        if self._index is None or not len(asking := self._scopes[rows.slots].nonzero()[0]):
            return NO_DRAFTS
        slots = rows.slots[asking]
        positions = self.requests.lengths[slots, None] + _BEFORE
        newest = np.where(positions < 0, END - 1, self.requests.tokens[slots[:, None], positions.clip(min=0)])
        owners, ends, matched = self._index.matches(newest, self._scopes[slots])
        if not len(owners):
            return NO_DRAFTS
        longest = np.zeros(len(slots), int)
        np.maximum.at(longest, owners, matched)
        counts = 2 * matched >= longest[owners]  # Or many short matches would outvote the one that fits.
        owners, tokens = asking[owners[counts]], self._index.following(ends[counts], len(self._steps))
        votes = (matched[counts, None] + self._steps) ** 2.0  # All of these are [occurrences, depth].

        # Occurrences that have agreed so far are at the same node.
        _, firsts, nodes = np.unique(
            (((tokens + 2) * self._weights).cumsum(axis=1) + owners[:, None]).T, return_index=True, return_inverse=True
        )
        nodes = nodes.reshape(-1, len(tokens)).T
        above = np.concatenate([len(firsts) + owners[:, None], nodes[:, :-1]], axis=1)
        own, all_ = (np.bincount(each.ravel(), votes.ravel())[each] for each in (nodes, above))
        scores = (own / (all_ + _UNSEEN_VOTES) * (tokens != END)).cumprod(axis=1)

        step, chain = np.divmod(np.sort(firsts), len(tokens))
        # Calibration may yet raise a score.
        is_kept = (step < rows.depths[owners[chain]]) & (scores[chain, step] > budget.min_accept_prob / 2)
        step, chain = step[is_kept], chain[is_kept]
        numbers = np.full(len(firsts) + len(rows.slots), -1)
        numbers[nodes[chain, step]] = np.arange(len(step))
        at = chain, step
        return Drafts.of(owners[chain], tokens[at], numbers[above[at]], step + 1, Source.ANSWER, scores[at])
