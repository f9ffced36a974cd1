"""What a draft model does for one request in a step: it takes in the accepted tokens, and proposes a tree."""

import itertools
from dataclasses import dataclass

from draftwood.core.config import pages_for
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.lookup.merged import MergedSpec
from draftwood.drafters.model_drafter import ModelDrafter
from draftwood.kernels.graphs import sizes_up_to
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.holdings import Holdings
from draftwood.workers.cost_model.tally import Tally
from draftwood.workers.cost_model.work import Cost, Work

_ACCEPTED = 4  # Tokens, whose hidden states arrive after a step.


@dataclass(frozen=True)
class DrafterCosts:
    weight_bytes: int
    intake: Work
    proposals: dict[int, Work]  # By the depth of each of its graphs.
    passes: list[Cost]  # Of the deepest proposal: one for each depth, or one for a whole block.

    def depth_for(self, nodes: int) -> int:
        """That of the shallowest graph which can grow any tree of so many nodes, or else of the deepest."""
        return min((depth for depth in self.proposals if depth >= nodes - 1), default=max(self.proposals))

    def step(self, nodes: int) -> Work:
        return self.intake + self.proposals[self.depth_for(nodes)]


def count_drafter(spec: DrafterSpec, context: int, hardware: Hardware) -> DrafterCosts:
    """For a hollow drafter that has weights. N-grams are looked up on the host while its graph runs."""
    spec = spec.model if isinstance(spec, MergedSpec) else spec
    assert spec.dtype
    tally, length = Tally(hardware, spec.dtype), context + spec.tree_size
    drafter = spec.load(tally.kernels)
    assert isinstance(drafter, ModelDrafter)
    holdings = Holdings(drafter)
    drafter.allocate(RequestTable(1, length), pages_for(length))
    drafter.capture(1)

    intake, proposals = Work(), {}
    for key, (_, graph) in drafter.graphs.captured.items():
        match key:
            case (1, int(depth), False):  # One row, without filters.
                proposals[depth] = tally.count(graph.function, holdings, context)
            case int(size) if size == sizes_up_to(min(_ACCEPTED, spec.tree_size))[-1]:
                intake = Work.of(tally.count(graph.function, holdings, context))
    passes = _passes(proposals[max(proposals)])
    return DrafterCosts(holdings.weight_bytes, intake, {n: Work.of(costs) for n, costs in proposals.items()}, passes)


def _passes(costs: list[tuple[str, Cost]]) -> list[Cost]:
    """Each ends by ranking its logits. What follows the last one counts as a part of it."""
    runs = [Work.of(run).total for _, run in itertools.groupby(costs, lambda each: each[0].startswith("top_scores"))]
    passes = [model + ranking for model, ranking in zip(runs[::2], runs[1::2], strict=False)]
    return [*passes[:-1], sum(runs[2 * len(passes) :], passes[-1])]
