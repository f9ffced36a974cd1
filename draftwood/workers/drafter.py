"""The drafter's loop."""

from collections.abc import Sequence

import torch

from draftwood.drafters.base import DraftRow, Span
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.reference import Kernels
from draftwood.messages import Budget, Proposal, Ready, RequestView, StepPlan
from draftwood.tree import Candidates, prune, select
from draftwood.workers.blueprint import Blueprint
from draftwood.workers.channel import Channel
from draftwood.workers.host import describe, usable_cores
from draftwood.workers.mirror import Mirror
from draftwood.workers.proposals import pack_trees
from draftwood.workers.wiring import Wiring


class DrafterLoop:
    def __init__(self, blueprint: Blueprint, controller: Channel, wiring: Wiring) -> None:
        config, spec = blueprint.config, blueprint.drafter
        assert spec and wiring.link
        self._controller, self._link = controller, wiring.link
        if spec.dtype is None:
            self.kernels, warning = Kernels(torch.device("cpu"), torch.float32), None
        else:  # The ranks sleep while it drafts, so it takes all their cores.
            device, threads = torch.device(blueprint.device), config.cpu_threads or usable_cores()
            self.kernels, warning = choose_kernels(device, spec.dtype, threads, config.kernel_backend)
        self._drafter = spec.load(self.kernels)
        controller.send(
            describe(self.kernels, warning, self._drafter.weight_bytes, self._drafter.cache_bytes_per_token)
        )

        self._drafter.allocate(controller.receive().num_pages)
        self._vocab_size = blueprint.target.architecture.vocab_size
        self._mirror = Mirror()
        controller.send(Ready())

    def serve(self) -> None:
        while True:
            self._step(self._controller.receive())

    def _step(self, plan: StepPlan) -> None:
        for request_id in plan.released:
            self._drafter.release(request_id)
        requests = self._mirror.apply(plan)
        if plan.budget is None:
            return
        # If the next plan is here already, rank 0 has gone ahead without these trees.
        if plan.wants_trees and not self._controller.has_message():
            self._propose(plan, plan.budget, requests)
        if plan.send_hidden:
            self._ingest_hidden(plan, requests)
        elif prompts := [
            Span(request, row.start, row.end)
            for row, request in zip(plan.rows, requests, strict=True)
            if row.start < max(request.num_prompt_tokens, len(request.tokens) - 1)
        ]:
            self._drafter.ingest(prompts, None)

    def _propose(self, plan: StepPlan, budget: Budget, requests: Sequence[RequestView]) -> None:
        rows = {index: DraftRow(requests[index], row.depth) for index, row in enumerate(plan.rows) if row.depth}
        before = self._drafter.pass_seconds
        proposed = self._drafter.propose(list(rows.values()), budget)
        usable = [self._trim(found, row.depth, budget) for found, row in zip(proposed, rows.values(), strict=True)]
        trees = dict(zip(rows, select(usable, budget.nodes, budget.row_nodes), strict=True))
        self._link.send(Proposal(plan.epoch, plan.step, self._drafter.pass_seconds - before), pack_trees(trees))

    def _trim(self, candidates: Candidates, depth: int, budget: Budget) -> Candidates:
        """Drop what the ranks have no page or no embedding for, and what is not worth their time."""
        tokens, paths, worths = candidates.tree.tokens, candidates.tree.paths(), candidates.worths
        return prune(
            candidates,
            lambda n: len(paths[n]) <= depth and 0 <= tokens[n] < self._vocab_size and worths[n] >= budget.min_worth,
        )

    def _ingest_hidden(self, plan: StepPlan, requests: Sequence[RequestView]) -> None:
        if (parcel := self._link.receive()) is None:
            raise ConnectionResetError("rank 0 closed the link")
        outcome, hidden = parcel
        assert (outcome.epoch, outcome.step) == (plan.epoch, plan.step)
        spans = [
            Span(request, row.start, row.end + len(run.tokens[1:]), run.tokens)
            for row, request, run in zip(plan.rows, requests, outcome.runs, strict=True)
        ]
        self._drafter.ingest(spans, hidden.to(self.kernels.device))
