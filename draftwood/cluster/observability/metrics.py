"""What the controller counts and times: Prometheus metrics, and a status line for the log."""

import contextlib
import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from draftwood.cluster.observability.clock import RequestClock
from draftwood.cluster.scheduling.entry import Entry
from draftwood.core.messages.client import Closed
from draftwood.core.messages.step import StepOutcome
from draftwood.core.requests.outputs import Delta
from draftwood.core.tree import ORIGINS

STATUS_SECONDS = 5.0

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS = tuple(2**power for power in range(2, 21))
_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
_GAUGES = {  # key of the controller's stats: name, meaning
    "running": ("running_requests", "Choices in the batch."),
    "queued": ("queued_requests", "Choices that wait for the batch or for a grammar."),
    "free_pages": ("cache_free_pages", "Pages that no request holds."),
    "total_pages": ("cache_pages", "Pages in the cache."),
    "node_budget": ("node_budget", "Draft nodes that a step is expected to verify."),
}


@dataclass(slots=True)
class _Times:
    clock: RequestClock
    was_admitted: bool = False
    latest_token: float | None = None


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "draftwood", "registry": self._registry}

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"{name}_seconds", meaning, buckets=_SECONDS, **ours)

        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._between_tokens = seconds("time_between_tokens", "For each later token, its share of its step's gap.")
        self._queue = seconds("queue", "From a request's arrival to its place in the batch.")
        self._whole = seconds("request", "From a request's arrival to its end.")
        self._prompt_length = Histogram("prompt_length", "Tokens in a request's prompt.", buckets=_TOKENS, **ours)
        self._answer_length = Histogram("answer_length", "Tokens that a request generated.", buckets=_TOKENS, **ours)
        self._responses = Counter("http_responses", "Answers to HTTP requests.", ["route", "status"], **ours)
        self._prefilled = Counter("prefilled_tokens", "Prompt tokens computed.", **ours)
        self.compiles = seconds("grammar_compile", "To compile one constraint.")
        self._accept_length = Histogram("accept_length", "Tokens that a row settles.", buckets=_LENGTHS, **ours)
        self._ended = Counter("requests", "Choices that have ended.", ["outcome"], **ours)
        self._prompt = Counter("prompt_tokens", "Prompt tokens admitted.", **ours)
        self._cached = Counter("cached_tokens", "Prompt tokens that the prefix cache had.", **ours)
        self._generated = Counter("generated_tokens", "Tokens emitted.", **ours)
        self._drafted = Counter("drafted_tokens", "Draft nodes verified.", ["source", "depth"], **ours)
        self._accepted = Counter("accepted_tokens", "Draft nodes emitted.", ["source", "depth"], **ours)
        self._preemptions = Counter("preemptions", "Choices that gave up their pages, to be recomputed.", **ours)
        self._restarts = Counter("restarts", "Processes that were replaced.", ["role"], **ours)
        self._gauges = {key: Gauge(name, meaning, **ours) for key, (name, meaning) in _GAUGES.items()}
        self._usage = Gauge("cache_usage_ratio", "The share of pages that requests hold.", **ours)
        self._drafter_lost = Gauge("drafter_lost", "1 once the drafter has had all its restarts.", **ours)
        self._updates = Counter("drafter_updates", "Rounds of learning while serving.", ["outcome"], **ours)
        self._held_out = Gauge("held_out_accept_length", "In the latest of those rounds.", ["weights"], **ours)
        self._times: dict[int, _Times] = {}
        self._unlabelled: Tally[tuple[Counter, str, int]] = Tally()  # Labelling at each step would cost 0.1 ms.
        self._counted: Tally[str] = Tally()  # Of the totals in the stats, what the counters have.
        self._since, self._recent = time.monotonic(), Tally[str]()  # The period of the next status line.

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Status lines count busy time only."""
        began = time.monotonic()
        yield
        self._since += time.monotonic() - began

    def arrived(self, entry: Entry, clock: RequestClock) -> None:
        self._times[entry.id] = _Times(clock)

    def closed(self, request: Closed) -> None:
        self._whole.observe(request.timings.total_ms / 1000)
        self._prompt_length.observe(request.prompt_tokens)
        self._answer_length.observe(request.completion_tokens)

    def responded(self, counts: Mapping[tuple[str, int], int]) -> None:
        for labels, count in counts.items():
            self._responses.labels(*labels).inc(count)

    def ended(self, entry: Entry, outcome: str) -> None:
        if self._times.pop(entry.id, None):
            self._ended.labels(outcome).inc()

    def admitted(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if not (times := self._times[entry.id]).was_admitted:
                times.was_admitted, now = True, time.monotonic()
                times.clock.admission = times.clock.admission or now
                self._queue.observe(now - times.clock.arrival)
                self._prompt.inc(entry.sequence.num_prompt_tokens)
                self._cached.inc(entry.cached_tokens or 0)

    def stepped(self, outcome: StepOutcome, prompt_tokens: int, deltas: Sequence[tuple[Entry, Delta]]) -> None:
        now = time.monotonic()
        if prompt_tokens:
            self._prefilled.inc(prompt_tokens)
            self._recent["prefilled"] += prompt_tokens
        for source, depth, count in outcome.drafted:
            self._unlabelled[self._drafted, ORIGINS[source], depth] += count
        for entry, delta in deltas:
            if not (count := len(delta.token_ids)) or (times := self._times.get(entry.id)) is None:
                continue
            if times.latest_token is None:
                times.clock.first_token = times.clock.first_token or now
                self._first_token.observe(now - times.clock.arrival)
            else:
                for _ in range(count):
                    self._between_tokens.observe((now - times.latest_token) / count)
                self._accept_length.observe(count)
                self._recent["rows"] += 1
                self._recent["decoded"] += count
            times.latest_token = now
            self._generated.inc(count)
            self._recent["tokens"] += count
            for depth, (_, origin) in enumerate(delta.pieces, 1):
                if origin != "target":
                    self._unlabelled[self._accepted, origin, depth] += 1
            if delta.finish_reason:
                self.ended(entry, delta.finish_reason)

    @property
    def status_is_due(self) -> bool:
        return time.monotonic() - self._since >= STATUS_SECONDS

    def status(self, stats: Mapping[str, Any]) -> str:
        recent, seconds = self._recent, time.monotonic() - self._since
        self._since, self._recent = time.monotonic(), Tally()
        line = (
            f"{stats['running']} running, {stats['queued']} queued, {recent['prefilled'] / seconds:.1f} prompt tokens/s"
        )
        line += f", {recent['tokens'] / seconds:.1f} generated tokens/s"
        line += f", cache {_usage(stats):.0%}"
        line += f", accept length {recent['decoded'] / recent['rows']:.2f}" if recent["rows"] else ""
        return line + ("" if stats["drafting"] == "on" else f", no drafts ({stats['drafting']})")

    def collect(self, stats: Mapping[str, Any]) -> list[Metric]:
        while self._unlabelled:
            (counter, source, depth), count = self._unlabelled.popitem()
            counter.labels(source, depth).inc(count)
        for key, gauge in self._gauges.items():
            gauge.set(stats[key])
        self._usage.set(_usage(stats))
        self._drafter_lost.set(stats["drafting"] == "drafter lost")
        self._catch_up("preemptions", self._preemptions, stats["preemptions"])
        for role, restarts in {process["role"]: process["restarts"] for process in stats["processes"]}.items():
            self._catch_up(role, self._restarts.labels(role), restarts)
        if (learning := stats["learning"]) and learning["latest"]:
            self._catch_up("adopted", self._updates.labels("adopted"), learning["adopted"])
            self._catch_up("rejected", self._updates.labels("rejected"), learning["updates"] - learning["adopted"])
            self._held_out.labels("new").set(learning["latest"][-1]["accept_length"])
            self._held_out.labels("previous").set(learning["latest"][-1]["previous_accept_length"])
        families = list(self._registry.collect())
        for family in families:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return families

    def _catch_up(self, key: str, counter: Counter, total: int) -> None:
        counter.inc(max(total - self._counted[key], 0))
        self._counted[key] = total


def _usage(stats: Mapping[str, Any]) -> float:
    return 1 - stats["free_pages"] / stats["total_pages"]
