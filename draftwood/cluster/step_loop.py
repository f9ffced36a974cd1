"""The controller's loop: keep two plans in flight, and follow the workers one step behind."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from draftwood.cluster.executor.supervisor import Supervisor
from draftwood.cluster.executor.worker_group import WorkerGroup
from draftwood.cluster.grammar.step import StepGrammars
from draftwood.cluster.observability.metrics import Metrics
from draftwood.cluster.observability.stats import DecodeTiming, processes
from draftwood.cluster.observability.timeline import Timeline
from draftwood.cluster.requests.manager import RequestManager
from draftwood.cluster.scheduling.entry import Entry
from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.cluster.scheduling.step import Step
from draftwood.core.config import EngineConfig
from draftwood.core.messages.answers import ForgetAnswers
from draftwood.core.messages.client import Notice
from draftwood.core.messages.step import StepOutcome
from draftwood.core.requests.outputs import Delta

_IN_FLIGHT = 2


@dataclass
class StepLoop:
    config: EngineConfig
    scheduler: Scheduler
    requests: RequestManager
    workers: WorkerGroup
    supervisor: Supervisor
    metrics: Metrics
    timeline: Timeline
    timing: DecodeTiming = field(default_factory=DecodeTiming)
    _commits: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self) -> None:
        try:
            while True:
                await self._recover(await self.supervisor.run(self._run_steps(), self.scheduler.recap))
        finally:  # Or a flush would wait for ever.
            self.scheduler.retiring.clear()
            self._commits.set()

    async def flush_cache(self) -> int:
        """A request that has just ended holds its pages for one more step, and they are to be flushed too."""
        ended = set(self.scheduler.retiring)
        while not ended.isdisjoint(self.scheduler.retiring):
            self._commits.clear()
            await self._commits.wait()
        self.workers.tell_drafter(ForgetAnswers())
        return self.scheduler.pool.flush()

    async def _run_steps(self) -> None:
        while True:
            self.requests.release_held()
            self._plan_ahead()
            while self.scheduler.in_flight:
                step, outcome = self.scheduler.in_flight[0], await self.workers.outcome()
                with self.timeline.trace("commit"):
                    deltas = self.scheduler.commit(outcome)
                self.workers.committed()
                self.scheduler.speculation.observe(step.load, step.plan, outcome)
                self._plan_ahead()
                self._report(step, outcome, deltas)
                if not self.scheduler.in_flight:
                    self._plan_ahead()  # For what the report has released.
            self.requests.arrived.clear()
            with self.metrics.idling(), self.scheduler.speculation.learning.idling(self.workers.tell_drafter):
                await self.requests.arrived.wait()

    def _plan_ahead(self) -> None:
        self.scheduler.speculation.drafter_trouble = self.supervisor.drafter_trouble
        while len(self.scheduler.in_flight) < _IN_FLIGHT:
            with self.timeline.trace("plan"):
                if (step := self.scheduler.plan()) is None:
                    return
                self.workers.send(step.plan, StepGrammars(step, self.config) if step.plan.wants_masks else None)
            self.metrics.admitted(step.admitted)

    def _report(self, step: Step, outcome: StepOutcome, unmade: list[tuple[Entry, Callable[[], Delta]]]) -> None:
        """The work that no plan depends on: text and metrics."""
        with self.timeline.trace("report"):
            for scores in outcome.prompt_scores:
                self.requests.deliver_scores(step.shares[scores.row].entry, scores)
            deltas = [(entry, make()) for entry, make in unmade]
            self.metrics.stepped(outcome, step.load.prompt_tokens, deltas)
            for entry, delta in deltas:
                if delta.finish_reason and delta.token_ids and entry.sequence.hints.answer_scope:
                    self.workers.tell_drafter(entry.sequence.answer())
                self.requests.deliver(entry, delta)
            self.requests.release_held()
            if outcome.rows and not step.load.prompt_tokens:
                self.timing.add(outcome, sum(len(delta.token_ids) for _, delta in deltas))
        if self.metrics.status_is_due:
            self.requests.outbox.notify(Notice(self.metrics.status(self.stats()), is_status=True))
        self.timeline.trace.flush()
        self._commits.set()

    async def _recover(self, cause: str) -> None:
        for entry in [each for each in self.scheduler.running.values() if each.sequence.problem]:
            self.requests.refuse(entry, str(entry.sequence.problem))  # Its grammar failed in the step that was lost.
        culprit = self.scheduler.restart()
        self._commits.set()
        if culprit:
            crashes = self.scheduler.crashes.count(culprit)
            problem = f"The ranks were lost {crashes} times in this request's steps, the last time alone. {cause}"
            self.requests.refuse(culprit, problem, is_fault=True)
            self.supervisor.excuse(crashes)
        await self.supervisor.restart(cause)

    def stats(self) -> dict[str, Any]:
        scheduler = self.scheduler
        scheduler.speculation.drafter_trouble = self.supervisor.drafter_trouble
        nodes, drafting = scheduler.status()
        return {
            "state": "restarting" if self.supervisor.restarting else "serving",
            "running": len(scheduler.running),
            "queued": self.requests.queued,
            "free_pages": scheduler.free_pages,
            "total_pages": scheduler.pool.total,
            "touched_pages": scheduler.pool.touched,
            "dcp_size": len(self.supervisor.size.shares) or 1,
            "context_length": self.requests.context_length,
            "preemptions": scheduler.preemptions,
            "node_budget": nodes,
            "drafting": drafting,
            "drafter": scheduler.speculation.description,
            "fixed_budget": scheduler.speculation.is_fixed,
            "learning": scheduler.speculation.learning.stats(),
            "grammars": self.requests.grammars.stats(),
            "decode_timing": asdict(self.timing),
            "processes": processes(self.supervisor),
        }
