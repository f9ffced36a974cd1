"""Where each short run of a request's tokens has ended, as hash chains like those of LZ77.

Each token is indexed once, some steps late, so that no step waits for it. The newest are compared one by one instead.
All of a step's requests are looked up at once, and the work does not grow with their texts.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftwood.core.request_table import RequestTable, Spans, lazy_zeros

LONGEST_MATCH = 24
_RECENT = 16  # Occurrences examined for each suffix.
_SUFFIXES = (1, 2, 4)  # Lengths that are indexed. The longer ones reach old matches that the shorter have crowded out.
_BUCKET_BITS = 15
_UNINDEXED = np.arange(1, 33)  # So many of the newest ends need not be in the chains.
_BATCH = 64  # Tokens.
_LOW = (1 << 32) - 1
_CHAINS = np.arange(len(_SUFFIXES))
# [tokens, suffixes]: a suffix's hash is the sum of its tokens times these.
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=(_SUFFIXES[-1], len(_SUFFIXES))) * (
    np.arange(_SUFFIXES[-1], 0, -1)[:, None] <= _SUFFIXES
)


class NgramIndex:
    def __init__(self, requests: RequestTable) -> None:
        (slots, length), self._requests = requests.tokens.shape, requests
        self._indexed = np.zeros(slots, int)  # The latest end in the chains.
        self._text = lazy_zeros(slots, LONGEST_MATCH + length)  # Each token plus 1, after zeros that match none.
        self._before = np.lib.stride_tricks.sliding_window_view(self._text, LONGEST_MATCH, axis=1)  # By end.
        self._heads = lazy_zeros(slots, len(_SUFFIXES) << _BUCKET_BITS)  # The latest end with a hash, or 0.
        self._links = lazy_zeros(slots * len(_SUFFIXES), length + 1)  # By end: the previous one with its hash.

    def admit(self, slot: int) -> None:
        if self._indexed[slot]:
            self._heads[slot], self._indexed[slot] = 0, 0
        text = self._requests.text(slot)
        self._text[slot, LONGEST_MATCH : LONGEST_MATCH + len(text)] = text + 1

    def append(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._text[slots, positions + LONGEST_MATCH] = tokens + 1

    def update_if_due(self, lengths: Sequence[tuple[int, int]], growth: int) -> None:
        """Takes slots and their lengths. Indexes them if that is worth the call, or if one may fall too far behind."""
        indexed = self._indexed.tolist()
        behind = [length - indexed[slot] for slot, length in lengths]
        if sum(behind) > _BATCH or max(behind, default=0) + growth > len(_UNINDEXED):
            self._update(*np.array(lengths).T)

    def _update(self, slots: NDArray, lengths: NDArray) -> None:
        """Indexes the ends before these lengths."""
        starts = self._indexed[slots]
        self._indexed[slots] = latest = np.maximum(lengths - 1, starts)
        owners, ends = Spans(slots, starts + 1, latest + 1).positions()
        buckets = (owners[:, None] * len(_SUFFIXES) + _CHAINS).astype(np.int64) << _BUCKET_BITS | _hashes(
            self._before[owners, ends, -_SUFFIXES[-1] :]
        )
        keys = np.sort(buckets << 32 | ends[:, None], axis=None)
        buckets, ends, heads = keys >> 32, keys & _LOW, self._heads.reshape(-1)
        previous = heads[buckets]
        np.copyto(previous[1:], ends[:-1], "unsafe", where=buckets[1:] == buckets[:-1])
        self._links[buckets >> _BUCKET_BITS, ends], heads[buckets] = previous, ends

    def matches(self, slots: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Earlier runs that equal the newest tokens: for each, an index into `slots`, its end and its length.

        They come row after row, longest first and then latest first.
        """
        if (gap := int((lengths - self._indexed[slots]).max())) > len(_UNINDEXED):
            self._update(slots, lengths)
            gap = 0
        links, newest, chains = (
            self._links.reshape(-1),
            self._before[slots, lengths],
            slots[:, None] * len(_SUFFIXES) + _CHAINS,
        )
        hops = [self._heads.reshape(-1)[chains << _BUCKET_BITS | _hashes(newest[:, -_SUFFIXES[-1] :])]]
        chains *= self._links.shape[1]
        while len(hops) < _RECENT and (len(hops) % 4 != 1 or hops[-1].any()):
            hops.append(links[chains + hops[-1]])
        found = np.concatenate([*hops, np.maximum(lengths[:, None] - _UNINDEXED[:gap], 0)], axis=1)
        found *= self._text[slots[:, None], found + (LONGEST_MATCH - 1)] == newest[:, -1:]  # The others match nothing.
        found.sort(axis=1)
        found[:, 1:] *= found[:, 1:] != found[:, :-1]
        rows, columns = found.nonzero()
        ends = found[rows, columns]
        differs = np.ones((len(rows), LONGEST_MATCH + 1), bool)
        differs[:, :-1] = (self._before[slots[rows], ends] != newest[rows])[:, ::-1]
        matched = differs.argmax(axis=1)
        order = ((rows * (LONGEST_MATCH + 1) - matched << 32) - ends).argsort()
        return rows[order], ends[order], matched[order]


def _hashes(tokens: NDArray) -> NDArray:
    """[texts, suffixes], from each one's last tokens."""
    return tokens @ _WEIGHTS >> 40 & (1 << _BUCKET_BITS) - 1
