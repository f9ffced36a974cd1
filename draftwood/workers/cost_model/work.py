"""Counts that add up."""

from collections.abc import Iterable
from dataclasses import dataclass

WIDE = 128  # A launch of so many programs fills most of a card.


@dataclass(frozen=True, kw_only=True)
class Cost:
    launches: float = 0  # Collectives are not among them.
    programs: float = 0
    bytes: float = 0  # Read or written, of weights, caches and activations.
    weight_bytes: float = 0
    wide_weight_bytes: float = 0  # Read by launches of at least `WIDE` programs.
    flops: float = 0
    collectives: float = 0
    sent_bytes: float = 0
    seconds: float = 0  # An estimate. Of a collective, only the time that no launch hides.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, factor: float) -> "Cost":
        return Cost(**{name: value * factor for name, value in vars(self).items()})

    @property
    def wide_share(self) -> float:
        return self.wide_weight_bytes / self.weight_bytes


class Work(dict[str, Cost]):
    """Costs by kernel."""

    @staticmethod
    def of(costs: Iterable[tuple[str, Cost]]) -> "Work":
        work = Work()
        for name, cost in costs:
            work[name] = work[name] + cost if name in work else cost
        return work

    def __add__(self, other: "Work") -> "Work":
        return Work.of([*self.items(), *other.items()])

    def __mul__(self, factor: float) -> "Work":
        return Work({name: cost * factor for name, cost in self.items()})

    @property
    def total(self) -> Cost:
        return sum(self.values(), Cost())

    @property
    def of_launches(self) -> Cost:
        """Without the collectives."""
        return sum((cost for cost in self.values() if not cost.collectives), Cost())
