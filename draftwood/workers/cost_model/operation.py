"""How much of their tensors a call's Triton launches really use. It goes by their tensors, never by their names.

- Of experts, a launch reads each one that is chosen, once.
- A buffer that only one launch ever sees carries partial sums between its programs, to the last one to arrive.
- If a launch has both a norm and a matrix, each of its programs first reads the tokens whole.
- A launch that has the page table reads each row's whole context. Any other touches an entry for each token.
- If such launches also have weights, they expand the context between them, and the launch after each attends to it.
- The first launch that has recurrent states goes through a row one token at a time, or `CHUNK` if it has that.

Grids and buffers are bounds, so the caller makes them no larger than the step needs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage

from draftwood.kernels.cuda.launching import blocks_in
from draftwood.kernels.interface import DeltaRule, KeyValues, LatentRule, Norm, Routing
from draftwood.kernels.layout import Batch
from draftwood.workers.cost_model.holdings import Holdings
from draftwood.workers.cost_model.launches import Launch, tensors_in

Value = TypeVar("Value")

_HANDOVER_TRIPS = 3  # To store a part, to count its arrival, and to load all the parts.
_FLOAT32_COST = 6  # In products of bfloat16: three of TF32, each at half the rate.


@dataclass
class Operation:
    """A call of `Kernels`. A launch outside any is an operation without a name."""

    name: str
    arguments: Mapping[str, Any]
    launches: list[Launch] = field(default_factory=list)
    buffers: set[UntypedStorage] = field(default_factory=set)  # Those that it has made.
    results: list[Tensor] = field(default_factory=list)

    def argument(self, kind: type[Value]) -> Value | None:
        return next((each for each in self.arguments.values() if isinstance(each, kind)), None)

    def settle(self, holdings: Holdings, context: int, routing: Routing | None) -> None:
        """Corrects its launches, for rows that end up with `context` tokens in the cache."""
        if not (launches := [each for each in self.launches if each.constants is not None]):
            return
        given = tensors_in([*self.arguments.values(), *launches[0].tensors.values()])
        first, batch = next(each for each in given if each.untyped_storage() not in holdings), self.argument(Batch)
        tokens = first.shape[first.ndim == 4]  # Those of a split cache come from each of the ranks.
        readers = [each for each in launches if batch and batch.page_table.untyped_storage() in each.sizes]
        expanders = [each for each in readers if any(map(holdings.weights.get, each.sizes))]
        for launch in launches:
            inputs: float = tokens
            if batch and launch in readers:
                inputs = len(batch.page_table) * context / (len(expanders) if launch in expanders else 1)
            self._use_weights(launch, holdings, inputs, routing if self.name == "mix_experts" else None)
            self._hand_over(launch)
            self._normalize(launch, holdings)
            for storage in holdings.pages & launch.sizes.keys():
                launch.sizes[storage] *= min(inputs / len(launch.tensors[storage]), 1)
        if batch and self.name.startswith("attend"):
            attending = [launches[launches.index(each) + 1] for each in expanders] or readers
            assert attending, "No launch of attention has the page table."
            flops = tokens * (context - batch.row_bound / 2) * self._attention_flops(is_expanded=bool(expanders))
            for launch in attending:
                launch.flops += flops / len(attending)
        self._recur([each for each in launches if holdings.states & each.sizes.keys()], holdings, tokens)

    def _use_weights(self, launch: Launch, holdings: Holdings, inputs: float, routing: Routing | None) -> None:
        busy = 1.0  # The share of its grid that works.
        for storage in holdings.weights.keys() & launch.sizes.keys():
            count, read, used = len(weight := launch.tensors[storage]), 1.0, inputs
            if self.name == "embed":
                read, used = inputs / count, 0
            elif routing and weight.ndim != 2 and count == routing.experts:
                chosen, products = distinct_experts(routing, inputs), inputs * routing.per_token
                # The grid has room for every product to choose another expert. The spare programs return at once.
                read, used, busy = chosen / count, products / count, chosen / min(products, count)
            launch.flops += 2 * used * launch.sizes[storage] * holdings.weights[storage]
            launch.sizes[storage] *= read
        launch.programs *= busy

    def _hand_over(self, launch: Launch) -> None:
        seen = {storage for other in self.launches if other is not launch for storage in other.sizes}
        for storage in (self.buffers & launch.sizes.keys()) - seen - {each.untyped_storage() for each in self.results}:
            launch.sizes[storage] *= 2
            launch.trips += _HANDOVER_TRIPS

    def _normalize(self, launch: Launch, holdings: Holdings) -> None:
        norm = self.argument(Norm)
        if norm and norm.weight.untyped_storage() in launch.sizes and any(map(holdings.weights.get, launch.sizes)):
            launch.repeated_bytes += launch.programs * next(tensors_in([*self.arguments.values()])).nbytes
            launch.trips += 1

    def _attention_flops(self, *, is_expanded: bool) -> int:
        """For one token and one entry that it sees, over all heads."""
        if self.argument(KeyValues):
            return 4 * self.results[0].shape[1]
        # On a split cache a rank has all the ranks' heads and its part of the entries, which comes to the same.
        rule, (*_, heads, key_dim) = self.argument(LatentRule), self.arguments["queries"].shape
        assert rule
        widths = key_dim + rule.value_up.shape[1] if is_expanded else self.arguments["cache"].shape[1] + rule.rank
        return 2 * heads * widths

    def _recur(self, launches: list[Launch], holdings: Holdings, tokens: int) -> None:
        for launch in launches:
            for storage in holdings.states & launch.sizes.keys():
                count = len(launch.tensors[storage])
                launch.sizes[storage] *= 2 * (count - 1) / count  # Each is read and written, but the blank one.
        rule, batch = self.argument(DeltaRule), self.argument(Batch)
        if launches and rule and batch and batch.recurrence:
            first = launches[0]
            chunk = (first.constants or {}).get("CHUNK") or 1
            first.rounds = blocks_in(batch.row_bound - batch.recurrence.node_bound, chunk)
            # A token's key and its query each meet the state, and its update is added to it.
            first.flops += 3 * 2 * tokens * rule.value_heads * rule.key_dim * rule.value_dim * _FLOAT32_COST


def distinct_experts(rule: Routing, tokens: float) -> float:
    """How many are expected if each token chooses independently."""
    return rule.experts * (1 - (1 - rule.per_token / rule.experts) ** tokens)
