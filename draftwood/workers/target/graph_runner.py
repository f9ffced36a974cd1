"""A rank's step as three graphs: the layout and the forward pass, sampling with the walk, and the commit.

Penalties, masks and filters arrive between the first two. The graphs of the pass come in two kinds, with and without
prompts, and all leave their logits in one buffer. So the other two go by the number of nodes alone.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftwood.core.config import mask_words
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.request_table import RequestTable
from draftwood.kernels.graphs import Graphs, bucket_for, sizes_up_to
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Arrays, Tensors
from draftwood.kernels.sampling.draws import blank_draws
from draftwood.models.base import Model
from draftwood.workers.resolved_config import ResolvedConfig
from draftwood.workers.target.layout import Layout, blank_forward, blank_nodes
from draftwood.workers.target.runner import StepRunner

_LEAST_MIXED = 16  # Tokens. A pass is no faster with fewer.
_SPLIT_PROMPT_TOKENS = 128  # Only outside a graph can a prompt gather a split context, which then soon pays.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the graphs have room for."""

    rows: int
    tree_size: int
    depth: int
    prompt_tokens: int = 0

    @property
    def node_sizes(self) -> Sequence[int]:
        return sizes_up_to(self.rows * self.tree_size)

    @property
    def mixed_sizes(self) -> Sequence[int]:
        """Tokens in a pass with prompts."""
        sizes = sizes_up_to(self.rows * self.tree_size + self.prompt_tokens) if self.prompt_tokens else ()
        return [size for size in sizes if size >= min(_LEAST_MIXED, sizes[-1])]


def open_runner(
    resolved: ResolvedConfig,
    model: Model,
    kernels: Kernels,
    group: Group,
    requests: RequestTable,
    size: Allocate,
    taps: Sequence[int],
) -> StepRunner:
    drafter = resolved.drafter
    # The ranks have to issue the same collectives, so they take graphs only if all of them can.
    if not group.all_gather(torch.tensor([float(kernels.captures)], device=kernels.device)).all():
        return StepRunner(model, kernels, group, requests, size, resolved.max_nodes, taps)
    tree_size, depth = (drafter.tree_size, min(drafter.deepest, drafter.tree_size - 1)) if drafter else (1, 1)
    limits = Limits(
        rows=resolved.graph_rows,
        tree_size=min(tree_size, 1 + kernels.graph_nodes) if size.num_states else tree_size,
        depth=max(depth, 1),
        prompt_tokens=min(resolved.prefill_size, _SPLIT_PROMPT_TOKENS) if model.split else resolved.prefill_size,
    )
    return GraphRunner(model, kernels, group, requests, size, resolved.max_nodes, taps, limits)


class GraphRunner(StepRunner):
    """A part of a step that exceeds the limits runs as its base class has it."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        group: Group,
        requests: RequestTable,
        size: Allocate,
        max_nodes: int,
        taps: Sequence[int],
        limits: Limits,
    ) -> None:
        super().__init__(model, kernels, group, requests, size, max_nodes, taps)
        self.graphs, self._limits = Graphs(kernels), limits
        self._sizes = {False: limits.node_sizes, True: limits.mixed_sizes}  # By whether the pass has prompts.
        self._bucket: int | None = None  # Of the current step's nodes.
        nodes, head = limits.node_sizes[-1], model.head
        self._logits = torch.zeros(nodes, head.tokens.stop - head.tokens.start, device=self._device)
        self._mask_table = torch.zeros(nodes, 4 * mask_words(head.vocab_size), dtype=torch.uint8, device=self._device)
        self._hidden: Tensor | None = None
        for tokens, is_mixed in sorted(((n, kind) for kind in self._sizes for n in self._sizes[kind]), reverse=True):
            self._capture_forward(tokens, is_mixed)
        for nodes in reversed(limits.node_sizes):
            self._capture_sampling(nodes)

    def _forward(self, layout: Layout, taps: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        limits, tokens, nodes = self._limits, len(layout.token_rows), len(layout.outputs)
        is_mixed, fits = nodes < tokens, len(layout.starts) <= limits.rows and layout.drafted.max() < limits.tree_size
        self._bucket = bucket_for(nodes, self._sizes[False]) if fits else None
        # A pass that scores a prompt has one more tap. Were that in the graphs, all other passes would copy it too.
        is_graphed = self._bucket and taps == self.taps and tokens - nodes <= limits.prompt_tokens
        if is_graphed and (size := bucket_for(tokens, self._sizes[is_mixed])):
            self.graphs.replay(("forward", size, is_mixed), layout.forward_arrays)
            return self._logits[:nodes], None if self._hidden is None else self._hidden[:tokens]
        logits, hidden = super()._forward(layout, taps)
        return self._logits[:nodes].copy_(logits) if self._bucket else logits, hidden

    def _walk(self, logits: Tensor, nodes: Arrays, mask_table: Tensor | None) -> Sequence[Tensor]:
        if self._bucket is None:
            return super()._walk(logits, nodes, mask_table)
        if mask_table is not None:
            self._mask_table[: len(mask_table)] = mask_table
        return [output[: len(logits)] for output in self.graphs.replay(("sample", self._bucket), nodes)]

    def _commit(self, destinations: Tensor) -> None:
        if self._bucket is None:
            super()._commit(destinations)
        else:
            self.graphs.replay(("commit", self._bucket), {})

    def _capture_forward(self, tokens: int, is_mixed: bool) -> None:
        limits, pages = self._limits, self._state.pages
        rows, nodes, tree_size = (min(tokens, most) for most in (limits.rows, len(self._logits), limits.tree_size))

        def forward(inputs: Tensors) -> list[Tensor]:
            facts = {"extents": (), "row_bound": tokens if is_mixed else tree_size, "is_flat": not is_mixed}
            batch = self._state.begin_pass(inputs, pages.width, tree_size - 1, ((), ()), **facts)
            logits, hidden = self._model.forward(batch, self.taps)
            self._logits[:nodes] = logits
            if hidden is not None:
                if self._hidden is None:  # In the run that precedes the largest graph's capture.
                    self._hidden = torch.zeros_like(hidden)
                self._hidden[:tokens] = hidden
            return []

        blanks = blank_forward(tokens, rows, nodes, limits.depth, pages.spare, is_recurrent=self._is_recurrent)
        self.graphs.capture(("forward", tokens, is_mixed), blanks, forward)

    def _capture_sampling(self, nodes: int) -> None:
        limits, spare = self._limits, self._state.pages.spare
        blanks = blank_nodes(nodes, min(nodes, limits.rows), limits.depth, spare, is_recurrent=self._is_recurrent)
        sample = functools.partial(self._choose_and_walk, self._logits[:nodes], self._mask_table, True)
        self.graphs.capture(
            ("sample", nodes), {**blanks, **blank_draws(nodes), "mask_choices": np.full(nodes, -1)}, sample
        )
        buffers, graph = self.graphs.captured["sample", nodes]
        self.graphs.capture(("commit", nodes), {}, lambda _: self._commit_paths(buffers.tensors, graph.outputs[2]))
