"""Runs the rounds. Contenders take turns, so that a machine's drifting speed falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from draftwood.launch.bench.contenders import Contender, Timing
from draftwood.launch.bench.workload import Task
from draftwood.requests import Speculation


@dataclass
class Round:
    """One contender's pass over all the tasks."""

    timings: list[Timing] = field(default_factory=list)
    seconds: float = 0.0
    steps: int = 0  # Of decoding alone, with the time that they spent outside the models' passes.
    overhead_seconds: float = 0.0

    def run(self, contender: Contender, tasks: Sequence[Task], fields: Mapping[str, Any], concurrency: int) -> None:
        contender.take_turn()
        before, began = contender.overhead(), time.perf_counter()
        clients = ThreadPoolExecutor(concurrency)
        try:
            self.timings += clients.map(lambda task: contender.answer(task, fields), tasks)
        finally:
            clients.shutdown(wait=False, cancel_futures=True)
        self.seconds += time.perf_counter() - began
        after = contender.overhead()
        self.steps += after[0] - before[0]
        self.overhead_seconds += after[1] - before[1]

    def figures(self, is_usable: Callable[[str], bool] | None) -> dict[str, float | None]:
        finished = [timing.finished_text for timing in self.timings if timing.finished_text is not None]
        usable = sum(map(is_usable, finished)) if is_usable else None
        return {
            "usable": usable,
            "usable_per_second": None if usable is None else usable / self.seconds,
            "decode_speed": _decode_speed(self.timings),
            "throughput": sum(timing.tokens for timing in self.timings) / self.seconds,
            "first_token_seconds": statistics.median(timing.first_token_seconds for timing in self.timings),
            "accept_length": _accept_length(self.timings),
            "forced_tokens": sum(timing.speculation.forced for timing in self.timings),
            "overhead_ms": 1e3 * self.overhead_seconds / self.steps if self.steps else None,
            "tokens": sum(timing.tokens for timing in self.timings),
            "cached_tokens": sum(timing.cached_tokens for timing in self.timings),
        }


def turns(
    names: Sequence[str], tasks: Sequence[Task], concurrency: int, number: int
) -> Iterator[tuple[str, list[Task]]]:
    """Who runs which tasks in a round. One request at a time, they can swap after every task; and who leads rotates."""
    portions = [[task] for task in tasks] if concurrency == 1 else [list(tasks)]
    for index, portion in enumerate(portions):
        for offset in range(len(names)):
            yield names[(number + index + offset) % len(names)], portion


def summarize(rounds: Sequence[Round], is_usable: Callable[[str], bool] | None) -> dict[str, Any]:
    """Medians over the rounds, then each category, then the rounds themselves."""
    each = [one.figures(is_usable) for one in rounds]
    summary: dict[str, Any] = {name: _median([figures[name] for figures in each]) for name in each[0]}
    summary["categories"] = {}
    for category in dict.fromkeys(timing.category for timing in rounds[0].timings):
        parts = [[timing for timing in one.timings if timing.category == category] for one in rounds]
        summary["categories"][category] = {
            "decode_speed": _median([_decode_speed(part) for part in parts]),
            "accept_length": _median([_accept_length(part) for part in parts]),
        }
    return summary | {"rounds": each}


def _decode_speed(timings: Sequence[Timing]) -> float | None:
    """Tokens after the first, over the time after the first."""
    seconds = sum(timing.decode_seconds for timing in timings)
    return sum(timing.tokens - 1 for timing in timings) / seconds if seconds else None


def _accept_length(timings: Sequence[Timing]) -> float | None:
    return sum((timing.speculation for timing in timings), Speculation()).accept_length


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
