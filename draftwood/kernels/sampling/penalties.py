"""Penalty counts, bias and `min_tokens` by request slot, kept on the device. Target and drafter each have their own."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.messages.step import Admission, StepPlan
from draftwood.core.request_table import lazy_zeros
from draftwood.kernels.interface import IN_PROMPT, IS_END, ONE_USE, Kernels, Penalties
from draftwood.kernels.layout import stage, upload


class PenaltyState:
    def __init__(self, kernels: Kernels, slots: int, vocab_size: int, token_ids: NDArray) -> None:
        """`token_ids` has the token of each column of the logits. The slot after the last is for padding."""
        self._kernels, shape = kernels, (slots + 1, len(token_ids) + 1)
        self._host_columns = np.full(vocab_size + 1, len(token_ids), np.int32)  # The last is for the token -1.
        self._host_columns[token_ids] = np.arange(len(token_ids))
        self._columns = upload(self._host_columns, np.int32, kernels.device)
        history, bias = kernels.zeros(shape, torch.int32), kernels.zeros(shape, torch.float32)
        self._tables = Penalties(history, bias, kernels.zeros((slots + 1, 4), torch.float32))
        self._active: set[int] = set()

    @property
    def is_in_use(self) -> bool:
        return bool(self._active)

    def follow(self, plan: StepPlan) -> None:
        """A request without penalties costs nothing."""
        for slot in self._active.intersection([*dict(plan.released), *(new.slot for new in plan.admissions)]):
            self._active.remove(slot)
            self._tables.terms[slot].zero_()
        for new in plan.admissions:
            if new.sampling.penalizes:
                self._active.add(new.slot)
                self._fill(new)

    def count(self, slots: Tensor, tokens: Tensor) -> None:
        """Adds tokens to their answers."""
        history = self._tables.history
        places = slots.long() * history.shape[1] + self._columns[tokens]
        history.view(-1).index_add_(0, places, torch.full_like(tokens, ONE_USE))

    def extend(self, slots: NDArray, tokens: NDArray) -> None:
        """As `count`, from the host."""
        if self._active:
            self.count(**stage({"slots": slots, "tokens": tokens}, self._kernels.device))

    def apply(self, logits: Tensor, slots: Tensor, branches: Tensor, short: Tensor) -> None:
        """As `Kernels.penalize`, but the branches are tokens, padded with -1."""
        self._kernels.penalize(logits, self._tables, slots, self._columns[branches], short)

    def _fill(self, new: Admission) -> None:
        s, tables = new.sampling, self._tables
        history, bias = _first_rows(new, self._host_columns, tables.history.shape[1])
        terms = np.array([1.0, s.repetition_penalty, s.frequency_penalty, s.presence_penalty])
        for name, row in stage({"history": history, "bias": bias, "terms": terms}, self._kernels.device).items():
            getattr(tables, name)[new.slot] = row


class MovablePenaltyState(PenaltyState):
    """For logits whose columns change their tokens. The host keeps the tables by token, for those that come later."""

    def __init__(self, kernels: Kernels, slots: int, vocab_size: int, token_ids: NDArray) -> None:
        super().__init__(kernels, slots, vocab_size, token_ids)
        self._token_ids, shape = token_ids.copy(), (slots + 1, vocab_size + 1)
        self._history, self._bias = lazy_zeros(*shape), lazy_zeros(*shape).view(np.float32)

    def extend(self, slots: NDArray, tokens: NDArray) -> None:
        super().extend(slots, tokens)
        if self._active:
            np.add.at(self._history, (slots, tokens), np.int32(ONE_USE))

    def move(self, columns: NDArray, tokens: NDArray) -> None:
        """Gives these columns to tokens that had none."""
        changed = np.concatenate([self._token_ids[columns], tokens])
        self._host_columns[self._token_ids[columns]] = len(self._token_ids)
        self._token_ids[columns], self._host_columns[tokens] = tokens, columns
        arrays = {"tokens": changed, "their_columns": self._host_columns[changed]}
        if self._active:
            slots = np.array([*self._active])[:, None]
            arrays |= {"slots": slots, "columns": columns}
            arrays |= {"history": self._history[slots, tokens], "bias": self._bias[slots, tokens]}
        staged = stage(arrays, self._kernels.device)
        self._columns[staged["tokens"]] = staged["their_columns"]
        if self._active:
            places = staged["slots"], staged["columns"]
            self._tables.history[places], self._tables.bias[places] = staged["history"], staged["bias"]

    def _fill(self, new: Admission) -> None:
        super()._fill(new)
        width = self._history.shape[1]
        self._history[new.slot], self._bias[new.slot] = _first_rows(new, np.arange(width), width)


def _first_rows(new: Admission, columns: NDArray, width: int) -> tuple[NDArray, NDArray]:
    """A request's history and bias, given each token's column."""
    s, text = new.sampling, columns[np.array(new.tokens, int)]
    history, bias = ONE_USE * np.bincount(text[new.num_prompt_tokens :], minlength=width), np.zeros(width)
    history[text[: new.num_prompt_tokens]] |= IN_PROMPT * (s.repetition_penalty != 1)
    history[columns[[*s.end_tokens]]] |= IS_END
    bias[columns[[token for token, _ in s.logit_bias]]] = [value for _, value in s.logit_bias]
    return history, bias
