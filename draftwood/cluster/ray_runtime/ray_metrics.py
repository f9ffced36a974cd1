"""Repeats an engine's metrics on Ray's own metrics port, where their names begin with `ray_`."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import Metric
from ray.util import metrics

from draftwood.cluster.head import Head
from draftwood.core.errors import EngineError

_PERIOD_SECONDS = 5.0


@contextlib.contextmanager
def mirrored(head: Head) -> Iterator[None]:
    """From outside the controller, and now and then, since each of Ray's observations would cost a step's time."""
    over, mirror = threading.Event(), _Mirror(head.name or "")

    def repeat() -> None:
        while not over.wait(_PERIOD_SECONDS):
            with contextlib.suppress(EngineError, TimeoutError):
                mirror.update(head.call("metrics").result(_PERIOD_SECONDS))

    threading.Thread(target=repeat, name="draftwood-metrics", daemon=True).start()
    try:
        yield
    finally:
        over.set()


class _Mirror:
    """A histogram's series go as gauges of the same names, which PromQL reads alike."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._metrics: dict[str, Any] = {}
        self._counted: defaultdict[tuple[str, ...], float] = defaultdict(float)

    def update(self, families: Iterable[Metric]) -> None:
        for family in families:
            is_counter = family.type == "counter"
            for name, labels, value, *_ in family.samples:
                tags = {"engine": self._engine, **labels}
                if name not in self._metrics:
                    kind = metrics.Counter if is_counter else metrics.Gauge
                    self._metrics[name] = kind(family.name if is_counter else name, family.documentation, (*tags,))
                if not is_counter:
                    self._metrics[name].set(value, tags)
                elif (growth := value - self._counted[key := (name, *labels.values())]) > 0:
                    self._metrics[name].inc(growth, tags)
                    self._counted[key] += growth
