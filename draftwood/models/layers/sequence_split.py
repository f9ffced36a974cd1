"""What one rank holds of a pass, when a cache's pages are dealt out among the ranks.

Page p is the page p // ranks of the rank p % ranks. Every rank has the scratch slots, after its own pages.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.kernels.group import Group
from draftwood.kernels.layout import Batch, rows_of, upload
from draftwood.models.layers.caches import AcceptedPaths

# Each of a row's queries would cross the link twice, and be absorbed, which takes three times the arithmetic. So a
# prompt gathers its context instead, unless that has more than so many entries for each query.
_ENTRIES_A_QUERY = 4
_UNEVENNESS = 1.25  # Every rank sends as many pages as the one that holds most. There is room for so many contexts.


class Run(NamedTuple):
    """Neighbouring rows. Either their queries go to the pages, or, if it has `gathered`, the pages come to them."""

    tokens: slice
    local: Batch  # In this rank's cache.
    sent_pages: Tensor | None = None
    gathered: Batch | None = None  # In all the ranks' sent pages, end to end.

    def take(self, *by_token: Tensor) -> list[Tensor]:
        """Its part of each. That is a copy, since Triton would compile a kernel again for each view's alignment."""
        return [each if len(each) == len(self.local.slots) else each[self.tokens].clone() for each in by_token]


