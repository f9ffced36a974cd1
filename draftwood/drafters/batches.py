"""The two kinds of pass that a draft model runs: over spans of requests' text, and over the nodes of their trees."""

from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import pages_for
from draftwood.core.request_table import RequestTable, Spans, ragged
from draftwood.drafters.trees.ranking import Search
from draftwood.kernels.layout import Arrays, Batch, Tensors
from draftwood.kernels.page_tables import PageTables


class TextFacts(NamedTuple):
    """What the host knows of a pass over text. Of a graph's, it knows only the bounds."""

    width: int  # Of the page table.
    row_bound: int
    extents: tuple[tuple[int, int, int], ...] = ()


def lay_out_text(requests: RequestTable, spans: Spans) -> tuple[Arrays, TextFacts]:
    counts = spans.ends - spans.starts
    row_starts, rows, offsets = ragged(counts)
    owners, positions = spans.slots[rows], spans.starts[rows] + offsets
    arrays = {"row_slots": spans.slots, "row_starts": row_starts, "row_lengths": spans.ends, "rows": rows}
    arrays |= {"reaches": positions + 1, **lay_out_entries(requests, owners, positions)}
    bounds, ends = row_starts.tolist(), spans.ends.tolist()
    return arrays, TextFacts(
        pages_for(max(ends)), int(counts.max()), tuple(zip(bounds, bounds[1:], ends, strict=False))
    )


def lay_out_entries(requests: RequestTable, slots: NDArray, positions: NDArray) -> Arrays:
    """For tokens that only write their cache entries, and so need no rows."""
    return {"owners": slots, "positions": positions, "tokens": requests.tokens[slots, positions]}


def blank_text(tokens: int, rows: int, spare: int) -> Arrays:
    """A padding token lies in no row, and writes to the spare slot's page."""
    blanks = {name: np.full(tokens, 0) for name in ("rows", "positions", "tokens", "reaches")}
    blanks |= {"row_slots": np.full(rows, spare), "row_starts": np.full(rows + 1, 0), "row_lengths": np.full(rows, 1)}
    return blanks | {"owners": np.full(tokens, spare)}


def entry_batch(pages: PageTables, inputs: Tensors) -> Batch:
    tokens, positions = inputs["tokens"], inputs["positions"]
    slots, none = pages.cache_slots(inputs["owners"], positions), tokens[:0]
    return Batch((), 0, none.view(0, 0), tokens, positions, slots, none, none.view(len(tokens), 0), none, none, none)


def text_batch(pages: PageTables, inputs: Tensors, facts: TextFacts) -> Batch:
    tokens = inputs["tokens"]
    return Batch(
        extents=facts.extents,
        row_bound=facts.row_bound,
        page_table=pages.rows(inputs["row_slots"], facts.width),
        tokens=tokens,
        positions=inputs["positions"],
        slots=pages.cache_slots(inputs["owners"], inputs["positions"]),
        prefix_lengths=inputs["reaches"],
        paths=tokens.new_empty(len(tokens), 0),
        row_starts=inputs["row_starts"],
        row_lengths=inputs["row_lengths"],
        outputs=inputs.get("outputs", tokens[:0]),
        causal_rows=tuple(end - first > 1 for first, end, _ in facts.extents),
    )


def flat_batch(
    search: Search, table: Tensor, lengths: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor, paths: Tensor
) -> Batch:
    """The same number of tokens for each row of the page table. All see that row's first `lengths` entries."""
    fan, count = len(tokens) // len(table), len(tokens)
    return Batch(
        extents=tuple((row * fan, row * fan + fan, bound) for row, bound in enumerate(search.bounds or ())),
        row_bound=fan,
        page_table=table,
        tokens=tokens,
        positions=positions,
        slots=slots,
        prefix_lengths=lengths.repeat_interleave(fan),
        paths=paths,
        row_starts=torch.arange(0, count + 1, fan, dtype=torch.int32, device=tokens.device),
        row_lengths=lengths.clamp(min=1),
        outputs=torch.arange(count, dtype=torch.int32, device=tokens.device),
        is_flat=True,
    )


class NodeBatches:
    """The passes over each depth of some rows' trees. Those with as many nodes share most of their tensors."""

    def __init__(
        self, search: Search, table: Tensor, lengths: Tensor, roots: Tensor, paths: Tensor, scratch: int
    ) -> None:
        """`roots` has each row's position at level 0, and `paths` what it sees outside its pages.

        Nodes take scratch slots from `scratch` on.
        """
        self._rows, self._roots, self._paths, self._scratch = (search, table, lengths), roots, paths, scratch
        self._by_size: dict[int, Batch] = {}

    def next(self, level: int, tokens: Tensor, parents: Tensor | None) -> Batch:
        """Takes what `Expand` does. Without parents, there is one node for each of the previous pass's."""
        size, above = len(tokens), self._paths if parents is None else self._paths[parents]
        slots = torch.arange(self._scratch, self._scratch + size, dtype=torch.int32, device=tokens.device)
        self._paths, self._scratch = torch.cat([above, slots[:, None]], dim=1), self._scratch + size
        if size not in self._by_size:
            roots = self._roots.repeat_interleave(size // len(self._roots))
            self._by_size[size] = flat_batch(*self._rows, tokens, roots, slots, self._paths)
        first = self._by_size[size]
        positions = first.positions + level if level else first.positions
        return replace(first, tokens=tokens, positions=positions, slots=slots, paths=self._paths)
