"""The loop of a verifier rank."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from draftwood.core.drafts import NO_DRAFTS, Drafts
from draftwood.core.messages.lifecycle import Loading, Ping, Ready, Retap
from draftwood.core.messages.step import Masks, Proposal, Run, StepOutcome, StepPlan, StepTiming, Trees
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.cpu.shared_memory import share_memory
from draftwood.kernels.group import latency
from draftwood.kernels.guard import Guard
from draftwood.kernels.moments import Moment
from draftwood.models.layers.caches import total_costs
from draftwood.workers.distributed.channel import Channel, frame
from draftwood.workers.distributed.connections import Connections
from draftwood.workers.distributed.mailbox import Mailbox
from draftwood.workers.distributed.nccl_settings import limit_on_peers, writing_to_peers
from draftwood.workers.host import await_others, await_split, describe, taking_turns, usable_cores
from draftwood.workers.resolved_config import ResolvedConfig
from draftwood.workers.target.drafter_client import DrafterClient
from draftwood.workers.target.graph_runner import open_runner
from draftwood.workers.target.hidden_window import HiddenWindow
from draftwood.workers.target.runner import Launched
from draftwood.workers.target.verdict import Verdict
from draftwood.workers.trace import Tracer
from draftwood.workers.warm_up import warm_up_rank

_POLL_SECONDS = 1e-4


class _InFlight(NamedTuple):
    plan: StepPlan
    needs_drafter: bool
    step: Launched | None  # `None` if all its requests had ended.
    proposal: Proposal | None
    idle_since: Moment

    @property
    def has_drafts(self) -> bool:
        return self.step is not None and len(self.step.layout.drafts) > 0


class Verifier:
    def __init__(self, resolved: ResolvedConfig, controller: Channel, connections: Connections) -> None:
        self._controller, self._connections = controller, connections
        config, group = resolved.config, connections.group
        threads = max(1, (config.cpu_threads or usable_cores()) // config.tp_size)
        device = torch.device(resolved.device)
        self._leads = group.rank == 0
        taps = resolved.drafter.taps if resolved.drafter and self._leads else ()
        with taking_turns(resolved):
            self.kernels = kernels = choose_kernels(
                device, resolved.target.dtype, threads, config.kernel_backend, not config.disable_cuda_graph
            )
            if device.type == "cpu" and group.size > 1:
                group = share_memory(group, kernels, config.watchdog_timeout)
            one_shot = None
            if group.device.type == "cuda" and config.kernel_backend != "reference":
                from draftwood.kernels.cuda.collectives.group import OneShotGroup  # It needs Triton.

                group = one_shot = OneShotGroup(group)
            model, weight_bytes = resolved.target.load(
                kernels, group, config.fp8_cache, lambda share: controller.send(Loading(share))
            )
        if await_split(controller, kernels, weight_bytes, total_costs(model.caches)):
            model.split_caches(resolved.context_length)
        await_others(controller)  # The drafter warms up first. On a shared GPU, each would spoil the other's timings.
        with taking_turns(resolved):
            working_bytes = warm_up_rank(resolved, model, Guard(kernels), group, taps)
        await_others(controller)  # Until a neighbour on the GPU has given back its warm-up's memory.
        if one_shot:
            with writing_to_peers():
                one_shot.tune(kernels, resolved.target.architecture.hidden_size, limit_on_peers())
        controller.send(describe(kernels, weight_bytes, total_costs(model.caches), working_bytes))

        size = self._size = controller.receive()
        self._hidden_size = resolved.target.architecture.hidden_size
        with taking_turns(resolved):
            requests = resolved.request_table(size.total_pages)
            self._runner = open_runner(resolved, model, kernels, group, requests, size, taps)
            window = self._open_window(taps)
        self._drafter = DrafterClient(connections, requests, window, resolved.draft_deadline)
        self._mailbox = Mailbox(controller)
        self._in_flight: _InFlight | None = None  # Launched, and not read yet.
        self._latest_end: Moment | None = None
        self._unreported: tuple[_InFlight, Verdict | None] | None = None
        self._had_prompt = False
        self._trace = Tracer(controller.send if config.trace_file else None, kernels.now())
        notes = [*self.kernels.notes]
        if group.size > 1:
            row = torch.zeros(resolved.target.architecture.hidden_size, dtype=self.kernels.activation_dtype)
            notes.append(f"An all-reduce of one token takes {latency(group, row.to(device)) * 1e6:.0f} us")
        controller.send(Ready(tuple(notes), tuple(kernels.fallbacks)))

    def serve(self) -> None:
        while True:
            self._finish_unless_a_plan_comes()
            if isinstance(message := self._mailbox.receive(), Ping):
                self._finish()
                self._controller.send(message)
            elif isinstance(message, Retap):
                self._finish()
                self._runner.taps, self._drafter.window = message.taps, self._open_window(message.taps)
            else:
                self._launch(message)

    def _open_window(self, taps: Sequence[int]) -> HiddenWindow | None:
        if not taps:
            return None
        kernels, shape = self.kernels, (len(taps), self._hidden_size)
        return HiddenWindow(
            self._runner.requests, self._size.num_pages, shape, kernels.activation_dtype, kernels.device
        )

    def _finish_unless_a_plan_comes(self) -> None:
        while self._in_flight and self._in_flight.step and not self._in_flight.step.done.has_passed():
            if self._mailbox.has_message():
                return
            time.sleep(_POLL_SECONDS)
        self._finish()

    def _launch(self, plan: StepPlan) -> None:
        """Queues a step behind the previous one, which it reads first only if it depends on the result."""
        idle_since = self._latest_end if plan.is_ahead and self._latest_end else self.kernels.now()
        needs_drafter, wants_trees, wants_masks = plan.needs_drafter, plan.wants_trees, plan.wants_masks
        has_backlog = plan.has_backlog
        if not plan.is_ahead:  # It may reuse the slots of a step that only rank 0 is sure to have read.
            self._finish()
        with self._trace("follow"):
            rows = self._runner.follow(plan)
            self._drafter.follow(plan)
        # This must not depend on timing, since all ranks have to leave out the same rows.
        knows_tokens = needs_drafter or not self.kernels.is_asynchronous
        if knows_tokens or (self._in_flight and self._in_flight.has_drafts):
            self._read()
            # In steady decoding the report waits for the launch, so that nothing competes with the drafter meanwhile.
            if wants_masks or has_backlog or self._had_prompt or not self.kernels.is_asynchronous:
                self._report()
        with self._trace("await trees"):
            if self._leads and has_backlog:
                self._drafter.send_backlog(plan)
            rows = rows.running(self._runner.requests, knows_tokens=knows_tokens)
            drafts, proposal = self._adopt_trees(plan, wants_masks) if wants_trees else (NO_DRAFTS, None)
        with self._trace("forward"):
            forward = self._runner.forward(plan, rows, drafts) if len(rows.slots) else None
        self._finish()  # The controller fills this step's masks from that outcome, while this pass runs.
        with self._trace("sample"):
            masks = self._mailbox.await_reply(Masks, plan) if wants_masks else None
            step = self._runner.sample(forward, masks) if forward else None
        self._in_flight = _InFlight(plan, needs_drafter, step, proposal, idle_since)
        self._latest_end = step.done if step else None
        self._had_prompt = any(row.chunk for row in plan.rows)

    def _adopt_trees(self, plan: StepPlan, wants_masks: bool) -> tuple[Drafts, Proposal | None]:
        """The drafts that every rank verifies, and on rank 0 what the drafter said of them."""
        if not self._leads:
            trees = self._connections.ranks[0].receive()
            assert (trees.epoch, trees.step) == (plan.epoch, plan.step)
            return Drafts.unpack(trees.drafts), None
        packed, proposal = self._drafter.await_trees(plan)
        if listeners := [*self._connections.ranks, *[self._controller] * wants_masks]:
            data = frame(Trees(plan.epoch, plan.step, packed))
            for listener in listeners:
                listener.socket.sendall(data)
        return Drafts.unpack(packed), proposal

    def _finish(self) -> None:
        self._read()
        self._report()

    def _read(self) -> None:
        """Takes in the step in flight, if there is one."""
        if (flight := self._in_flight) is None:
            return
        self._in_flight, verdict = None, self._runner.read(flight.step) if flight.step else None
        if self._leads and flight.needs_drafter:  # It comes first, since the next step waits for it.
            self._drafter.send_outcome(flight.plan, verdict)
        if verdict:
            self._runner.advance(verdict)
        self._unreported = flight, verdict

    def _report(self) -> None:
        if self._unreported is None:
            return
        (flight, verdict), self._unreported = self._unreported, None
        with self._trace("report"):
            if self._leads:
                self._controller.send(self._outcome(flight, verdict))
                if verdict:
                    self._drafter.keep(verdict, was_sent=flight.needs_drafter)
        if flight.step:
            self._trace.on_device("pass", flight.step.began, flight.step.done)
        self._trace.flush()

    def _outcome(self, flight: _InFlight, verdict: Verdict | None) -> StepOutcome:
        plan, step = flight.plan, flight.step
        if not (step and verdict):
            return StepOutcome(plan.epoch, plan.step, (Run(),) * len(plan.rows), proposal=flight.proposal)
        began, layout = step.began, verdict.layout
        timing = StepTiming(step.done.since(began), step.ended.since(began), began.since(flight.idle_since))
        runs, sizes = verdict.runs(len(plan.rows), self._runner.requests), (len(layout.starts), len(layout.token_rows))
        return StepOutcome(
            plan.epoch, plan.step, runs, *sizes, timing, verdict.census(), flight.proposal, verdict.prompt_scores
        )
