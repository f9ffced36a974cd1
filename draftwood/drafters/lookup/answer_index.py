"""The latest answers, end to end in a ring, with hash chains that find where a run of tokens has ended in them.

A position counts all the tokens ever written, so it shows whether the ring still holds it. A chain can lead anywhere,
and only the scope and the tokens at a position make it a match.
"""

import numpy as np
from numpy.typing import NDArray

from draftwood.core.messages.answers import LEAD, Answer

CAPACITY = 1 << 20  # Tokens, of 36 bytes each.
END = -1  # Follows each answer.

_SUFFIXES = (2, 4, 8)  # Lengths that are indexed.
_RECENT = 16  # Occurrences examined for each.
_BUCKET_BITS = 18
_CHAINS, _BEFORE = np.arange(len(_SUFFIXES)), np.arange(-LEAD, 0)
# [tokens, suffixes]: a suffix's hash is the sum of its tokens times these.
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=(_SUFFIXES[-1], len(_SUFFIXES))) * (
    np.arange(_SUFFIXES[-1], 0, -1)[:, None] <= _SUFFIXES
)


class AnswerIndex:
    def __init__(self, capacity: int = CAPACITY) -> None:
        """The capacity is a power of two."""
        self._mask, self._written = capacity - 1, capacity  # So that position 0, which ends a chain, is too old.
        self._tokens, self._scopes = np.zeros(capacity, np.int32), np.zeros(capacity, np.int64)
        self._heads = np.zeros(len(_SUFFIXES) << _BUCKET_BITS, np.int64)  # The latest end with a hash.
        self._links = np.zeros((capacity, len(_SUFFIXES)), np.int64)  # By end: the previous one with its hash.

    def add(self, answer: Answer) -> None:
        """Of an answer that would push out most others, it keeps the start."""
        tokens = answer.tokens[: len(self._tokens) // 8]
        text = np.array([*[END] * (LEAD - len(answer.lead)), *answer.lead, *tokens, END])
        first, self._written = self._written + LEAD, self._written + len(text)
        places = np.arange(first - LEAD, self._written) & self._mask
        self._tokens[places], self._scopes[places] = text, 0
        self._scopes[places[LEAD:-1]] = answer.scope  # Only its own tokens are ever drafted.

        before = np.lib.stride_tricks.sliding_window_view(text[LEAD - _SUFFIXES[-1] : -2], _SUFFIXES[-1])
        keys = np.sort(_buckets(before, answer.scope) << 32 | np.arange(len(tokens))[:, None], axis=None)
        buckets, ends = keys >> 32, first + (keys & (1 << 32) - 1)
        previous = self._heads[buckets]
        np.copyto(previous[1:], ends[:-1], where=buckets[1:] == buckets[:-1])
        self._links[ends & self._mask, buckets >> _BUCKET_BITS], self._heads[buckets] = previous, ends

    def matches(self, newest: NDArray, scopes: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Runs that equal the last of the tokens `newest` [rows, `LEAD`]: for each, its row, its end and its length."""
        hops = [self._heads[_buckets(newest[:, -_SUFFIXES[-1] :], scopes[:, None])]]
        oldest = self._written - len(self._tokens) + LEAD
        while len(hops) < _RECENT and (len(hops) % 4 != 1 or hops[-1].max() >= oldest):
            hops.append(self._links[hops[-1] & self._mask, _CHAINS])
        found = np.sort(np.concatenate(hops, axis=1), axis=1)
        is_held = (found >= oldest) & (self._scopes[found & self._mask] == scopes[:, None])
        is_held[:, 1:] &= found[:, 1:] != found[:, :-1]
        rows, ends = is_held.nonzero()[0], found[is_held]
        differs = np.ones((len(rows), LEAD + 1), bool)
        differs[:, :-1] = (self._tokens[ends[:, None] + _BEFORE & self._mask] != newest[rows])[:, ::-1]
        is_match = (matched := differs.argmax(axis=1)) >= _SUFFIXES[0]
        return rows[is_match], ends[is_match], matched[is_match]

    def following(self, ends: NDArray, count: int) -> NDArray:
        """[ends, count]: the tokens from each on. Those after an `END` mean nothing."""
        return self._tokens[ends[:, None] + np.arange(count) & self._mask]


def _buckets(tokens: NDArray, scopes: NDArray | int) -> NDArray:
    """[texts, suffixes], from each one's last tokens."""
    return (tokens @ _WEIGHTS >> 40 ^ scopes) & (1 << _BUCKET_BITS) - 1 | _CHAINS << _BUCKET_BITS
