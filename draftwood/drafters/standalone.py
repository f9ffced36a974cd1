"""A small model of the same vocabulary that grows a best-first tree, one pass for each depth."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.drafts import NO_DRAFTS, Drafts
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRows
from draftwood.drafters.batches import NodeBatches, TextFacts, blank_text, lay_out_text, text_batch
from draftwood.drafters.light.compression import Compression, light_loader
from draftwood.drafters.light.head import Head
from draftwood.drafters.model_drafter import GRAPH_TOKENS, ModelDrafter
from draftwood.drafters.trees.growth import Expand, grow
from draftwood.drafters.trees.ranking import Search
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Arrays, Batch, Tensors, stage
from draftwood.models.base import Model
from draftwood.models.loading.stored import StoredWeights
from draftwood.models.registry import SPARE_TENSORS, ModelSpec

_STEADY_TOKENS = 16  # A row with more to catch up on has missed steps.


@dataclass(frozen=True, kw_only=True)
class StandaloneSpec(DrafterSpec):
    model: ModelSpec
    target_vocab_size: int
    max_catch_up: int  # Tokens that one step may spend on requests whose entries are missing.

    def load(self, kernels: Kernels) -> Drafter:
        return StandaloneDrafter(self, kernels)


class StandaloneDrafter(ModelDrafter):
    """It has a gapless prefix of each request, which the first pass of a proposal brings up to the root."""

    _text: TextFacts  # Of that pass.
    _is_gapless = True

    def __init__(self, spec: StandaloneSpec, kernels: Kernels) -> None:
        arch = spec.model.architecture
        # Two models may pad one vocabulary to different sizes.
        self._vocab_size = min(spec.target_vocab_size, arch.vocab_size)
        self._head: Head | None = None
        if (light := spec.compression) and (light.quantizes_on(kernels) or light.head_tokens(self._vocab_size)):
            self._model, self._head, self.weight_bytes = _load_lightly(spec.model, kernels, light, self._vocab_size)
            columns, text_rows = self._head.token_ids, self._head.text_rows
        else:
            self._model, self.weight_bytes = spec.model.load(kernels, Group())
            columns, text_rows = np.arange(self._vocab_size), None
        scratch = spec.width * spec.depth
        super().__init__(spec, kernels, self._model.caches, spec.target_vocab_size, columns, text_rows, scratch)
        self._window, self._last_tap, self._max_catch_up = arch.max_positions, arch.num_layers, spec.max_catch_up

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._filled = np.zeros(self._pages.num_places, np.int32)  # By place: how many first positions have entries.
        self._whole = np.zeros_like(requests.lengths)  # By slot: how many of its first pages are known to be full.

    def _allocate_caches(self, num_pages: int, num_nodes: int) -> None:
        self._model.allocate(num_pages, num_nodes)

    def follow(self, plan: StepPlan) -> None:
        super().follow(plan)
        for row in plan.rows:
            if row.pages:  # A new request's start at 0.
                self._whole[row.slot] = min(self._whole[row.slot], row.first_page)
        self._whole *= self._pages.is_served

    def _forget(self, places: Sequence[int]) -> None:
        self._filled[[*places]] = 0

    def read_prompts(self, spans: Spans) -> None:
        fits = self.requests.lengths[spans.slots] < self._window
        _, missing = self._catch_up(spans.slots[fits], spans.ends[fits])
        if len(missing.slots):
            arrays, facts = self._lay_out(missing)
            inputs = stage({**arrays, "outputs": np.empty(0, int)}, self._kernels.device)
            self._logits(self._text_batch(inputs, facts))

    def launch(self, rows: DraftRows, budget: Budget) -> Callable[[], Drafts]:
        lengths = self.requests.lengths[rows.slots]
        depths = np.minimum(rows.depths, self._window - lengths)
        chosen, spans = self._catch_up(rows.slots, lengths * (depths > 0))
        self.is_catching_up = bool((spans.ends - spans.starts > _STEADY_TOKENS).any())
        if not len(chosen):
            self.pass_seconds = 0.0
            return lambda: NO_DRAFTS
        arrays, self._text = self._lay_out(spans)
        behind = DraftRows(spans.slots, depths[chosen] * (spans.ends == lengths[chosen]), rows.steered[chosen])
        fits = self._text.row_bound <= _STEADY_TOKENS and len(arrays["tokens"]) <= self._graph_tokens(len(chosen))
        read = self._launch(behind, budget, {**arrays, "outputs": arrays["row_starts"][1:] - 1}, may_replay=fits)
        return lambda: (drafts := read()).with_rows(chosen[drafts.rows])

    def _blanks(self, rows: int) -> Arrays:
        return {**blank_text(self._graph_tokens(rows), rows, self._pages.spare), "outputs": np.full(rows, 0)}

    def _graph_tokens(self, rows: int) -> int:
        """Room for the runs that the previous step has accepted."""
        return min(rows * _STEADY_TOKENS, max(_STEADY_TOKENS, rows * (self._spec.depth + 1)), 2 * GRAPH_TOKENS)

    def _propose(self, search: Search, inputs: Tensors) -> list[Tensor]:
        facts = TextFacts(0, _STEADY_TOKENS) if search.bounds is None else self._text
        # The later passes read up to each row's root, even in a row that has not caught up and will get no drafts.
        first = self._text_batch(inputs, facts._replace(width=search.pages))
        return grow(search, inputs, self._ranker, self._logits(first), self._expander(search, inputs, first))

    def _expander(self, search: Search, inputs: Tensors, first: Batch) -> Expand:
        """For the passes after the first."""
        lengths, no_path = inputs["lengths"], first.paths.new_empty(len(first.outputs), 0)
        batches = NodeBatches(search, first.page_table, lengths, lengths - 1, no_path, self._first_scratch_slot)
        return lambda level, tokens, parents: self._logits(batches.next(level, tokens, parents))

    def _resume(self, slots: NDArray, starts: NDArray, ends: NDArray) -> NDArray:
        """Where each can go on from, given that its pages have entries up to its start."""
        return starts

    def _lay_out(self, spans: Spans) -> tuple[Arrays, TextFacts]:
        """For a pass that is about to run."""
        return lay_out_text(self.requests, spans)

    def _text_batch(self, inputs: Tensors, facts: TextFacts) -> Batch:
        return text_batch(self._pages, inputs, facts)

    def _logits(self, batch: Batch) -> Tensor:
        if self._head is None or not len(batch.outputs):
            return self._model.forward(batch)[0][:, : self._vocab_size].contiguous()
        _, hidden = self._model.forward(replace(batch, outputs=batch.outputs[:0]), [self._last_tap])
        assert hidden is not None
        return self._head.logits(hidden[:, 0].index_select(0, batch.outputs))

    def _catch_up(self, slots: NDArray, ends: NDArray) -> tuple[NDArray, Spans]:
        """Which of these requests to bring how far towards their ends, within one step's allowance, nearest first."""
        ends = ends * self._pages.is_served[slots]
        # The newest position never counts, since its logits are needed.
        starts = np.minimum(self._reached_in_pages(slots, ends), self.requests.lengths[slots] - 1)
        starts = self._resume(slots, starts, ends)
        order = (gaps := np.maximum(ends - starts, 0)).argsort(kind="stable")
        allowance = self._max_catch_up + len(slots) * (self._spec.depth + 1)
        counts = np.diff(np.minimum(gaps[order].cumsum(), allowance), prepend=0)
        chosen = order[counts > 0]
        spans = Spans(slots[chosen], starts[chosen], starts[chosen] + counts[counts > 0])
        owners, positions = spans.positions()
        has_place = self._claim(owners, positions)
        assert has_place is None, "the requests that are served fit whole"
        places = self._pages.places(self.requests.pages[owners, positions // PAGE_SIZE])
        np.maximum.at(self._filled, places, positions % PAGE_SIZE + 1)
        return chosen, spans

    def _reached_in_pages(self, slots: NDArray, ends: NDArray) -> NDArray:
        """The length of each one's gapless prefix, looking no further than the page of its end."""
        known, counts = self._whole[slots], -(-ends // PAGE_SIZE)
        numbers = known[:, None] + np.arange(int((counts - known).max(initial=0)) + 1)  # [rows, pages]
        pages = self.requests.pages[slots[:, None], numbers.clip(max=self._pages.width - 1)]
        filled = self._filled[self._pages.places(pages)] * (numbers < counts[:, None])
        more = (filled < PAGE_SIZE).argmax(axis=1)
        self._whole[slots] = known + more
        return (known + more) * PAGE_SIZE + filled[np.arange(len(slots)), more]


def _load_lightly(spec: ModelSpec, kernels: Kernels, light: Compression, vocab_size: int) -> tuple[Model, Head, int]:
    """The model is built as if tied, so that it loads no head beside the light one."""
    arch, weights = spec.architecture, spec.open_weights(kernels.device)
    loader = light_loader(weights, kernels, light)
    model = dataclasses.replace(arch, tied=True).build(loader)
    head = Head(loader, light, arch.read_head(weights)[:vocab_size], arch.norm(loader, "model.norm"))
    if isinstance(weights, StoredWeights):
        spare = [r"^(?!.*model\.layers\.)", SPARE_TENSORS, *([arch.mtp.tensors] if arch.mtp else [])]
        weights.require_all_read(but="|".join(spare))
    return model, head, loader.loaded_bytes
