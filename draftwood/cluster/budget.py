"""How many draft nodes a step may verify."""

from draftwood.messages import Budget
from draftwood.workers.blueprint import Blueprint

# Tokens in a pass beyond which it is bound by arithmetic, and the least chance of acceptance that pays for a node.
_LIMITS = {"cpu": (12, 0.1), "cuda": (128, 0.02)}


class BudgetPolicy:
    """Gives drafts the room that the decoding requests leave in a pass, which is none under load."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.enabled = True
        self.batch_threshold = blueprint.config.speculative_disable_batch_threshold
        self.drafter_failure: str | None = None
        self._fixed = blueprint.config.speculative_fixed_budget
        self._drafter = blueprint.drafter
        self._pass_tokens, self._min_worth = _LIMITS[blueprint.device]

    @property
    def depth(self) -> int:
        return self._drafter.depth if self._drafter else 0

    @property
    def sends_hidden(self) -> bool:
        return bool(self._drafter and self._drafter.taps)

    def decide(self, decoding: int) -> Budget | str:
        """The budget while this many requests decode, or the reason that drafting is off."""
        if self._drafter is None:
            return "no drafter"
        if self.drafter_failure:
            return self.drafter_failure
        if not self.enabled:
            return "switched off"
        rows = max(decoding, 1)  # With prompts alone, the drafter should get ready for one request.
        if self.batch_threshold is not None and rows > self.batch_threshold:
            return "batch above threshold"
        row_nodes = self._drafter.tree_size - 1
        if self._fixed:
            return Budget(rows * row_nodes, row_nodes, 0.0)
        room = max(self._pass_tokens, self._drafter.tree_size) - rows
        return (
            Budget(min(room, rows * row_nodes), row_nodes, self._min_worth) if room >= rows else "batch fills the pass"
        )
