"""From a drafter's logits to each node's likeliest children, under the target's own penalties, filters and noise."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.light.text_rows import TextRows
from draftwood.kernels.interface import Draw, Kernels
from draftwood.kernels.layout import Arrays, Tensors, stage, upload
from draftwood.kernels.sampling.draws import blank_draws, blank_filters, draw_arrays, filter_arrays, filters_of
from draftwood.kernels.sampling.penalties import MovablePenaltyState, PenaltyState

# The target takes the argmax of its scores. The drafter's favourite is that argmax more often than its own softmax
# says, so scores are sharpened before they are read as acceptance probabilities.
_SHARPNESS = 1.2
_FILTERS = [*blank_filters(0)]
_RUN = 16  # Tokens by which a request may grow before its inputs have to be prepared again.


class _Prepared(NamedTuple):
    slots: bytes
    lengths: NDArray
    arrays: Arrays


class Search(NamedTuple):
    """What the host fixes of a proposal. The defaults are those of a graph, which must serve any requests."""

    depth: int
    width: int  # The children of a node, and the nodes of a depth that get children.
    row_nodes: int  # That a row may verify.
    nodes: int  # Candidates to keep for a row.
    pages: int  # No request has more.
    filters: bool
    penalizes: bool
    is_noisy: bool = True
    bounds: Sequence[int] | None = None  # Each row's length.
    fan: Callable[[Sequence[Tensor], int], int] | None = None  # See `DepthPolicy.fan`.


class Ranker:
    def __init__(
        self,
        kernels: Kernels,
        requests: RequestTable,
        vocab_size: int,
        token_ids: NDArray,
        text_rows: TextRows | None,
        shares_noise: bool,
        depth: int,
    ) -> None:
        """`token_ids` has the target's id for each of the drafter's logits, some of which `text_rows` may change."""
        self._kernels, self._requests, self._shares_noise = kernels, requests, shares_noise
        self._ahead = np.arange(depth + _RUN)[:, None]
        self._ready: _Prepared | None = None
        if text_rows:
            text_rows.allocate(len(requests.lengths))
        is_reduced = bool(text_rows) or not np.array_equal(token_ids, np.arange(len(token_ids)))
        self._token_ids = upload(token_ids.copy(), np.int32, kernels.device) if is_reduced else None
        self._text_rows, kind = text_rows, MovablePenaltyState if text_rows else PenaltyState
        self.penalties = kind(kernels, len(requests.lengths), vocab_size, token_ids)

    def follow(self, plan: StepPlan) -> None:
        """Prepares the inputs that the plan's rows will most likely need, before their lengths are known."""
        self.penalties.follow(plan)
        if self._text_rows and (refill := self._text_rows.follow(plan)):
            assert isinstance(self.penalties, MovablePenaltyState) and self._token_ids is not None
            self.penalties.move(*refill)
            changes = stage(refill._asdict(), self._kernels.device)
            self._token_ids[changes["columns"]] = changes["tokens"]
        slots = np.array([row.slot for row in plan.rows if row.depth and row.drafter_reads], int)
        self._ready = self._prepare(slots, self._requests.lengths[slots]) if len(slots) else None

    def extend(self, slots: NDArray, tokens: NDArray) -> None:
        self.penalties.extend(slots, tokens)
        if self._text_rows:
            self._text_rows.extend(slots, tokens)

    def arrays(self, slots: NDArray, lengths: NDArray, depth: int) -> Arrays:
        """Its inputs for requests of these lengths. They are by row, or by depth and row."""
        ready = self._ready
        if ready is None or ready.slots != slots.tobytes() or (grown := lengths - ready.lengths).max() > _RUN:
            ready, grown = self._prepare(slots, lengths), lengths * 0
        at = (self._ahead[:depth] + grown, np.arange(len(slots)))
        return {**ready.arrays, "keys": ready.arrays["keys"][at], "short": ready.arrays["short"][at]}

    def _prepare(self, slots: NDArray, lengths: NDArray) -> _Prepared:
        sampling, positions = self._requests.sampling[slots], lengths + self._ahead
        arrays = draw_arrays(sampling, positions, _SHARPNESS)
        arrays["noise_scales"] *= self._shares_noise
        arrays["short"] = positions < sampling["may_end_from"]
        return _Prepared(
            slots.tobytes(), lengths, arrays | filter_arrays(sampling) if sampling["filters"].any() else arrays
        )

    def blanks(self, rows: int, depth: int) -> Arrays:
        return blank_draws(depth, rows) | blank_filters(rows) | {"short": np.full((depth, rows), 0)}

    def by_node(self, search: Search, inputs: Tensors, fan: int) -> Tensors:
        """What `rank` takes for so many nodes in each row. It serves every depth that has as many."""
        names = ["scales", "noise_scales", *["slots"] * search.penalizes, *_FILTERS * search.filters]
        return {**inputs, **{name: inputs[name].repeat_interleave(fan) for name in names if fan > 1}}

    def rank(
        self, search: Search, inputs: Tensors, logits: Tensor, levels: range, branches: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """Tokens and their log probabilities [rows, nodes, k], best first, from logits [rows * nodes, tokens].

        A row has a node at each of the levels, or all its nodes at one. `branches` has the drafts that lead to each.
        """
        kernels, count = self._kernels, len(inputs["lengths"])
        fan = len(logits) // count

        def at_levels(name: str) -> Tensor:
            return inputs[name][levels.start : levels.stop].T.repeat_interleave(fan // len(levels), dim=1).flatten()

        if search.penalizes:
            branches = inputs["slots"].new_full((len(logits), 1), -1) if branches is None else branches
            self.penalties.apply(logits, inputs["slots"], branches, at_levels("short"))
        if search.filters:
            logits = kernels.truncate(logits, filters_of(inputs))
        draw = Draw(inputs["scales"], inputs["noise_scales"], at_levels("keys"), search.is_noisy, self._token_ids)
        scores, tokens, log_totals = kernels.top_scores(logits, draw, 0, k)
        logs = (scores - log_totals[:, None]).nan_to_num_(-torch.inf, 0, -torch.inf).clamp_(max=0)
        return self.tokens_of(tokens).view(count, fan, -1), logs.view(count, fan, -1)

    def tokens_of(self, columns: Tensor) -> Tensor:
        """The target's ids that these columns of the logits stand for."""
        return columns if self._token_ids is None else self._token_ids[columns]
