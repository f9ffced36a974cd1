"""An engine's speed, from the work of its target and its drafter."""

from dataclasses import dataclass

from draftwood.workers.cost_model.drafter import count_drafter
from draftwood.workers.cost_model.hardware import ACCEPT_LENGTHS, Hardware
from draftwood.workers.cost_model.target import TargetCosts
from draftwood.workers.cost_model.work import Cost, Work
from draftwood.workers.resolved_config import ResolvedConfig

CONTEXT, PROMPT = 4096, 32_000  # Tokens, unless the caller has others in mind.


@dataclass(frozen=True)
class Estimate:
    tokens: float  # That it brings.
    target: Work  # Of one rank.
    drafting: Work

    @property
    def seconds(self) -> float:
        """The target waits for its trees, so the two add up."""
        return self.target.total.seconds + self.drafting.total.seconds

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class CostModel:
    def __init__(
        self, resolved: ResolvedConfig, hardware: Hardware, context: int = CONTEXT, *, is_split: bool = False
    ) -> None:
        """`resolved` is hollow, and for GPUs. Each decoding request has `context` tokens in the cache."""
        config, spec = resolved.config, resolved.drafter
        self.hardware, self.context, self._resolved = hardware, context, resolved
        self._target = TargetCosts(
            resolved.target, config.tp_size, hardware, fp8_cache=config.fp8_cache, is_split=is_split
        )
        self._taps = len(spec.taps) if spec else 0
        self.drafter = count_drafter(spec, context, hardware) if spec and spec.dtype else None

    @property
    def tree_sizes(self) -> list[int]:
        """Those that have an accept length to assume. That of n-grams depends wholly on the text."""
        spec = self._resolved.drafter
        return [nodes for nodes in ACCEPT_LENGTHS if spec and self.drafter and nodes <= spec.tree_size]

    def plain(self, requests: int) -> Estimate:
        return Estimate(requests, self._target.step(requests, 1, self.context), Work())

    def tree(self, nodes: int) -> Estimate:
        """A step of one request."""
        spec, drafter = self._resolved.drafter, self.drafter
        assert spec and drafter
        verifying = self._target.step(1, nodes, self.context, depth=spec.depth, taps=self._taps)
        host = Work(host=Cost(seconds=self.hardware.drafting_host_seconds))
        return Estimate(ACCEPT_LENGTHS[nodes], verifying, drafter.step(nodes) + host)

    def prefill(self, tokens: int) -> Estimate:
        """The target's part, in the engine's chunks."""
        return Estimate(tokens, self._target.prefill(tokens, self._resolved.prefill_size, taps=self._taps), Work())
