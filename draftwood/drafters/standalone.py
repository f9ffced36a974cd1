"""A small model of the same vocabulary that grows a best-first tree, one pass for each depth."""

import heapq
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from draftwood.config import PAGE_SIZE, pages_for
from draftwood.drafters.base import Drafter, DrafterSpec, DraftRow, Span
from draftwood.drafters.ledger import PageLedger
from draftwood.kernels.draws import build_draw, build_filters
from draftwood.kernels.edits import build_edits
from draftwood.kernels.group import Group
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.reference import Kernels
from draftwood.messages import Budget, RequestView
from draftwood.models.registry import ModelSpec
from draftwood.tree import Candidates, Source, TokenTree

# The target takes the argmax of its scores. The drafter's favourite is that argmax more often than its own softmax
# says, so scores are sharpened before they are read as chances of acceptance.
_SHARPNESS = 1.2


@dataclass(frozen=True, kw_only=True)
class StandaloneSpec(DrafterSpec):
    model: ModelSpec
    target_vocab_size: int
    max_rows: int
    max_catch_up: int  # Tokens that one step may spend on requests whose entries are missing.

    def load(self, kernels: Kernels) -> Drafter:
        return StandaloneDrafter(self, kernels)


class _Growth:
    """One row's tree while it grows."""

    def __init__(self, request: RequestView, depth: int) -> None:
        self.request, self.depth = request, depth
        self.tokens, self.parents, self.worths = [request.tokens[-1]], [-1], [1.0]
        self.paths: dict[int, tuple[int, ...]] = {0: ()}  # Scratch slots, for the nodes that went through the model.
        self.frontier = [0]

    def advance(self, first_new: int, budget: Budget, width: int, slots: Iterator[int]) -> RowInput:
        """Choose which of the newest nodes to expand: those whose children could still make the final tree."""
        ranked = heapq.nlargest(budget.row_nodes - 1, range(1, len(self.worths)), key=self.worths.__getitem__)
        # A pass costs more than a slot in the tree does, so a node has to clear a higher bar to earn one.
        worthy = [node for node in ranked if node >= first_new and self.worths[node] >= 2 * budget.min_worth]
        self.frontier = worthy[:width]
        for node in self.frontier:
            self.paths[node] = (*self.paths[self.parents[node]], next(slots))
        tokens, paths = [self.tokens[n] for n in self.frontier], [self.paths[n] for n in self.frontier]
        return RowInput(self.request.pages, len(self.request.tokens), (), tokens, paths)

    def branch(self, node: int) -> tuple[int, ...]:
        return (*self.branch(self.parents[node]), self.tokens[node]) if node else ()

    def candidates(self) -> Candidates:
        sources = (Source.TARGET, *[Source.MODEL] * (len(self.tokens) - 1))
        return Candidates(TokenTree(tuple(self.tokens), tuple(self.parents), sources), tuple(self.worths))


