"""The rows of a cut-down head that follow the requests' text, so that it can draft in any language."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwood.core.messages.step import StepPlan


class Refill(NamedTuple):
    """Columns of the logits that stand for other tokens from now on."""

    columns: NDArray
    tokens: NDArray


class TextRows:
    """A cache of the whole head's rows, refilled in place so that graphs stay valid.

    A row stays after its requests have ended, since later ones are often in the same language. Such rows are the first
    to go, the least recently used first.
    """

    def __init__(
        self, token_ids: NDArray, first: int, vocab_size: int, write: Callable[[NDArray, NDArray], None]
    ) -> None:
        """Its rows are the head's from `first` on, whose `token_ids` it keeps up to date. `write` gives them tokens."""
        self._first, self._write_weights = first, write
        self._tokens, self._first_tokens = token_ids[self._first :], token_ids[self._first :].copy()
        self._is_rare = np.ones(vocab_size + 1, bool)  # The last is for all that the head cannot give.
        self._is_rare[token_ids[: self._first]] = self._is_rare[-1] = False
        self._row_of = np.full(vocab_size, -1)

    def allocate(self, slots: int) -> None:
        """Forgets all earlier text."""
        self._is_used = np.zeros((slots, len(self._tokens)), bool)  # By the request in each slot.
        self._last_uses, self._clock = -np.arange(len(self._tokens)), 0
        self._news: list[tuple[NDArray, NDArray]] = []
        self._write(np.arange(len(self._tokens)), self._first_tokens)

    def extend(self, slots: NDArray, tokens: NDArray) -> None:
        """The target now waits for its trees, so these are left for the next plan, which comes during its pass."""
        self._news.append((slots, tokens))

    def follow(self, plan: StepPlan) -> Refill | None:
        """Takes in the answers' newest tokens, and the text of the requests that the plan admits."""
        news, self._news = self._news, []
        if ended := [*dict(plan.released), *(new.slot for new in plan.admissions)]:
            self._is_used[ended] = False
            news = [(slots[kept], tokens[kept]) for slots, tokens in news for kept in [~np.isin(slots, ended)]]
        for new in plan.admissions:
            favoured = [token for token, bias in new.sampling.logit_bias if bias > 0]
            text = np.array([*new.tokens, *new.sampling.end_tokens, *favoured])
            news.append((np.full(len(text), new.slot), text))
        if not news:
            return None
        slots, tokens = map(np.concatenate, zip(*news, strict=True))
        is_rare = self._is_rare[np.minimum(tokens, len(self._row_of))]
        return self._use(slots[is_rare], tokens[is_rare]) if is_rare.any() else None

    def _use(self, slots: NDArray, tokens: NDArray) -> Refill | None:
        self._clock += 1
        self._note(slots, tokens)
        missing, counts = np.unique(tokens[self._row_of[tokens] < 0], return_counts=True)
        if not len(missing) or not (room := int((self._last_uses < self._clock).sum())):
            return None
        missing = missing[(-counts).argsort(kind="stable")[:room]]
        worth = self._last_uses + self._is_used.any(axis=0) * (self._clock + len(self._tokens))
        rows = worth.argpartition(len(missing) - 1)[: len(missing)]
        self._is_used[:, rows] = False
        self._write(rows, missing)
        self._note(slots, tokens)
        return Refill(self._first + rows, missing)

    def _note(self, slots: NDArray, tokens: NDArray) -> None:
        is_held = (rows := self._row_of[tokens]) >= 0
        self._is_used[slots[is_held], rows[is_held]], self._last_uses[rows[is_held]] = True, self._clock

    def _write(self, rows: NDArray, tokens: NDArray) -> None:
        self._row_of[self._tokens[rows]] = -1
        self._tokens[rows], self._row_of[tokens] = tokens, rows
        self._write_weights(rows, tokens)
