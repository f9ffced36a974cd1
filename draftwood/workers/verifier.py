"""The loop of a verifier rank."""

import time
from collections import Counter
from collections.abc import Sequence

import torch

from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.cpu.shared_memory import share_memory
from draftwood.kernels.group import latency
from draftwood.messages import Loading, Ready, RequestView, StepOutcome, StepPlan, Trees
from draftwood.models.caches import total_costs
from draftwood.tree import TokenTree
from draftwood.workers.blueprint import Blueprint
from draftwood.workers.channel import Channel
from draftwood.workers.graph_runner import open_runner
from draftwood.workers.host import describe, usable_cores
from draftwood.workers.mirror import Mirror
from draftwood.workers.proposals import unpack_trees
from draftwood.workers.wiring import Wiring

DRAFT_DEADLINE_SECONDS = 5.0


class Verifier:
    def __init__(self, blueprint: Blueprint, controller: Channel, wiring: Wiring) -> None:
        self._controller, self._wiring = controller, wiring
        config, group = blueprint.config, wiring.group
        threads = max(1, (config.cpu_threads or usable_cores()) // config.tp_size)
        device = torch.device(blueprint.device)
        self.kernels, warning = choose_kernels(
            device, blueprint.target.dtype, threads, config.kernel_backend, not config.disable_cuda_graph
        )
        if device.type == "cpu" and group.size > 1:
            group = share_memory(group, self.kernels, config.watchdog_timeout)
        model, weight_bytes = blueprint.target.load(
            self.kernels, group, config.fp8_cache, lambda share: controller.send(Loading(share))
        )
        controller.send(describe(self.kernels, warning, weight_bytes, total_costs(model.caches)))

        self._leads = group.rank == 0
        self._taps = blueprint.drafter.taps if blueprint.drafter and self._leads else ()
        self._runner = open_runner(blueprint, model, self.kernels, group, controller.receive(), self._taps)
        self._mirror = Mirror()
        self._drafter_is_late = False
        notes = [*self.kernels.notes]
        if group.size > 1:
            row = torch.zeros(blueprint.target.architecture.hidden_size, dtype=self.kernels.activation_dtype)
            notes.append(f"An all-reduce of one token takes {latency(group, row.to(device)) * 1e6:.0f} us")
        controller.send(Ready(tuple(notes)))

    def serve(self) -> None:
        while True:
            self._step(self._controller.receive())

    def _step(self, plan: StepPlan) -> None:
        requests = self._mirror.apply(plan)
        self._runner.admit(plan.admissions)
        trees, draft_seconds = self._adopt_trees(plan, requests)
        taps, await_masks = (
            self._taps if plan.send_hidden else (),
            self._controller.receive if plan.wants_masks else None,
        )
        verdict = self._runner.verify(plan.rows, requests, trees, taps, await_masks)
        outcome = StepOutcome(plan.epoch, plan.step, verdict.runs, verdict.pass_seconds + draft_seconds, _census(trees))
        if self._leads:
            self._controller.send(outcome)  # Before the commit, which then overlaps the controller's work.
        hidden = self._runner.settle(verdict)
        if self._wiring.link and hidden is not None:
            self._wiring.link.send(outcome, hidden)

    def _adopt_trees(self, plan: StepPlan, requests: Sequence[RequestView]) -> tuple[Sequence[TokenTree | None], float]:
        """The trees that every rank verifies, and the drafter's time in its model."""
        roots = tuple(
            TokenTree.root(request.tokens[-1]) if row.end == len(request.tokens) else None
            for row, request in zip(plan.rows, requests, strict=True)
        )
        if not plan.wants_trees:
            return roots, 0.0
        if not self._leads:
            word = self._wiring.ranks[0].receive()
            assert (word.epoch, word.step) == (plan.epoch, plan.step)
            return word.trees, 0.0
        trees, draft_seconds = self._await_drafter(plan, roots)
        for listener in [*self._wiring.ranks, *[self._controller] * plan.wants_masks]:
            listener.send(Trees(plan.epoch, plan.step, trees))
        return trees, draft_seconds

    def _await_drafter(
        self, plan: StepPlan, roots: tuple[TokenTree | None, ...]
    ) -> tuple[tuple[TokenTree | None, ...], float]:
        """A drafter that has missed its deadline is not waited for again until something arrives from it."""
        assert self._wiring.link
        deadline = time.monotonic() + DRAFT_DEADLINE_SECONDS
        while parcel := self._wiring.link.receive(0 if self._drafter_is_late else max(deadline - time.monotonic(), 0)):
            proposal, packed = parcel
            self._drafter_is_late = False
            if (proposal.epoch, proposal.step) == (plan.epoch, plan.step):
                return unpack_trees(packed, roots), proposal.pass_seconds
        self._drafter_is_late = True
        return roots, 0.0


def _census(trees: Sequence[TokenTree | None]) -> tuple[tuple[int, int, int], ...]:
    nodes = Counter(node for tree in trees if tree for node in zip(tree.sources, map(len, tree.paths()), strict=True))
    return tuple((source, depth, count) for (source, depth), count in nodes.items() if depth)
