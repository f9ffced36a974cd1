"""Applies the user's switches and limits to the budget policy's decision."""

from collections.abc import Callable

from draftwood.cluster.speculation.budget import BudgetPolicy, DraftDecision, Load
from draftwood.cluster.speculation.learning import LearningControl
from draftwood.core.messages.step import Budget, StepOutcome, StepPlan
from draftwood.drafters.base import DrafterSpec
from draftwood.workers.resolved_config import ResolvedConfig

_DOES_NOT_PAY = "does not pay"


class SpeculationControl:
    def __init__(self, resolved: ResolvedConfig, warn: Callable[[str], None] = lambda _: None) -> None:
        self.learning = LearningControl(warn)
        self.enabled, self.is_fixed = True, resolved.config.speculative_fixed_budget
        self.batch_threshold = resolved.config.speculative_disable_batch_threshold
        self.drafter_trouble: str | None = None
        self._had_prompt = False
        self.use(resolved.drafter, resolved.config.speculative_draft_model_path)

    def use(self, drafter: DrafterSpec | None, path: str | None) -> None:
        """What was learned of another drafter does not hold for this one."""
        self._drafter, self._row_nodes = drafter, drafter.tree_size - 1 if drafter else 0
        self.description = {"algorithm": drafter.name if drafter else "NONE", "draft_model_path": path}
        self.has_model, has_lookups = not drafter or drafter.has_model, bool(drafter and drafter.has_lookups)
        self.learning.is_on = bool(drafter and drafter.learns)
        self.policy = BudgetPolicy(self._row_nodes, has_model=self.has_model, has_lookups=has_lookups)

    def depth(self, *, has_prediction: bool) -> int:
        """How deep a request's tree may be."""
        if (drafter := self._drafter) is None:
            return 0
        depth = drafter.deepest if has_prediction else drafter.depth
        return min(depth, self._row_nodes) if self.is_fixed else depth

    @property
    def spare_nodes(self) -> int:
        return self._drafter.spare_nodes if self._drafter else 0

    def decide(self, load: Load) -> DraftDecision | None:
        if self._obstacle(load):
            return None
        if self.is_fixed:
            nodes = max(load.decoding, 1) * self._row_nodes
            return DraftDecision(Budget(nodes, self._row_nodes, uses_model=self.has_model))
        decision = self.policy.decide(load)
        if not self.learning.is_listening:
            return decision
        decision = decision or DraftDecision(Budget(0, self._row_nodes, uses_model=False), rows=0)
        return decision._replace(reads_all=True)

    def status(self, load: Load) -> tuple[int, str]:
        """The nodes that a step is expected to verify, and "on" or the reason that drafting is off."""
        if obstacle := self._obstacle(load):
            return 0, obstacle
        if self.is_fixed:
            return max(load.decoding, 1) * self._row_nodes, "on"
        nodes = self.policy.expected_nodes(load)
        return nodes, "on" if nodes else _DOES_NOT_PAY

    def observe(self, load: Load, plan: StepPlan, outcome: StepOutcome) -> None:
        """Learn from a step. Without drafts the device need not have waited, so a wait for trees is all their cost."""
        if self._drafter is None or not outcome.rows:
            return
        timing, proposal = outcome.timing, outcome.proposal
        if self.learning.is_listening and plan.budget:
            self.learning.hear(sum(len(run.tokens) for run in outcome.runs))
        wait = timing.idle if plan.wants_trees else 0.0
        self.policy.observe_pass(load, outcome.tokens, outcome.rows, timing.busy + timing.idle - wait, wait)
        if plan.budget and plan.budget.rate and proposal and proposal.seconds is not None:
            if self._had_prompt or any(row.drafter_is_behind for row in plan.rows):
                wait = min(wait, proposal.seconds)  # It has also waited for the drafter's reading.
            rows = sum(row.depth > 0 for row in plan.rows)
            self.policy.observe_drafts(load, plan.budget.uses_model, rows, proposal, wait)
        self._had_prompt = load.prompt_tokens > 0
        if not (self.is_fixed or self._obstacle(load)):
            self.policy.prepare(load)

    def _obstacle(self, load: Load) -> str | None:
        if self._drafter is None:
            return "no drafter"
        if self.drafter_trouble:
            return self.drafter_trouble
        if not self.enabled:
            return "switched off"
        # With prompts alone, the drafter should get ready for one request.
        if self.batch_threshold is not None and max(load.decoding, 1) > self.batch_threshold:
            return "batch above threshold"
        return None
