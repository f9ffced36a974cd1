"""Prunes the drafts and fills the token masks of one step's constrained rows."""

from draftwood.cluster.scheduling.step import Step
from draftwood.core.config import EngineConfig
from draftwood.core.drafts import Drafts
from draftwood.core.messages.step import DraftCandidates, Masks, Pruned
from draftwood.core.tree import Candidates
from draftwood.text.grammar.steering import node_masks, steer


class StepGrammars:
    """Use it only once the previous step is committed. Even for a request that has ended, the ranks wait for masks."""

    def __init__(self, step: Step, config: EngineConfig) -> None:
        self._plan, self._config, rows = step.plan, config, enumerate(step.plan.rows)
        self._sequences = {number: step.shares[number].entry.sequence for number, row in rows if row.masked}

    def prune(self, offer: DraftCandidates) -> Pruned:
        config, steered = self._config, []
        for number, found in self._trees(offer.drafts).items():
            sequence, depth = self._sequences[number], offer.depths[number]
            if self._plan.rows[number].steered and depth > 0 and sequence.grammar and not sequence.has_ended:
                with sequence.catching_grammar_errors():
                    prune, graft = not config.disable_grammar_pruning, not config.disable_jump_forward
                    steered.append((number, steer(sequence.grammar, found, depth, prune=prune, graft=graft)))
        return Pruned(self._plan.epoch, self._plan.step, Drafts.from_candidates(steered).pack())

    def masks(self, drafts: bytes) -> Masks:
        """For the roots, and the drafts that rank 0 adopted."""
        table: dict[bytes, int] = {}
        choices: list[tuple[int, ...]] = [()] * len(self._plan.rows)
        for number, found in self._trees(drafts).items():
            sequence, choices[number] = self._sequences[number], (-1,) * len(found.tree)
            if sequence.grammar and not sequence.has_ended:
                with sequence.catching_grammar_errors():
                    masks = node_masks(sequence.grammar, found.tree)
                    choices[number] = tuple(
                        -1 if mask is None else table.setdefault(mask.tobytes(), len(table)) for mask in masks
                    )
        return Masks(self._plan.epoch, self._plan.step, tuple(table), tuple(choices))

    def _trees(self, drafts: bytes) -> dict[int, Candidates]:
        return Drafts.unpack(drafts).candidates({number: each.tokens[-1] for number, each in self._sequences.items()})
