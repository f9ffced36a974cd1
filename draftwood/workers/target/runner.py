"""One rank's step: `forward`, then `sample` with the walk and the commit, then `read`. Only `read` waits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.drafts import Drafts
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Masks, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels import moments
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels, TokenMasks
from draftwood.kernels.layout import Arrays, Tensors, causal_rows, stage, upload
from draftwood.kernels.moments import Moment
from draftwood.kernels.sampling.draws import draw_arrays, draw_of
from draftwood.models.base import Model
from draftwood.workers.target.device_state import REJECTED, DeviceState, accepted_paths
from draftwood.workers.target.layout import Layout, StepRows
from draftwood.workers.target.prompt_scorer import Scored, score_prompts
from draftwood.workers.target.sampler import Sampler
from draftwood.workers.target.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Pass:
    """A forward pass that has been launched. Its tensors last until the next one."""

    layout: Layout
    logits: Tensor  # [nodes, this rank's tokens]
    hidden: Tensor | None  # [tokens, taps, width]
    began: Moment
    ended: Moment
    scored: Scored | None
    prompt_copies: Sequence[Tensor]  # Of what `score_prompts` gave.


@dataclass(frozen=True, slots=True)
class Launched:
    """A step that the device has been given whole. It keeps no logits, which would double a step's memory."""

    layout: Layout
    began: Moment
    ended: Moment  # Of the pass.
    scored: Scored | None
    prompt_copies: Sequence[Tensor]
    news: NDArray  # [3, nodes]: the slot and position of the token drawn at each, and room for that token.
    copies: Sequence[Tensor]  # Of the walk's tokens, and of the logprobs if any are wanted.
    hidden: Tensor | None  # Each row's text and then its accepted drafts, and after all rows some waste.
    hidden_places: NDArray  # [2, tokens]: the slot and position of each of the pass's tokens.
    done: Moment


