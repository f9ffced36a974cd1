"""The grammars' part in one step."""

from collections.abc import Mapping, Sequence

from draftwood.cluster.scheduler import Entry
from draftwood.config import EngineConfig
from draftwood.messages import Masks, Offer, Pruned, StepPlan
from draftwood.text.grammar.steering import node_masks, steer
from draftwood.tree import TokenTree


class Guide:
    """It holds on to the rows' states, since the ranks need masks even for a request that is aborted in mid-step."""

    def __init__(self, plan: StepPlan, running: Mapping[int, Entry], config: EngineConfig) -> None:
        self._plan, self._config = plan, config
        self._states = {
            row.request_id: state
            for row in plan.rows
            if row.masked and (state := running[row.request_id].answer.grammar)
        }
        answers = [running[row.request_id].answer for row in plan.rows] if self._states else []
        self._roots = [
            TokenTree.root(0) if row.end == len(answer.tokens) else None
            for row, answer in zip(plan.rows, answers, strict=False)
        ]

    def prune(self, offer: Offer) -> Pruned:
        prune, graft = not self._config.disable_grammar_pruning, not self._config.disable_jump_forward
        rows = zip([row for row in self._plan.rows if row.steered], offer.candidates, strict=True)
        return Pruned(
            tuple(
                steer(self._states[row.request_id], found, row.depth, prune=prune, graft=graft) for row, found in rows
            )
        )

    def masks(self, trees: Sequence[TokenTree | None] | None) -> Masks:
        """For the trees that rank 0 adopted, or for bare roots."""
        table: dict[bytes, int] = {}
        choices: list[int] = []
        for row, tree in zip(self._plan.rows, trees or self._roots, strict=True):
            if tree is not None:
                masks = node_masks(self._states[row.request_id], tree) if row.masked else [None] * len(tree)
                choices += [-1 if mask is None else table.setdefault(mask.tobytes(), len(table)) for mask in masks]
        return Masks(self._plan.epoch, self._plan.step, tuple(table), tuple(choices))
