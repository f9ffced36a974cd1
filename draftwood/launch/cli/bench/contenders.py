"""What is timed: one of our engines, or any server with OpenAI's chat route."""

import itertools
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Protocol

from draftwood.core.errors import ConfigError
from draftwood.core.requests.outputs import Speculation
from draftwood.launch.api.client import Client
from draftwood.launch.cli.bench.workload import Task

_PEER_TIMEOUT_SECONDS = 600
_BURST_SECONDS = 5e-4


@dataclass(frozen=True, slots=True)
class Timing:
    """One streamed answer, as its client saw it."""

    category: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float
    cached_tokens: int
    speculation: Speculation
    finished_text: str | None  # None if it was cut off.
    token_gaps: tuple[float, ...] = ()


def token_gaps(arrivals: Sequence[float]) -> tuple[float, ...]:
    """Tokens that arrive together share the wait before them, whether they come in one chunk or in several."""
    bursts: list[list[float]] = []
    for arrival in arrivals:
        if not bursts or arrival - bursts[-1][0] > _BURST_SECONDS:
            bursts.append([])
        bursts[-1].append(arrival)
    return tuple((burst[0] - before[0]) / len(burst) for before, burst in itertools.pairwise(bursts) for _ in burst)


class Contender(Protocol):
    def take_turn(self) -> None: ...

    def answer(self, task: Task, fields: Mapping[str, Any]) -> Timing: ...

    def totals(self) -> Mapping[str, float]:
        """The `decode_timing` of an engine's stats, or nothing where that is not known."""


class Ours:
    """The cases share an engine: two would not fit the same GPUs."""

    def __init__(self, engine: Client, switches: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        self._engine, self._switches, self._fields = engine, switches, fields

    def take_turn(self) -> None:
        self._engine.set_speculation(**self._switches)

    def answer(self, task: Task, fields: Mapping[str, Any]) -> Timing:
        began, arrivals = time.perf_counter(), []
        # Every case and round repeats the prompts, and would otherwise draft from its own earlier answers.
        for delta in self._engine.stream(task.messages, reuse_answers=False, **fields, **self._fields):
            arrivals += [time.perf_counter()] * len(delta.token_ids)
            result = delta.result
        assert result
        waits = arrivals[0] - began, arrivals[-1] - arrivals[0]
        text = result.text if result.finish_reason == "stop" else None
        counts = result.cached_tokens, result.speculation
        return Timing(task.category, result.completion_tokens, *waits, *counts, text, token_gaps(arrivals))

    def totals(self) -> Mapping[str, float]:
        stats = self._engine.stats()
        if any(process["device"] != "cpu" for process in stats["processes"]):
            # The host's clock sees a GPU's pass being launched, not running.
            del stats["decode_timing"]["pass_seconds"]
        return stats["decode_timing"]


class Peer:
    def __init__(self, url: str, fields: Mapping[str, Any]) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"--peer {url} is not a URL; write it as NAME=http://127.0.0.1:8080.")
        self._url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1/chat/completions"
        self._fields = {"stream": True, "stream_options": {"include_usage": True}, **fields}

    def answer(self, task: Task, fields: Mapping[str, Any]) -> Timing:
        began, arrivals, usage, text, finish_reason = time.perf_counter(), [], None, "", None
        for chunk in self._chunks({"messages": task.messages, **fields, **self._fields}):
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                text, finish_reason = text + (delta.get("content") or ""), choice.get("finish_reason") or finish_reason
                if delta.get("content") or delta.get("reasoning_content") or choice.get("finish_reason"):
                    arrivals.append(time.perf_counter())
        if not (usage and arrivals):
            raise ConfigError(
                f"{self._url} sent no tokens or no usage; a peer must honour stream_options.include_usage."
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        waits = arrivals[0] - began, arrivals[-1] - arrivals[0]
        finished = text if finish_reason == "stop" else None
        return Timing(
            task.category, usage["completion_tokens"], *waits, cached, Speculation(), finished, token_gaps(arrivals)
        )

    def take_turn(self) -> None:
        pass

    def totals(self) -> Mapping[str, float]:
        return {}

    def _chunks(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        request = urllib.request.Request(self._url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=_PEER_TIMEOUT_SECONDS) as response:
                for line in response:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        yield json.loads(data)
        except (OSError, ValueError, HTTPException) as error:
            said = f": {error.read(300).decode(errors='replace')}" if isinstance(error, urllib.error.HTTPError) else ""
            raise ConfigError(f"{self._url} did not answer ({error}{said}); check --peer and --peer-fields.") from None