class StepRunner:
    _staged: Tensors  # The inputs of the latest walk.

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        group: Group,
        requests: RequestTable,
        size: Allocate,
        max_nodes: int,
        taps: Sequence[int],
    ) -> None:
        self.requests, self.taps = requests, taps
        self._model, self._kernels, self._device, self._group = model, kernels, kernels.device, group
        self._state = DeviceState(kernels, requests)
        self._sampler = Sampler(kernels, group, model.head, len(requests.lengths))
        self._first_scratch_slot, self._max_nodes = size.num_pages * PAGE_SIZE, max_nodes
        self._is_recurrent = size.num_states > 0
        self._uncommitted: Tensor | None = None
        model.allocate(size.num_pages, max_nodes, size.num_states, size.shares)

    def follow(self, plan: StepPlan) -> StepRows:
        """Takes in what a plan changes. The previous step may still be running, and unread."""
        self.requests.apply(plan)
        self._state.follow(plan)
        self._sampler.penalties.follow(plan)
        if pairs := [new.states for new in plan.admissions if new.states]:
            sources, destinations = (upload(states, np.int64, self._device) for states in zip(*pairs, strict=True))
            for cache in self._model.caches:
                cache.restore(sources, destinations)
        return StepRows.of(plan.rows, self.requests)

    def forward(self, plan: StepPlan, rows: StepRows, drafts: Drafts) -> Pass:
        """If the previous step had drafts, `advance` must have had it."""
        assert len(drafts) <= self._max_nodes
        layout = Layout(rows, drafts, self.requests, self._first_scratch_slot)
        if self._is_recurrent:
            layout.add_recurrence(plan.rows)
        scored = Scored.of(plan.rows, layout, self.requests) if rows.scores.any() else None
        began, copies = self._kernels.now(), []
        logits, hidden = self._forward(layout, (*self.taps, self._model.final_tap) if scored else self.taps)
        if scored:
            assert hidden is not None
            copies = moments.start_copies(score_prompts(self._model, self._group, hidden[:, -1], scored))
            hidden = hidden[:, :-1].contiguous() if self.taps else None
        self.requests.computed[rows.slots] += rows.counts
        return Pass(layout, logits, hidden, began, self._kernels.now(), scored, copies)

    def sample(self, forward: Pass, masks: Masks | None) -> Launched:
        layout, hidden = forward.layout, forward.hidden
        head = layout, forward.began, forward.ended, forward.scored, forward.prompt_copies
        places, news = layout.places(), np.zeros((3, len(layout.outputs)), np.int32)
        if not len(layout.outputs):
            return Launched(*head, news, (), None if hidden is None else hidden.clone(), places, self._kernels.now())
        nodes = layout.node_arrays(places.take(layout.outputs, axis=1))
        news[0], news[1] = nodes["slots"], nodes["positions"] + 1
        sampling = self.requests.sampling[nodes["slots"]]
        nodes |= draw_arrays(sampling, news[1])
        table = self._sampler.upload_masks(masks) if masks and masks.table else None
        if masks and table is not None:
            nodes["mask_choices"] = _mask_choices(layout, masks)
        raw = self._sampler.adjust(forward.logits, nodes, sampling, table)
        tokens, owners, destinations = self._walk(forward.logits, nodes, table)
        if sampling["penalizes"].any():
            self._sampler.penalties.count(owners, tokens.clamp(min=0))
        copies = moments.start_copies([tokens, *self._sampler.score(raw, tokens, sampling)])
        if hidden is not None:
            hidden = self._without_rejected(hidden, layout, tokens) if len(layout.drafts) else hidden.clone()
        done = self._kernels.now()
        # The commit runs while the drafter works: behind the results on a GPU, and after they are sent on a CPU.
        if len(layout.drafts) and not self._kernels.is_asynchronous:
            self._uncommitted = destinations
        elif len(layout.drafts) or len(nodes.get("snapshot_roots", ())):
            self._commit(destinations)
        return Launched(*head, news, copies, hidden, places, done)

    def read(self, step: Launched) -> Verdict:
        """The one place where a step waits for the device. It does no more than the drafter is waiting for."""
        found = moments.read(step.copies, step.done)
        if found:
            step.news[2] = found[0]
        nodes, layout = (step.news[2] != REJECTED).nonzero()[0], step.layout
        places = step.hidden_places
        if step.hidden is not None and len(layout.drafts):
            is_kept = layout.is_text.copy()
            is_kept[layout.outputs[nodes]] = True
            places = places.compress(is_kept, axis=1)
        hidden = None if step.hidden is None else step.hidden[: places.shape[1]]
        prompt_scores = step.scored.by_row(*(copy.numpy() for copy in step.prompt_copies)) if step.scored else ()
        return Verdict(layout, nodes, step.news.take(nodes, axis=1), hidden, places, found[1:], prompt_scores)

    def advance(self, verdict: Verdict) -> None:
        """Completes a step that was read, and brings the host's copy of the requests up to it."""
        if self._uncommitted is not None:
            self._commit(self._uncommitted)
            self._uncommitted = None
        self.requests.extend(*verdict.news)
        self.requests.computed[verdict.layout.rows.slots] += verdict.counts() - verdict.layout.rows.draws

    def verify(self, plan: StepPlan, drafts: Drafts, masks: Masks | None = None) -> Verdict:
        """A whole step with nothing overlapped, for trials."""
        self.advance(verdict := self.read(self.sample(self.forward(plan, self.follow(plan), drafts), masks)))
        return verdict

    def _forward(self, layout: Layout, taps: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        arrays, counts = layout.forward_arrays, layout.rows.counts
        sizes, ends, bounds = counts + layout.drafted, (layout.starts + counts).tolist(), layout.row_starts.tolist()
        batch = self._state.begin_pass(
            stage(arrays, self._device),
            pages_for(max(ends)),
            int(layout.drafted.max()),
            (counts.tolist(), arrays["snapshots"].tolist()) if self._is_recurrent else None,
            extents=tuple(zip(bounds, bounds[1:], ends, strict=False)),
            row_bound=int(sizes.max()),
            causal_rows=causal_rows(counts, sizes),
            host_pages=[self.requests.pages[slot] for slot in layout.rows.slots.tolist()],
        )
        return self._model.forward(batch, taps)

    def _walk(self, logits: Tensor, nodes: Arrays, mask_table: Tensor | None) -> Sequence[Tensor]:
        self._staged = stage(nodes, self._device)
        return self._choose_and_walk(logits, mask_table, bool(nodes["noise_scales"].any()), self._staged)

    def _commit(self, destinations: Tensor) -> None:
        """After `_walk`."""
        self._commit_paths(self._staged, destinations)

    def _choose_and_walk(self, logits: Tensor, mask_table: Tensor | None, noisy: bool, inputs: Tensors) -> list[Tensor]:
        masks = None if mask_table is None else TokenMasks(mask_table, inputs["mask_choices"])
        return self._state.walk(inputs, self._sampler.choose(logits, draw_of(inputs, noisy=noisy), masks))

    def _commit_paths(self, inputs: Tensors, destinations: Tensor) -> list[Tensor]:
        paths = accepted_paths(inputs, destinations)
        for cache in self._model.caches:
            cache.commit(paths)
        return []

    def _without_rejected(self, hidden: Tensor, layout: Layout, tokens: Tensor) -> Tensor:
        is_waste = tokens.new_zeros(len(hidden), dtype=torch.bool)
        is_waste[upload(layout.outputs, np.int64, self._device)] = tokens == REJECTED
        return hidden.index_select(0, is_waste.byte().argsort(stable=True))


def _mask_choices(layout: Layout, masks: Masks) -> NDArray:
    rows = layout.token_rows[layout.outputs]
    choices = np.full(len(rows), -1)
    choices[layout.rows.masked[rows] > 0] = [
        choice for number in layout.rows.numbers.tolist() for choice in masks.choices[number]
    ]
    return choices