class StandaloneDrafter(Drafter):
    def __init__(self, spec: StandaloneSpec, kernels: Kernels) -> None:
        self._spec, self._kernels = spec, kernels
        self._model, self.weight_bytes = spec.model.load(kernels, Group())
        self._window = spec.model.architecture.max_positions
        self._ledger = PageLedger()
        self._first_scratch_slot = 0
        self.cache_bytes_per_token = sum(cache.bytes_per_token for cache in self._model.caches)

    def allocate(self, num_pages: int) -> None:
        scratch_slots = self._spec.max_rows * self._spec.width * self._spec.depth
        for cache in self._model.caches:
            cache.allocate(num_pages + pages_for(scratch_slots))
        self._first_scratch_slot = num_pages * PAGE_SIZE

    def release(self, request_id: int) -> None:
        self._ledger.release(request_id)

    def ingest(self, spans: Sequence[Span], hidden: Tensor | None) -> None:
        fitting = [(span.request, span.end) for span in spans if len(span.request.tokens) < self._window]
        if inputs := self._catch_up(fitting):
            self._forward(list(inputs.values()), [])

    def propose(self, rows: Sequence[DraftRow], budget: Budget) -> list[Candidates]:
        trees = [_Growth(row.request, min(row.depth, self._window - len(row.request.tokens))) for row in rows]
        inputs = self._catch_up([(tree.request, len(tree.request.tokens)) for tree in trees if tree.depth > 0])
        ends = dict(zip(inputs, itertools.accumulate(len(row.tokens) for row in inputs.values()), strict=True))
        growing = [
            tree
            for tree in trees
            if (row := inputs.get(tree.request.id)) and row.start + len(row.tokens) == len(tree.request.tokens)
        ]
        batch, outputs = list(inputs.values()), [ends[tree.request.id] - 1 for tree in growing]
        slots = itertools.count(self._first_scratch_slot)
        depth = 0
        while batch:
            depth += 1
            sizes = [len(tree.tokens) for tree in growing]
            self._add_children(growing, self._forward(batch, outputs), depth)
            advanced = [
                (tree, tree.advance(size, budget, self._spec.width, slots))
                for tree, size in zip(growing, sizes, strict=True)
                if depth < tree.depth
            ]
            growing = [tree for tree, _ in advanced if tree.frontier]
            batch = [row for tree, row in advanced if tree.frontier]
            outputs = list(range(sum(len(tree.frontier) for tree in growing)))
        return [tree.candidates() for tree in trees]

    def _catch_up(self, wanted: Sequence[tuple[RequestView, int]]) -> dict[int, RowInput]:
        """Rows that bring each request up to its end, as far as one step's allowance goes, nearest first."""
        allowance = self._spec.max_catch_up + len(wanted) * (self._spec.depth + 1)
        gaps = [(request, self._ledger.valid_length(request), end) for request, end in wanted]
        inputs = {}
        for request, start, end in sorted(gaps, key=lambda gap: gap[2] - gap[1]):
            end = min(end, start + allowance)
            if end > start:
                allowance -= end - start
                inputs[request.id] = RowInput(request.pages, start, request.tokens[start:end])
                self._ledger.record(request, start, end)
        return inputs

    def _forward(self, rows: Sequence[RowInput], outputs: Sequence[int]) -> Tensor:
        batch = build_batch(rows, outputs, self._kernels.device)
        began = time.perf_counter()
        logits, _ = self._model.forward(batch)
        self.pass_seconds += time.perf_counter() - began
        # Two models may pad one vocabulary to different sizes.
        return logits[:, : self._spec.target_vocab_size].contiguous()

    def _add_children(self, trees: Sequence[_Growth], logits: Tensor, depth: int) -> None:
        """Give each frontier node its best children, under the target's own penalties, filters and noise."""
        nodes = [(tree, node) for tree in trees for node in tree.frontier]
        if not nodes:
            return
        samplings = [tree.request.sampling for tree, _ in nodes]
        device = self._kernels.device
        branches = [(tree.request, [tree.branch(node) for node in tree.frontier]) for tree in trees]
        if edits := build_edits(branches, slice(0, logits.shape[1]), device):
            edits.apply(logits)
        if any(sampling.filters for sampling in samplings):
            logits = self._kernels.truncate(logits, build_filters(samplings, device))
        positions = [len(tree.request.tokens) - 1 + depth for tree, _ in nodes]
        draw = build_draw(samplings, positions, device, _SHARPNESS)
        scores, tokens, log_totals = self._kernels.top_scores(logits, draw, 0, self._spec.width)
        log_chances = (scores - log_totals[:, None]).tolist()
        for (tree, parent), children, logs in zip(nodes, tokens.tolist(), log_chances, strict=True):
            for token, log_chance in zip(children, logs, strict=True):
                if log_chance > -math.inf:
                    tree.tokens.append(token)
                    tree.parents.append(parent)
                    tree.worths.append(tree.worths[parent] * math.exp(min(log_chance, 0)))
