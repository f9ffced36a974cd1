"""Drafts from the text that a caller expects the answer to be, such as a file before an edit."""

import numpy as np
from numpy.typing import NDArray

from draftwood.core.drafts import NO_DRAFTS, Drafts, concatenate, merge
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.tree import Source
from draftwood.drafters.base import Drafter, DraftRows

_LONGEST_MATCH = 24
_FIRST_RUN = 4  # An answer is trusted to begin as predicted as if so many tokens had matched.
_SURE_RUN = 12  # After so many tokens in step, no other place is looked for.
_LEAST_MERIT = 3  # Of a match that it moves to.
_FAINT = 0.5  # The merit of a mere guess.
_NEARBY = np.arange(-8, 24)  # Of a suffix's occurrences, around the place.
_SUFFIXES = (1, 4)  # Lengths that are indexed. The longer finds a place that is far away.
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=(_SUFFIXES[-1], len(_SUFFIXES))) * (
    np.arange(_SUFFIXES[-1], 0, -1)[:, None] <= _SUFFIXES
)


class Prediction:
    """It keeps the place that the answer has reached, and finds it again after an edit, in time that does not grow."""

    def __init__(self, tokens: NDArray) -> None:
        text = np.append(np.full(_LONGEST_MATCH, -1), tokens)
        self.tokens = text[_LONGEST_MATCH:]
        self._before = np.lib.stride_tricks.sliding_window_view(text, _LONGEST_MATCH)  # By place.
        self._keys = np.sort(_keys(self._before[1:-1], np.arange(1, len(tokens))[:, None]), axis=None)
        self._place, self._run, self._seen = 0, _FIRST_RUN, 0

    def places(self, answer: NDArray) -> list[tuple[int, float]]:
        """Where the answer may go on, each with its merit, which is about the number of tokens that speak for it."""
        news, self._seen = answer[self._seen :], len(answer)
        expected = self.tokens[self._place : self._place + len(news)]
        agreed = int(np.append(news[: len(expected)] != expected, True).argmax())
        self._place, self._run = self._place + agreed, self._run + agreed if agreed == len(news) else 0
        found = [] if self._run >= _SURE_RUN else self._search(answer)
        if found and found[0][1] > max(self._run, _LEAST_MERIT):
            (self._place, merit), found = found[0], found[1:]
            self._run = int(merit)
        # After an insertion it goes on where it left off.
        return [(self._place, max(self._run, _FAINT)), *(each for each in found if each[1] > self._run)]

    def _search(self, answer: NDArray) -> list[tuple[int, float]]:
        """The two best other places. An edit mostly skips a little of the text, and seldom goes back."""
        if not len(self._keys):
            return []
        newest = np.append(np.full(_LONGEST_MATCH, -2), answer[-_LONGEST_MATCH:])[-_LONGEST_MATCH:]
        around = self._keys.searchsorted(_keys(newest, self._place))[:, None] + _NEARBY
        places = np.unique(self._keys.take(around, mode="clip") & (1 << 32) - 1)
        differs = np.ones((len(places), _LONGEST_MATCH + 1), bool)
        differs[:, :-1] = (self._before[places] != newest)[:, ::-1]
        matched, ahead = differs.argmax(axis=1), places - self._place
        merits = matched / (1 + np.log2(1 + np.maximum(ahead, -4 * ahead) / 16) / 4) * (ahead != 0)
        return [(int(places[best]), float(merits[best])) for best in (-merits).argsort()[:2] if merits[best]]


def _keys(texts: NDArray, places: NDArray | int) -> NDArray:
    """[texts, suffixes]: a hash of each one's last tokens, and then its place."""
    return texts[..., -_SUFFIXES[-1] :] @ _WEIGHTS >> 32 << 32 | places


class PredictionDrafter(Drafter):
    def __init__(self) -> None:
        self._by_slot: dict[int, Prediction] = {}

    def release(self, slot: int, length: int) -> None:
        self._by_slot.pop(slot, None)

    def follow(self, plan: StepPlan) -> None:
        for new in plan.admissions:
            self._by_slot.pop(new.slot, None)
            if new.prediction:
                self._by_slot[new.slot] = Prediction(np.frombuffer(new.prediction, np.int32))

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        chains, branches = [], False
        for row, slot in enumerate(rows.slots.tolist() if self._by_slot else ()):
            if prediction := self._by_slot.get(slot):
                places = prediction.places(self.requests.text(slot)[self.requests.admissions[slot].num_prompt_tokens :])
                branches |= len(places) > 1
                for place, merit in places:
                    tokens = prediction.tokens[place : place + rows.depths[row]]
                    # A run is as likely to double as it was to get this far. Calibration may yet raise a score.
                    scores = merit / (merit + np.arange(1, len(tokens) + 1))
                    steps = (scores > budget.min_accept_prob / 2).nonzero()[0]
                    chains.append(Drafts.of(row, tokens[steps], steps - 1, steps + 1, Source.PREDICTION, scores[steps]))
        if not chains:
            return NO_DRAFTS
        return merge(concatenate(chains)) if branches else concatenate(chains)
