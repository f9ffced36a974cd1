"""The drafter's loop."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from draftwood.core.drafts import MOST_ROWS, NO_DRAFTS, Drafts, concatenate
from draftwood.core.messages.answers import Answer, ForgetAnswers
from draftwood.core.messages.learning import Activity, Learning
from draftwood.core.messages.lifecycle import Ping, Ready
from draftwood.core.messages.step import Budget, DraftCandidates, Proposal, Pruned, StepPlan
from draftwood.core.request_table import Spans
from draftwood.drafters.base import DraftRows
from draftwood.drafters.trees.calibration import Calibration
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.guard import Guard
from draftwood.kernels.interface import Kernels
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.workers.distributed.channel import Channel
from draftwood.workers.distributed.connections import Connections
from draftwood.workers.distributed.mailbox import Mailbox
from draftwood.workers.draft.selection import choose_drafts
from draftwood.workers.host import await_others, await_split, describe, taking_turns, usable_cores
from draftwood.workers.resolved_config import ResolvedConfig
from draftwood.workers.trace import Tracer
from draftwood.workers.warm_up import warm_up_drafter

_LEAST_PROMPT = 24  # Tokens from which a pass is timed as a prompt's.


class DrafterLoop:
    def __init__(self, resolved: ResolvedConfig, controller: Channel, connections: Connections) -> None:
        config, spec = resolved.config, resolved.drafter
        assert spec and connections.link
        self._controller, self._link = controller, connections.link
        self._threads = config.cpu_threads or usable_cores()
        with taking_turns(resolved):
            if spec.dtype is None:
                self.kernels: Kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
            else:  # The ranks sleep while it drafts, so it takes all their cores.
                device, graphs = torch.device(resolved.device), not config.disable_cuda_graph
                self.kernels = choose_kernels(device, spec.dtype, self._threads, config.kernel_backend, graphs)
            self._drafter = drafter = spec.load(self.kernels)
        await_split(controller, self.kernels, drafter.weight_bytes, drafter.cache_costs)
        with taking_turns(resolved):
            working_bytes = warm_up_drafter(resolved, drafter, Guard(self.kernels))
        await_others(controller)
        await_others(controller)  # The ranks warm up meanwhile.
        controller.send(describe(self.kernels, drafter.weight_bytes, drafter.cache_costs, working_bytes))

        size = controller.receive()
        self._requests = resolved.request_table(size.total_pages)
        with taking_turns(resolved):
            drafter.limit_pages(size.draft_pages)
            drafter.allocate(self._requests, size.num_pages)
            drafter.capture(resolved.graph_rows)
        self._vocab_size = resolved.target.architecture.vocab_size
        self._taps, self._pass_size = len(spec.taps), resolved.prefill_size
        self._mailbox, self._calibration = Mailbox(controller), Calibration(self._requests)
        self._in_flight: StepPlan | None = None  # The target's step, whose outcome it has not taken in.
        self._trace = Tracer(controller.send if config.trace_file else None)
        self._token_seconds: deque[float] = deque(maxlen=5)  # Of recent prompts.
        self._reported: Learning | None = None
        self._report_learning()
        controller.send(Ready(tuple(self.kernels.notes), tuple(self.kernels.fallbacks)))

    def serve(self) -> None:
        with contextlib.closing(self._drafter):
            while True:
                self._handle(self._mailbox.receive())
                self._trace.flush()

    def _handle(self, message: Ping | Activity | Answer | ForgetAnswers | StepPlan) -> None:
        match message:
            case Ping():
                self._await_outcome()
                self._report_learning()
                self._controller.send(message)
            case Activity():
                self._await_outcome()
                self._drafter.set_idle(message.is_idle, self._threads)
            case Answer():
                with self._trace("remember"):
                    self._drafter.remember(message)
            case ForgetAnswers():
                self._drafter.forget_answers()
            case _:
                self._step(message)

    def _report_learning(self) -> None:
        if (learning := self._drafter.learning) is not self._reported:
            self._controller.send(learning)
            self._reported = learning

    def _step(self, plan: StepPlan) -> None:
        """All that does not depend on the previous step's outcome is done before waiting for that."""
        if plan.resumes or not plan.is_ahead:  # It may reuse that step's slots and pages.
            self._await_outcome()
        with self._trace("follow"):
            for slot, length in plan.released:
                self._drafter.release(slot, length)
                self._calibration.release(slot)
            self._requests.apply(plan)
            self._drafter.follow(plan)
            slots, depths, steered = np.array([(row.slot, row.depth, row.steered) for row in plan.rows]).T.copy()
            has_backlog, budget = plan.has_backlog, plan.budget if plan.wants_trees else None
            prompts = [(row.slot, *row.chunk) for row in plan.rows if row.chunk and row.drafter_reads]
        self._await_outcome()
        if has_backlog:
            self._await_progress(plan)
        if budget:
            self._propose(plan, budget, DraftRows(slots, np.minimum(depths, self._requests.room(slots) - 1), steered))
        if prompts and not self._taps:
            with self._reading(sum(end - start for _, start, end in prompts), is_prompt=True):
                self._drafter.read_prompts(Spans.of(prompts))
        self._in_flight = plan

    def _propose(self, plan: StepPlan, budget: Budget, planned: DraftRows) -> None:
        began, numbers = time.perf_counter(), (planned.depths > 0).nonzero()[0][:MOST_ROWS]
        rows, scored = DraftRows(*(field[numbers] for field in planned)), NO_DRAFTS
        if len(numbers):
            with self._trace("draft"):
                hint = replace(budget, trust=self._calibration.trust) if budget.rate else budget
                scored = self._trim(self._drafter.propose(rows, hint), rows.depths)
                if rows.steered.any():
                    scored = self._steer(plan, scored, numbers, planned)
        with self._trace("select"):
            # Only now, since a node becomes likelier when its illegal siblings are pruned.
            calibrated = self._calibration.apply(scored) if budget.rate else scored
            chosen, histogram = choose_drafts(calibrated, budget, rows.depths)
            chosen.rows[:] = numbers[chosen.rows]
            seconds = None if self._drafter.is_catching_up or not len(numbers) else time.perf_counter() - began
            token_seconds = statistics.median_low(self._token_seconds or [0.0])
            report = self._drafter.pass_seconds * bool(len(numbers)), seconds, histogram, token_seconds
            self._link.send(Proposal(plan.epoch, plan.step, *report), chosen.pack())
        if budget.rate:
            with self._trace("calibrate"):
                self._calibration.learn(plan.step, rows.slots, scored)

    def _trim(self, drafts: Drafts, depths: NDArray) -> Drafts:
        """Drop what the ranks have no page or no embedding for."""
        return drafts.prune((drafts.depths <= depths[drafts.rows]) & (drafts.tokens.view(np.uint32) < self._vocab_size))

    def _steer(self, plan: StepPlan, drafts: Drafts, numbers: NDArray, planned: DraftRows) -> Drafts:
        """With the grammars' changes. The controller numbers rows as the plan does."""
        is_steered = planned.steered[numbers[drafts.rows]] > 0
        shown, others = (drafts.take(part.nonzero()[0]) for part in (is_steered, ~is_steered))
        shown.rows[:] = numbers[shown.rows]
        self._controller.send(DraftCandidates(plan.epoch, plan.step, shown.pack(), tuple(planned.depths.tolist())))
        pruned = Drafts.unpack(self._mailbox.await_reply(Pruned, plan).drafts)
        return concatenate([others, pruned.with_rows(numbers.searchsorted(pruned.rows))])

    def _await_outcome(self) -> None:
        if plan := self._in_flight:
            self._in_flight = None
            self._await_progress(plan)

    def _await_progress(self, plan: StepPlan) -> None:
        """Messages for other steps were meant for the drafter that this one replaces."""
        while (parcel := self._link.receive()) and (parcel[0].epoch, parcel[0].step) != (plan.epoch, plan.step):
            pass
        if parcel is None:
            raise ConnectionResetError("rank 0 closed the link")
        progress, hidden = parcel
        news = np.frombuffer(bytearray(progress.tokens), np.int32).reshape(3, -1)
        self._requests.extend(news[0], news[1], news[2])
        if progress.positions and self._taps:
            places, size = np.frombuffer(bytearray(progress.positions), np.int32).reshape(2, -1), self._pass_size
            # After a swap, a GPU may still send the further tap of a drafter that learned.
            hidden = hidden[:, : self._taps].contiguous().to(self.kernels.device)
            with self._reading(len(hidden), is_prompt=len(hidden) >= news.shape[1] + _LEAST_PROMPT):
                for first in range(0, len(hidden), size):
                    part = slice(first, first + size)
                    self._drafter.ingest(places[0, part], places[1, part], hidden[part])
        self._drafter.extend(news[0], news[1], news[2])

    @contextlib.contextmanager
    def _reading(self, tokens: int, *, is_prompt: bool) -> Iterator[None]:
        """Times what reading a prompt costs the draft model."""
        began = self.kernels.now() if is_prompt and tokens >= _LEAST_PROMPT else None
        with self._trace("ingest"):
            yield
        if began:
            (ended := self.kernels.now()).wait()
            self._token_seconds.append(ended.since(began) / tokens)
