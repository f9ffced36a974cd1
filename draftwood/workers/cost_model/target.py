"""What a step and a prompt ask of one of the target's ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftwood.core.config import pages_for
from draftwood.core.drafts import NO_DRAFTS
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Admission, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.graphs import sizes_up_to
from draftwood.models.base import Model
from draftwood.models.layers.rounding import open_loader
from draftwood.models.registry import ModelSpec
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.holdings import Holdings
from draftwood.workers.cost_model.tally import Tally
from draftwood.workers.cost_model.work import Work
from draftwood.workers.target.graph_runner import GraphRunner, Limits
from draftwood.workers.target.overlap import LEAST_OVERLAPPED
from draftwood.workers.target.runner import StepRunner

_MOST_CHUNKS = 4  # So many of a prompt's whole chunks are traced, each for a run of its neighbours.


@dataclass(frozen=True, kw_only=True)
class _OneBucket(Limits):
    @property
    def node_sizes(self) -> Sequence[int]:
        return sizes_up_to(self.rows * self.tree_size)[-1:]


class TargetCosts:
    """Where layers repeat, it traces two short models, and scales the round of layers by which they differ."""

    def __init__(
        self,
        spec: ModelSpec,
        tp_size: int,
        hardware: Hardware,
        *,
        fp8_cache: bool = False,
        scales: bool = True,
        is_split: bool = False,
    ) -> None:
        self._spec, self._fp8_cache, self._is_split = replace(spec, load_format="hollow"), fp8_cache, is_split
        self._tally, layers = Tally(hardware, spec.dtype, tp_size), spec.architecture.num_layers
        whole, kinds = self._build(layers)
        factors = _shortened(kinds) if scales else {layers: 1}
        models = {count: whole if count == layers else self._build(count)[0] for count in factors}
        self._models = [(model, Holdings(model), factors[count]) for count, model in models.items()]

    def step(self, requests: int, nodes: int, context: int, *, depth: int = 1, taps: int = 0) -> Work:
        """The graphs of a step in which each request has a tree of `nodes`. A root alone needs no commit."""
        limits, tally = _OneBucket(rows=requests, tree_size=nodes, depth=depth), self._tally
        (bucket,), table, size = limits.node_sizes, *self._room(requests, context + nodes)
        keys = [("forward", bucket, False), ("sample", bucket), *[("commit", bucket)] * (nodes > 1)]

        def prepare(model: Model) -> Callable[[], object]:
            parts = model, tally.kernels, tally.group, table, size, requests * (nodes - 1), [len(model.caches)] * taps
            graphs = GraphRunner(*parts, limits).graphs.captured
            return lambda: [graphs[key][1].function() for key in keys]

        return self._count(prepare, context)

    def prefill(self, tokens: int, chunk_size: int, *, taps: int = 0) -> Work:
        """The passes over one prompt."""
        (whole, rest), work = divmod(tokens, chunk_size), Work()
        for run in np.array_split(np.arange(whole), min(whole, _MOST_CHUNKS)) if whole else ():
            start = int(run.mean() * chunk_size)
            work += self._chunk(start, start + chunk_size, taps) * len(run)
        return work + self._chunk(tokens - rest, tokens, taps) if rest else work

    def _chunk(self, start: int, end: int, taps: int) -> Work:
        def prepare(overlaps_from: float, model: Model) -> Callable[[], object]:
            (table, size), tally, model.overlaps_from = self._room(1, end + 1), self._tally, overlaps_from
            runner = StepRunner(model, tally.kernels, tally.group, table, size, 0, [len(model.caches)] * taps)
            admission = Admission(0, (0,) * end, 1, end + 1, Sampling(), start, (0, 1) if size.num_states else None)
            plan = StepPlan(0, 0, (Row(0, 0, tuple(range(size.num_pages)), (start, end)),), (admission,))
            rows = runner.follow(plan)
            return lambda: runner.forward(plan, rows, NO_DRAFTS)

        options = [self._count(functools.partial(prepare, tokens), end) for tokens in (math.inf, LEAST_OVERLAPPED)]
        return min(options, key=lambda work: work.total.seconds)  # As the warm-up chooses.

    def _count(self, prepare: Callable[[Model], Callable[[], object]], context: int) -> Work:
        work = Work()
        for model, holdings, factor in self._models:
            work += Work.of(self._tally.count(prepare(model), holdings, context)) * factor
        return work

    def _room(self, requests: int, length: int) -> tuple[RequestTable, Allocate]:
        states = (requests + 1) * self._spec.architecture.is_recurrent
        return RequestTable(requests, length), Allocate(requests * pages_for(length), states)

    def _build(self, layers: int) -> tuple[Model, list[object]]:
        """The first layers, and what tells their kinds apart: the sizes of their weights and of their caches."""
        tally, sizes = self._tally, [0]
        loader = open_loader(self._spec.open_weights(), tally.kernels, tally.group, self._spec.rounding)
        loader.fp8_cache, loader.report = self._fp8_cache, lambda _: sizes.append(loader.loaded_bytes)
        model = replace(self._spec.architecture, num_layers=layers).build(loader)
        if self._is_split:
            model.split_caches(self._spec.architecture.max_positions)
        return model, [*zip(np.diff(sizes).tolist(), (cache.costs for cache in model.caches), strict=True)]


def _shortened(kinds: Sequence[object]) -> dict[int, int]:
    """Numbers of layers, with the factors by which the work of such models adds up to that of all these layers."""
    count = len(kinds)
    for longer in range(2, count):
        for period in range(1, longer):
            shorter, (rounds, rest) = longer - period, divmod(count - longer, period)
            # A layer's last launch may be fused with the next one's first, so the layer before a round must repeat too.
            if not rest and kinds[shorter - 1 : -period] == kinds[longer - 1 :]:
                return {shorter: -rounds, longer: rounds + 1}
    return {count: 1}