class SequenceSplit:
    """One for all the layers of a model. It works a pass out once."""

    own_pages: int
    _first_scratch_slot: int

    def __init__(self, group: Group, heads: int, context_length: int) -> None:
        """`heads` are all the ranks' together."""
        self.group, self._heads = group, heads
        self.most_heads = -(-heads // group.size)  # Of a rank.
        self.most_sent = int(_UNEVENNESS * pages_for(context_length) / group.size) + 2  # Pages, by a rank in a run.
        self._runs: tuple[Batch, list[Run]] | None = None
        self._moves: tuple[AcceptedPaths, tuple[Tensor, Tensor]] | None = None

    def resize(self, num_pages: int, shares: Sequence[int]) -> None:
        """`shares` are the ranks' numbers of pages. Without them, every page below `num_pages` exists."""
        self.own_pages = max(shares[self.group.rank], 1) if shares else -(-num_pages // self.group.size)
        self._first_scratch_slot, self._runs, self._moves = num_pages * PAGE_SIZE, None, None

    @contextlib.contextmanager
    def without_gathering(self) -> Iterator[None]:
        """For a warm-up, whose contexts are too short for a prompt to send its queries."""
        most, self.most_sent = self.most_sent, 0
        try:
            yield
        finally:
            self.most_sent = most

    def runs(self, batch: Batch) -> list[Run]:
        """The same on every rank, but for their tensors."""
        if self._runs is None or self._runs[0] is not batch:
            self._runs = batch, [*self._cut(batch)] if batch.extents else [Run(slice(None), self._local(batch))]
        return self._runs[1]

    def moves(self, paths: AcceptedPaths) -> tuple[Tensor, Tensor]:
        if self._moves is None or self._moves[0] is not paths:
            self._moves = paths, (self._slots(paths.sources), self._slots(paths.destinations))
        return self._moves[1]

    def _cut(self, batch: Batch) -> Iterator[Run]:
        first, sent = 0, self._pages_to_send(batch, 0)
        for row in range(1, len(batch.extents)):
            own = self._pages_to_send(batch, row)
            if sent is not None and own is not None and (sent + own).max() <= self.most_sent:
                sent += own
            elif sent is not None or own is not None:
                yield self._run(batch, slice(first, row), gathers=sent is not None)
                first, sent = row, own
        yield self._run(batch, slice(first, len(batch.extents)), gathers=sent is not None)

    def _pages_to_send(self, batch: Batch, row: int) -> NDArray | None:
        """How many each rank holds, if the row is to gather them."""
        first, end, length = batch.extents[row]
        is_prompt, queries = batch.causal_rows and batch.causal_rows[row], self._heads * (end - first)
        if not is_prompt or length > _ENTRIES_A_QUERY * queries:
            return None
        counts = np.bincount(batch.host_pages[row][: pages_for(length)] % self.group.size, minlength=self.group.size)
        return counts if counts.max() <= self.most_sent else None

    def _run(self, whole: Batch, rows: slice, *, gathers: bool) -> Run:
        batch, size, device = rows_of(whole, rows), self.group.size, whole.slots.device
        tokens = slice(whole.extents[rows.start][0], whole.extents[rows.stop - 1][1])
        if not gathers:
            return Run(tokens, self._local(batch))
        used = [pages[: pages_for(length)] for pages, (*_, length) in zip(batch.host_pages, batch.extents, strict=True)]
        pages, places = np.unique(np.concatenate(used)), np.zeros(self._first_scratch_slot // PAGE_SIZE, np.int32)
        by_rank = [pages[pages % size == rank] for rank in range(size)]
        count, own = max(map(len, by_rank)), by_rank[self.group.rank]
        for rank, held in enumerate(by_rank):
            places[held] = rank * count + np.arange(len(held))
        moved = upload(places, np.int32, device)
        slots = torch.add(batch.slots % PAGE_SIZE, moved[batch.slots // PAGE_SIZE], alpha=PAGE_SIZE)
        gathered = replace(batch, page_table=moved[batch.page_table], slots=slots, host_pages=())
        sent_pages = upload(np.pad(own // size, (0, count - len(own))), np.int32, device)
        return Run(tokens, replace(batch, slots=self._slots(batch.slots)), sent_pages, gathered)

    def _local(self, batch: Batch) -> Batch:
        """Keys carry their positions, so a rank's pages can be packed together, as if they were a shorter text."""
        (rows, width), size, rank = batch.page_table.shape, self.group.size, self.group.rank
        is_own = batch.page_table % size == rank
        counts = is_own.cumsum(dim=1)
        table = batch.page_table.new_zeros(rows, width + 1)  # The first column takes the other ranks' pages.
        table.scatter_(1, counts * is_own, batch.page_table // size)

        lengths = batch.prefix_lengths
        tokens = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)
        owners = torch.searchsorted(batch.row_starts, tokens, right=True).clamp_(max=rows) - 1
        last = (lengths - 1).clamp_(min=0) // PAGE_SIZE
        held = (counts[owners, last] * PAGE_SIZE - is_own[owners, last] * (-lengths % PAGE_SIZE)) * (lengths > 0)
        return replace(
            batch,
            extents=tuple(map(self._local_extent, batch.extents, batch.host_pages)),
            page_table=table[:, 1:].contiguous(),
            slots=self._slots(batch.slots),
            prefix_lengths=held.int(),
            # The last rank counts the trees, since it has the fewest pages if it shares its GPU with the drafter.
            paths=self._slots(batch.paths) if rank == size - 1 else batch.paths.new_empty(len(lengths), 0),
            causal_rows=(),
            host_pages=(),
        )

    def _local_extent(self, extent: tuple[int, int, int], pages: NDArray) -> tuple[int, int, int]:
        first, end, length = extent
        is_own = pages[: pages_for(length)] % self.group.size == self.group.rank
        return first, end, int(is_own.sum() * PAGE_SIZE - is_own[-1:].sum() * (-length % PAGE_SIZE))

    def _slots(self, slots: Tensor) -> Tensor:
        """Another rank's become -1, and -1 stays."""
        pages, size, scratch = slots // PAGE_SIZE, self.group.size, slots - self._first_scratch_slot
        on_pages = torch.add(slots % PAGE_SIZE, pages // size, alpha=PAGE_SIZE)
        on_pages = torch.where((pages % size == self.group.rank) & (slots >= 0), on_pages, -1)
        return torch.where(scratch >= 0, scratch + self.own_pages * PAGE_SIZE, on_pages)
