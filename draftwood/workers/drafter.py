"""The drafter's loop."""

from collections.abc import Sequence

import torch

from draftwood.config import pages_for
from draftwood.drafters.base import DraftRow, Span
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.reference import Kernels
from draftwood.messages import Budget, Offer, Proposal, Ready, RequestView, StepPlan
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
            self.kernels, warning = choose_kernels(
                device, spec.dtype, threads, config.kernel_backend, not config.disable_cuda_graph
            )
        self._drafter = spec.load(self.kernels)
        controller.send(describe(self.kernels, warning, self._drafter.weight_bytes, self._drafter.cache_costs))

        self._drafter.allocate(pages := controller.receive().num_pages)
        self._drafter.capture(blueprint.graph_rows, min(pages, pages_for(blueprint.context_length)))
        self._vocab_size = blueprint.target.architecture.vocab_size
        self._mirror = Mirror()
        self._next_plan: StepPlan | None = None  # One that came in place of a reply.
        controller.send(Ready(tuple(self.kernels.notes)))

    def serve(self) -> None:
        while True:
            plan, self._next_plan = self._next_plan or self._controller.receive(), None
            self._step(plan)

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
        rows = {
            index: DraftRow(requests[index], row.depth, row.steered) for index, row in enumerate(plan.rows) if row.depth
        }
        before = self._drafter.pass_seconds
        proposed = self._drafter.propose(list(rows.values()), budget)
        found = {index: self._trim(each, rows[index].depth) for index, each in zip(rows, proposed, strict=True)}
        if steered := [index for index in rows if plan.rows[index].steered]:
            self._controller.send(Offer(plan.epoch, plan.step, tuple(found[index] for index in steered)))
            if isinstance(reply := self._controller.receive(), StepPlan):  # Rank 0 has gone ahead.
                # It takes the drafter for late until it hears from it, so an empty proposal is sent all the same.
                self._next_plan, rows, found = reply, {}, {}
            else:
                found |= zip(steered, reply.candidates, strict=True)
        # Only now, since a node gains worth when its illegal siblings go.
        usable = [_worthy(each, budget.min_worth) for each in found.values()]
        trees = dict(zip(rows, select(usable, budget.nodes, budget.row_nodes), strict=True))
        self._link.send(Proposal(plan.epoch, plan.step, self._drafter.pass_seconds - before), pack_trees(trees))

    def _trim(self, candidates: Candidates, depth: int) -> Candidates:
        """Drop what the ranks have no page or no embedding for."""
        tokens, paths = candidates.tree.tokens, candidates.tree.paths()
        return prune(candidates, lambda node: len(paths[node]) <= depth and 0 <= tokens[node] < self._vocab_size)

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


def _worthy(candidates: Candidates, min_worth: float) -> Candidates:
    worths = candidates.worths
    return candidates if min(worths) >= min_worth else prune(candidates, lambda node: worths[node] >= min_worth)
