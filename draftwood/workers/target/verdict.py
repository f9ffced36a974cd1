"""What the host has read of a step, and its form for the controller."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.messages.step import PromptScores, Run, TokenScore
from draftwood.core.request_table import RequestTable, Spans
from draftwood.core.tree import Source
from draftwood.workers.target.layout import Layout


@dataclass(frozen=True, slots=True)
class Verdict:
    layout: Layout
    nodes: NDArray  # The accepted ones, row after row from the root down.
    news: NDArray  # [3, accepted]: the slot, the position and the token that the target drew at each.
    hidden: Tensor | None  # Of the positions that the step has added to the cache.
    hidden_places: NDArray  # [2, positions]: their slots, and themselves.
    logprobs: Sequence[NDArray]  # As `Sampler.score` gives them.
    prompt_scores: tuple[PromptScores, ...]

    def counts(self) -> NDArray:
        """[rows], of accepted nodes."""
        return np.bincount(self.layout.token_rows[self.layout.outputs[self.nodes]], minlength=len(self.layout.starts))

    def spans(self) -> Spans:
        """The positions that each row has added to the cache."""
        rows, starts = self.layout.rows, self.layout.starts
        return Spans(rows.slots, starts, starts + rows.counts + self.counts() - rows.draws)

    def runs(self, plan_rows: int, requests: RequestTable) -> tuple[Run, ...]:
        layout, runs, start = self.layout, [Run()] * plan_rows, 0
        is_draft = ~layout.is_text[layout.outputs]
        node_sources = np.full(len(is_draft), Source.TARGET)
        node_sources[is_draft] = layout.drafts.sources
        # A token was drafted by the next accepted node. After a row's last one comes a root, which is the target's.
        sources, tokens = (*node_sources[self.nodes[1:]].tolist(), 0), tuple(self.news[2].tolist())
        scores = self._scores(requests) if self.logprobs else {}
        numbers = (each.tolist() for each in (layout.rows.numbers, self.counts(), layout.drafted))
        for number, count, drafted in zip(*numbers, strict=True):
            end = start + count
            own = tuple(scores[at] for at in range(start, end)) if count and start in scores else ()
            runs[number], start = Run(tokens[start:end], sources[start:end], drafted, own), end
        return tuple(runs)

    def census(self) -> tuple[tuple[int, int, int], ...]:
        """For `StepOutcome.drafted`."""
        if not len(self.layout.drafts):
            return ()
        counts = np.bincount(self.layout.drafts.depths * len(Source) + self.layout.drafts.sources).tolist()
        return tuple((key % len(Source), key // len(Source), count) for key, count in enumerate(counts) if count)

    def _scores(self, requests: RequestTable) -> dict[int, TokenScore]:
        """By place among the accepted nodes."""
        wanted = requests.sampling["top_logprobs"][self.layout.forward_arrays["owners"][self.layout.outputs]]
        places = (wanted[self.nodes] >= 0).nonzero()[0]
        nodes = self.nodes[places]
        columns = (each[(wanted >= 0).cumsum()[nodes] - 1].tolist() for each in self.logprobs)
        return {
            place: TokenScore(logprob, tuple(tokens[:k]), tuple(top[:k]))
            for place, k, logprob, top, tokens in zip(places.tolist(), wanted[nodes].tolist(), *columns, strict=True)
        }
