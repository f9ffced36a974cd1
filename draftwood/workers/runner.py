"""One rank's step: build flat tensors, then `forward`, `sample` and `commit`, then read the outcome."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from draftwood.config import PAGE_SIZE
from draftwood.drafters.base import RequestView
from draftwood.kernels.group import Group
from draftwood.kernels.layout import Batch, RowInput, build_batch, upload
from draftwood.kernels.reference import Kernels
from draftwood.messages import Row, Run, TokenScore
from draftwood.models.base import Model
from draftwood.tree import Source, TokenTree
from draftwood.workers.sampler import Sampler, SamplingBatch, Scores
from draftwood.workers.walk import Forest, build_forest, walk


@dataclass(frozen=True, slots=True)
class StepInputs:
    batch: Batch
    sampling: SamplingBatch | None  # None if every row is an unfinished prompt.
    forest: Forest | None  # None if every tree is a bare root.


@dataclass(frozen=True, slots=True)
class StepResult:
    runs: tuple[Run, ...]
    hidden: Tensor | None  # [tokens, taps, width]: each row's tokens, then its accepted nodes
    pass_seconds: float


class StepRunner:
    """`forward`, `sample` and `commit` read no tensor value on the host, so that CUDA graphs can capture them."""

    def __init__(self, model: Model, kernels: Kernels, group: Group, num_pages: int, max_nodes: int) -> None:
        self._model, self._device = model, kernels.device
        self._sampler = Sampler(kernels, group, model.head)
        self._first_scratch_slot = num_pages * PAGE_SIZE
        for cache in model.caches:
            cache.allocate(num_pages + -(-max_nodes // PAGE_SIZE))

    def run(
        self,
        rows: Sequence[Row],
        requests: Sequence[RequestView],
        trees: Sequence[TokenTree | None],
        taps: Sequence[int] = (),
    ) -> StepResult:
        inputs = self.prepare(rows, requests, trees)
        began = time.perf_counter()
        logits, hidden = self.forward(inputs.batch, taps)
        pass_seconds = time.perf_counter() - began
        if inputs.sampling is None:
            return StepResult((Run(),) * len(rows), hidden, pass_seconds)

        tokens, scores = self.sample(logits, inputs.sampling)
        accepted = self.commit(inputs.batch, inputs.forest, tokens).tolist() if inputs.forest else [True] * len(tokens)
        runs = _read_runs(requests, trees, tokens.tolist(), accepted, scores)
        if hidden is not None:
            kept = np.ones(len(hidden), bool)
            kept[inputs.batch.outputs.tolist()] = accepted
            hidden = hidden[upload(np.flatnonzero(kept), np.int64, self._device)]
        return StepResult(runs, hidden, pass_seconds)

    def prepare(
        self, rows: Sequence[Row], requests: Sequence[RequestView], trees: Sequence[TokenTree | None]
    ) -> StepInputs:
        inputs: list[RowInput] = []
        outputs: list[int] = []
        count, scratch = 0, self._first_scratch_slot
        for row, request, tree in zip(rows, requests, trees, strict=True):
            tokens = request.tokens[row.start : row.end]
            count += len(tokens)
            if tree is None:
                inputs.append(RowInput(request.pages, row.start, tokens))
                continue
            paths = [[scratch + node - 1 for node in path] for path in tree.paths()[1:]]
            inputs.append(RowInput(request.pages, row.start, tokens, tree.tokens[1:], paths))
            outputs += range(count - 1, count + len(paths))
            count, scratch = count + len(paths), scratch + len(paths)

        sampled = [(request, tree) for request, tree in zip(requests, trees, strict=True) if tree is not None]
        return StepInputs(
            build_batch(inputs, outputs, self._device),
            self._sampler.prepare(sampled) if sampled else None,
            build_forest(sampled, self._device) if len(outputs) > len(sampled) else None,
        )

    def forward(self, batch: Batch, taps: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        return self._model.forward(batch, taps)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> tuple[Tensor, Scores | None]:
        return self._sampler.sample(logits, sampling)

    def commit(self, batch: Batch, forest: Forest, tokens: Tensor) -> Tensor:
        """Make the accepted paths permanent, and say which nodes lie on them."""
        paths = walk(batch, forest, tokens)
        for cache in self._model.caches:
            cache.commit(paths)
        return paths.accepted


def _read_runs(
    requests: Sequence[RequestView],
    trees: Sequence[TokenTree | None],
    tokens: list[int],
    accepted: list[bool],
    scores: Scores | None,
) -> tuple[Run, ...]:
    unread: Iterator[tuple[float, list[int], list[float]]] = iter(())
    if scores:
        unread = zip(scores.chosen.tolist(), scores.top_tokens.tolist(), scores.top.tolist(), strict=True)
    runs, first = [], 0
    for request, tree in zip(requests, trees, strict=True):
        if tree is None:
            runs.append(Run())
            continue
        path = [node for node in range(len(tree)) if accepted[first + node]]
        path_scores: tuple[TokenScore, ...] = ()
        if (k := request.sampling.top_logprobs) is not None:
            by_node = [TokenScore(p, tuple(t[:k]), tuple(top[:k])) for p, t, top in itertools.islice(unread, len(tree))]
            path_scores = tuple(by_node[node] for node in path)
        sources = (*(tree.sources[node] for node in path[1:]), Source.TARGET)
        runs.append(Run(tuple(tokens[first + node] for node in path), sources, len(tree) - 1, path_scores))
        first += len(tree)
    return tuple(runs)
