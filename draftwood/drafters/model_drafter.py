"""What all draft models share. A whole proposal is one function of tensors, so one graph, which the host reads once."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.drafts import Drafts
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.batches import TextFacts, blank_text, lay_out_entries, lay_out_text
from draftwood.drafters.coverage import Coverage
from draftwood.drafters.light.text_rows import TextRows
from draftwood.drafters.pages import DraftPages, PooledPages
from draftwood.drafters.trees.depth import DepthPolicy
from draftwood.drafters.trees.growth import unpack_trees
from draftwood.drafters.trees.ranking import Ranker, Search
from draftwood.kernels import moments
from draftwood.kernels.graphs import Graphs, bucket_for, sizes_up_to
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Arrays, Tensors, stage, upload
from draftwood.models.layers.caches import LayerCache, total_costs

GRAPH_TOKENS = 512  # In a drafter's pass. Each has a row of logits.
SURPLUS = 4  # Under a grammar, this many times the candidates, so that legal ones can replace the illegal.


class ModelDrafter(Drafter):
    _grows = True  # Each depth takes a pass.
    _is_gapless = False  # It cannot attend around positions that have no entries.
    _most_pages: int | None = None

    def __init__(
        self,
        spec: DrafterSpec,
        kernels: Kernels,
        caches: Sequence[LayerCache],
        vocab_size: int,
        token_ids: NDArray,
        text_rows: TextRows | None,
        row_scratch: int,
    ) -> None:
        """`token_ids` has the target's id for each of its logits, some of which `text_rows` may change.

        A row takes so many scratch slots.
        """
        self._spec, self._kernels, self._caches, self._row_scratch = spec, kernels, caches, row_scratch
        self._vocabulary, self._text_rows, self._pass_tokens = (vocab_size, token_ids), text_rows, spec.width
        self.cache_costs = total_costs(caches)

    def limit_pages(self, count: int | None) -> None:
        self._most_pages = count

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self.graphs = Graphs(self._kernels)  # The old ones hold the addresses of the old caches.
        self._row_sizes: Sequence[int] = ()
        given, most = (self._kernels, requests, num_pages), self._most_pages
        self._pages = PooledPages(*given, most, is_gapless=self._is_gapless) if most else DraftPages(*given)
        self._spare_page, self._first_scratch_slot = self._pages.num_places - 1, self._pages.num_places * PAGE_SIZE
        spec = self._spec
        self._ranker = Ranker(
            self._kernels, requests, *self._vocabulary, self._text_rows, spec.shares_noise, spec.depth
        )
        self._depth = DepthPolicy(self._spec.depth, self._grows and self._kernels.is_asynchronous)
        self._allocate_caches(self._pages.num_places, self._pages.spare * self._row_scratch)

    def _allocate_caches(self, num_pages: int, num_nodes: int) -> None:
        for cache in self._caches:
            cache.allocate(num_pages, num_nodes)

    def capture(self, rows: int) -> None:
        if not self._kernels.captures or not (most := min(rows, GRAPH_TOKENS // self._pass_tokens)):
            return
        self._row_sizes = [*(size for size in sizes_up_to(most) if size < most and size.bit_count() == 1), most]
        nodes, spare = self._spec.tree_size - 1, self._pages.spare
        width, pages = self._spec.width, self._pages.width
        # One graph applies both filters and penalties, and the other saves their launches.
        for size, depth, adjusts in itertools.product(self._row_sizes[::-1], self._depth.choices, (True, False)):
            search = Search(depth, width, nodes, SURPLUS * nodes, pages, filters=adjusts, penalizes=adjusts)
            blanks = {name: np.full(size, 0) for name in ("roots", "depths", "steered")}
            blanks |= {"slots": np.full(size, spare), "lengths": np.full(size, 1)}
            blanks |= {**self._ranker.blanks(size, depth), **self._blanks(size)}
            self.graphs.capture((size, depth, adjusts), blanks, functools.partial(self._propose, search))

    def release(self, slot: int, length: int) -> None:
        self._pages.release(slot)

    def follow(self, plan: StepPlan) -> None:
        self._pages.follow(plan)
        self._ranker.follow(plan)
        if places := self._pages.blanked(plan):
            self._forget(places)

    def _claim(self, slots: NDArray, positions: NDArray) -> NDArray | None:
        """Before these are written: which of them can be, unless all can."""
        has_place, places = self._pages.claim(slots, positions)
        if places:
            self._forget(places)
        return has_place

    def _forget(self, places: Sequence[int]) -> None:
        """These pages of its cache are to hold another text."""
        raise NotImplementedError

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        self._ranker.extend(slots, tokens)

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        return self.launch(rows, budget)()

    def launch(self, rows: DraftRows, budget: Budget) -> Callable[[], Drafts]:
        """Gives the device a proposal to make. The result waits for it and reads it."""
        return self._launch(rows, budget, {}, may_replay=True)

    def _launch(self, rows: DraftRows, budget: Budget, own: Arrays, *, may_replay: bool) -> Callable[[], Drafts]:
        kernels, slots, count = self._kernels, rows.slots, len(rows.slots)
        lengths, depth = self.requests.lengths[slots], self._depth.choose(budget, count)
        size = bucket_for(count, self._row_sizes) if may_replay else None
        depth = depth if size else min(depth, max(int(rows.depths.max()), 1))
        arrays = {"slots": slots, "lengths": lengths, "roots": self.requests.tokens[slots, lengths - 1]}
        arrays |= {"depths": rows.depths, "steered": rows.steered, **own, **self._ranker.arrays(slots, lengths, depth)}
        filters, penalizes, began = "top_k" in arrays, self._ranker.penalties.is_in_use, kernels.now()
        if size:
            packed = self.graphs.replay((size, depth, filters or penalizes), arrays)
        else:
            search = Search(
                depth,
                self._spec.width,
                budget.row_nodes,
                budget.row_nodes * (SURPLUS if rows.steered.any() else 1),
                pages_for(int(lengths.max())),
                filters=filters,
                is_noisy=bool(arrays["noise_scales"].any()),
                penalizes=penalizes,
                bounds=lengths.tolist(),
                fan=None if kernels.is_asynchronous else functools.partial(self._depth.fan, budget, rows.depths),
            )
            packed = self._propose(search, stage(arrays, kernels.device))
        copies, done = moments.start_copies([each[:count] for each in packed]), kernels.now()
        limits = np.where(rows.steered, SURPLUS * budget.row_nodes, budget.row_nodes)

        def read() -> Drafts:
            logs, tokens, parents = moments.read(copies, done)
            drafts = unpack_trees(logs, tokens, parents, limits)
            self.pass_seconds = done.since(began)
            self._depth.observe(budget, count, depth, drafts, None if self.is_catching_up else self.pass_seconds)
            return drafts

        return read

    def _blanks(self, rows: int) -> Arrays:
        """For the inputs that it adds to a proposal's."""
        return {}

    def _propose(self, search: Search, inputs: Tensors) -> list[Tensor]:
        """The trees, as `best_nodes` packs them. The inputs are by row."""
        raise NotImplementedError


