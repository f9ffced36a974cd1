"""Runs steps on the workers that are there now, and notices those that fall silent."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from draftwood.cluster.executor.connection import WorkerConnection
from draftwood.cluster.executor.drafter_plans import DrafterPlanBuilder
from draftwood.cluster.grammar.step import StepGrammars
from draftwood.cluster.observability.timeline import Timeline
from draftwood.cluster.scheduling.recurrent_states import BLANK
from draftwood.core.messages.answers import Answer, ForgetAnswers
from draftwood.core.messages.learning import Activity, Learning
from draftwood.core.messages.step import (
    Admission,
    DraftCandidates,
    Pruned,
    Row,
    Sampling,
    StepOutcome,
    StepPlan,
    TraceSpans,
    Trees,
)
from draftwood.workers.distributed.channel import frame
from draftwood.workers.resolved_config import ResolvedConfig

STUCK_DRAFTER_SECONDS = 30.0
_MOST_MISSES = 3  # In a row, by a drafter that does answer pings. Its link may be broken.
_HEARTBEAT_SECONDS = 1.0


@dataclass(slots=True)
class _InFlight:
    plan: StepPlan
    grammars: StepGrammars | None
    outcome: asyncio.Future[StepOutcome]
    early: list[tuple[WorkerConnection, Any]] = field(default_factory=list)  # Messages that wait for its turn.


class WorkerGroup:
    """Only the oldest step in flight is served, since the next one's grammars go on from its outcome."""

    def __init__(self, resolved: ResolvedConfig, timeline: Timeline, on_learning: Callable[[Learning], None]) -> None:
        self.ranks: list[WorkerConnection] = []
        self.drafter: WorkerConnection | None = None
        self._in_flight: deque[_InFlight] = deque()
        self._timeout, self._draft_deadline = resolved.config.watchdog_timeout, resolved.draft_deadline
        self._resolved, self._timeline, self._on_learning = resolved, timeline, on_learning
        self._drafter_plans, self._misses = DrafterPlanBuilder(), 0

    def lose_ranks(self) -> None:
        self.ranks = []
        self._in_flight.clear()

    def add_drafter(self, connection: WorkerConnection, recap: StepPlan | None) -> None:
        """`recap` tells it of the requests that are running already."""
        self.drafter, self._drafter_plans, self._misses = connection, DrafterPlanBuilder(), 0
        if recap:
            self._drafter_plans.skip(recap)

    def send(self, plan: StepPlan, grammars: StepGrammars | None) -> None:
        """There are grammars if the plan wants masks."""
        data, needs_drafter = frame(plan), plan.needs_drafter
        self._in_flight.append(_InFlight(plan, grammars, asyncio.get_running_loop().create_future()))
        if self.drafter and needs_drafter:  # It comes first, since the ranks wait for it.
            self.drafter.write(data if (folded := self._drafter_plans.build(plan)) is plan else frame(folded))
        self._tell_ranks(data)
        if self.drafter and not needs_drafter:
            self._drafter_plans.skip(plan)
        if len(self._in_flight) == 1:
            self._begin_serving()

    def tell_drafter(self, message: Activity | Answer | ForgetAnswers) -> None:
        """A drafter that starts later knows no answers."""
        if self.drafter:
            self.drafter.write(frame(message))

    async def finish_drafting(self) -> None:
        """Waits for the steps in flight that need the drafter. Later ones must do without it."""
        while any(step.plan.needs_drafter for step in self._in_flight):
            await asyncio.sleep(0.005)

    async def outcome(self) -> StepOutcome:
        """Of the oldest step in flight. If a rank is lost, this waits to be cancelled."""
        step = self._in_flight[0]
        timer = asyncio.get_running_loop().call_later(self._timeout, self._time_out)
        try:
            outcome = await step.outcome
        finally:
            timer.cancel()
        # A step that was planned before the drafter's lateness was known does not count against it again.
        if self.drafter and not self.drafter.is_late and step.plan.wants_trees:
            self._misses = 0 if outcome.proposal else self._misses + 1
            if self._misses >= _MOST_MISSES:
                self.drafter.end(f"was too late with its trees {self._misses} times in a row.")
            elif self._misses:
                self.drafter.is_late = True
                self.drafter.ping(again=True)  # An earlier ping would be answered before this step's work.
        return outcome

    def committed(self) -> None:
        """The oldest step is over, and the next one's turn has come."""
        self._in_flight.popleft()
        if self._in_flight:
            self._begin_serving()

    async def warm_up(self) -> None:
        """A step of one token, on ranks that hold no request. If it fails, no request is to blame."""
        states = (BLANK, BLANK + 1) if self._resolved.target.architecture.is_recurrent else None
        self.send(
            StepPlan(-1, -1, (Row(0, 0, (0,), (0, 1)),), (Admission(0, (0,), 1, 2, Sampling(), 0, states),)), None
        )
        await self.outcome()
        self.committed()

    async def send_heartbeats(self) -> None:
        """Pings the workers that no step is waiting for. Never returns."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            for connection in () if self._in_flight else self.ranks:
                connection.ping()
                if connection.silence > self._timeout:
                    connection.end(f"did not answer for {self._timeout:g} seconds, which --watchdog-timeout allows.")
            if (drafter := self.drafter) and not any(step.plan.needs_drafter for step in self._in_flight):
                drafter.ping()
                drafter.is_late |= drafter.silence > self._draft_deadline
                if drafter.silence > (limit := min(STUCK_DRAFTER_SECONDS, self._timeout)):
                    drafter.end(f"did not answer for {limit:g} seconds.")

    def handle(self, connection: WorkerConnection, message: Any) -> bool:
        """Deal with a message, unless it belongs to a worker's start."""
        if isinstance(message, Learning):
            self._on_learning(message)
        if isinstance(message, TraceSpans):
            self._timeline.add("drafter" if connection.rank is None else f"rank {connection.rank}", message)
        if not isinstance(message, DraftCandidates | Trees | StepOutcome):
            return isinstance(message, Learning | TraceSpans)
        key = message.epoch, message.step
        step = next((each for each in self._in_flight if (each.plan.epoch, each.plan.step) == key), None)
        if step is None or step.outcome.done():
            if isinstance(message, DraftCandidates):  # Rank 0 has gone ahead without them.
                connection.write(frame(Pruned(*key)))
        elif isinstance(message, StepOutcome):
            step.outcome.set_result(message)
        elif step is self._in_flight[0]:
            self._serve(step, connection, message)
        else:
            step.early.append((connection, message))
        return True

    def _begin_serving(self) -> None:
        step = self._in_flight[0]
        if step.grammars and not step.plan.wants_trees:
            self._serve(step, self.ranks[0], Trees(step.plan.epoch, step.plan.step, b""))
        for connection, message in step.early:
            self._serve(step, connection, message)

    def _serve(self, step: _InFlight, connection: WorkerConnection, message: DraftCandidates | Trees) -> None:
        assert step.grammars
        try:
            if isinstance(message, DraftCandidates):
                with self._timeline.trace("prune"):
                    connection.write(frame(step.grammars.prune(message)))
            else:
                with self._timeline.trace("masks"):
                    self._tell_ranks(frame(step.grammars.masks(message.drafts)))
        except Exception as error:  # The controller's own, which is not to pass for a worker's silence.
            step.outcome.set_exception(error)

    def _tell_ranks(self, data: bytes) -> None:
        for connection in self.ranks:
            connection.write(data)

    def _time_out(self) -> None:
        self.ranks[0].end(
            f"did not finish a step in {self._timeout:g} seconds; any rank may be stuck. If the machine is merely "
            "slow, raise --watchdog-timeout or lower --chunked-prefill-size."
        )
