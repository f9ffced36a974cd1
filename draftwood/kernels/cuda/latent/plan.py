"""Cuts a batch into runs of rows, each of which is absorbed, or else expanded in pieces of bounded size."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from draftwood.kernels.layout import Batch, rows_of, upload


@dataclass(frozen=True, slots=True)
class Limits:
    """Which rows are expanded, and how much at a time."""

    # At DeepSeek's sizes, expanding a key costs as much as 171 queries save on it.
    least_tokens: int = 256
    # Expanded attention does not split a context, so a row with fewer tokens times heads leaves most of a card idle.
    # It stays absorbed if its context is more than `short_context` times its tokens.
    least_queries: int = 8192
    short_context: int = 8
    keys: int = 2**17  # Positions times heads in a piece: 84 MB at DeepSeek's sizes.


@dataclass(frozen=True, slots=True)
class Piece:
    """Positions of each of a run's rows, from `start` on, whose keys and values lie row after row."""

    start: int
    key_starts: Tensor  # [rows + 1]
    size: int
    longest: int  # Of the rows' shares.
    causal: bool  # It ends with the rows' own tokens. Any other piece lies before all of them.


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring rows, as a batch of their own. Without pieces they are absorbed."""

    first: int  # Its first token in the whole batch.
    batch: Batch
    pieces: tuple[Piece, ...] = ()
    capacity: int = 0  # No piece is larger. It is the same for every context, so the warm-up sees all the memory.


def plan(batch: Batch, heads: int, limits: Limits) -> list[Run]:
    """A row is expanded only if the host knows it for a prompt, which it does not in a graph."""
    expands = [
        causal and _pays(end - first, length, heads, limits)
        for causal, (first, end, length) in zip(batch.causal_rows, batch.extents, strict=False)
    ]
    if not any(expands):
        return [Run(0, batch)]
    runs, capacity = [], max(limits.keys // heads, batch.row_bound)
    for is_expanded, members in itertools.groupby(range(len(expands)), expands.__getitem__):
        rows = list(members)
        for group in _packed(rows, batch, capacity) if is_expanded else [rows]:
            own = rows_of(batch, slice(group[0], group[-1] + 1))
            pieces = tuple(_pieces(own, capacity)) if is_expanded else ()
            runs.append(Run(batch.extents[group[0]][0], own, pieces, capacity))
    return runs


def _pays(tokens: int, length: int, heads: int, limits: Limits) -> bool:
    fills_card = tokens * heads >= limits.least_queries
    return tokens >= limits.least_tokens and (fills_card or length <= limits.short_context * tokens)


def _packed(rows: list[int], batch: Batch, capacity: int) -> list[list[int]]:
    """Groups whose contexts fit into one piece together. A longer row is alone."""
    groups: list[list[int]] = []
    room = 0
    for row in rows:
        if (length := batch.extents[row][2]) > room:
            groups.append([])
            room = capacity
        groups[-1].append(row)
        room -= length
    return groups


def _pieces(batch: Batch, capacity: int) -> Iterator[Piece]:
    """A long row is cut from its end, so that one piece holds all its own tokens."""
    lengths = [length for *_, length in batch.extents]
    for stop in range(max(lengths), 0, -capacity):
        start = max(stop - capacity, 0)
        sizes = [min(length, stop) - start for length in lengths]
        key_starts = upload(np.cumsum([0, *sizes]), np.int32, batch.slots.device)
        yield Piece(start, key_starts, sum(sizes), max(sizes), stop == max(lengths))