class TappedDrafter(ModelDrafter):
    """Its cache entries come from the target's hidden states."""

    trainable: Sequence[Tensor]  # Its weights as the kernels hold them, in an order that its config fixes.
    _hidden_size: int  # Of a tap.
    _stores_by_attending = False  # Then it needs the positions as rows.

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._coverage = Coverage(self._kernels, self._pages, self._pages.num_places)
        self._text_sizes: Sequence[int] = ()

    def capture(self, rows: int) -> None:
        super().capture(rows)
        if not self._kernels.captures:
            return
        self._text_sizes, self._most_spans = sizes_up_to(rows * self._spec.tree_size), rows
        shape = self._text_sizes[-1], len(self._spec.taps), self._hidden_size
        self._hidden = torch.zeros(shape, dtype=self._kernels.activation_dtype, device=self._kernels.device)
        for size in reversed(self._text_sizes):
            store = functools.partial(self._stored, TextFacts(self._pages.width, size), self._hidden[:size])
            self.graphs.capture(size, blank_text(size, min(size, rows), self._pages.spare), store)

    def _forget(self, places: Sequence[int]) -> None:
        self._coverage.forget(places)

    def ingest(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        if (has_place := self._claim(slots, positions)) is not None:
            if not len(kept := has_place.nonzero()[0]):
                return
            slots, positions, hidden = slots[kept], positions[kept], hidden[upload(kept, np.int64, hidden.device)]
        arrays, facts = lay_out_entries(self.requests, slots, positions), TextFacts(0, 0)
        if self._stores_by_attending:
            arrays, facts = lay_out_text(self.requests, Spans.joining(slots, positions))
        if (size := bucket_for(len(slots), self._text_sizes)) and len(facts.extents) <= self._most_spans:
            self._hidden[: len(slots)].copy_(hidden)
            self.graphs.replay(size, arrays)
        else:
            self._store(facts, stage(arrays, self._kernels.device), hidden)

    def _stored(self, facts: TextFacts, hidden: Tensor, inputs: Tensors) -> list[Tensor]:
        self._store(facts, inputs, hidden)
        return []

    def _store(self, facts: TextFacts, inputs: Tensors, hidden: Tensor) -> None:
        """Writes the positions' entries, and records them."""
        raise NotImplementedError
