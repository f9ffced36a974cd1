"""Has the target answer a file of prompts while a recorder saves its hidden states."""

import argparse
import asyncio
import contextlib
import hashlib
import json
import logging
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from draftwood.core.errors import ConfigError, EngineError, GenerationError, RequestError
from draftwood.core.requests.sampling import SamplingParams
from draftwood.drafters.training.recorder import RecorderSpec
from draftwood.drafters.training.recordings import Recordings
from draftwood.kernels.sampling.noise import choice_seed
from draftwood.launch.api.engine import Engine
from draftwood.launch.api.prompts import is_batch
from draftwood.launch.batch.prompt_files import read_prompt
from draftwood.launch.batch.records import read_records
from draftwood.launch.protocol.openai.bodies import Call

logger = logging.getLogger("draftwood")

_IGNORED_FIELDS = {"n", "seed", "max_completion_tokens", "logprobs", "top_logprobs"}
_SAVING_SECONDS = 120.0
_SPARE_BYTES = 1 << 30
_WARNINGS = 5


@dataclass(frozen=True)
class Prompts:
    """Lines of a batch file, or with `turns` as Spec-Bench has them. A line's own sampling fields hold."""

    path: Path
    max_tokens: int
    temperature: float
    max_chars: int | None = None
    limit: int | None = None

    @staticmethod
    def from_flags(arguments: argparse.Namespace, limit: int | None = None) -> "Prompts":
        fields = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
        SamplingParams.from_fields(fields)
        found = Prompts(arguments.prompts.expanduser(), **fields, max_chars=arguments.max_prompt_chars, limit=limit)
        if next(found.calls(warn=False), None) is None:
            list(found.calls())  # For its warnings.
            raise ConfigError(f"{found.path} has no usable prompt; give JSON lines with messages, prompt or turns.")
        return found

    def calls(self, *, warn: bool = True) -> Iterator[tuple[int, Call]]:
        """With line numbers. A seed comes from its request, so that a rerun knows what it has recorded."""
        count = skipped = 0
        for record in read_records(self.path):
            try:
                call = read_prompt(record, {"temperature": self.temperature})
            except RequestError as error:
                skipped += 1
                if warn and skipped <= _WARNINGS:
                    logger.warning(f"Skipping line {record.number} of {self.path}: {error}")
                continue
            fields = {name: value for name, value in call.fields.items() if name not in _IGNORED_FIELDS}
            fields["max_tokens"] = self.max_tokens
            for prompt in call.prompt if is_batch(call.prompt) else [call.prompt]:
                text = "".join(str(message.get("content")) for message in prompt) if call.chat else prompt
                if self.max_chars and isinstance(text, str) and len(text) >= self.max_chars:
                    continue
                seed = int.from_bytes(
                    hashlib.sha256(json.dumps([prompt, fields], sort_keys=True).encode()).digest()[:7]
                )
                yield record.number, replace(call, prompt=prompt, fields=fields | {"seed": seed + 1})
                if (count := count + 1) == self.limit:
                    return


class _RecordingEngine(Engine):
    def __init__(self, recorder: RecorderSpec, settings: Mapping[str, Any]) -> None:
        self._drafter = recorder
        kept = {name: value for name, value in settings.items() if not name.startswith("speculative_")}
        # A restarted recorder would lack the start of each running answer.
        super().__init__(**kept | {"speculative_fixed_budget": True, "max_queued_requests": None, "max_restarts": 0})


def record(
    prompts: Prompts, recordings: Recordings, hidden_size: int, settings: Mapping[str, Any], seconds: float | None
) -> None:
    """Until the prompts run out, or the folder has had this many seconds over all runs."""

    def missing(warn: bool) -> Iterator[tuple[int, Call]]:
        for number, call in prompts.calls(warn=warn):
            if not recordings.path(choice_seed(call.fields["seed"], 0)).exists():
                yield number, call

    total = sum(1 for _ in missing(warn=False))
    if total and seconds is not None and recordings.seconds >= seconds:
        logger.warning(f"{recordings.folder} has had its time, so {total} prompts stay unanswered.")
    elif total:
        recorder = RecorderSpec(taps=recordings.taps, recordings=recordings, hidden_size=hidden_size)
        with _RecordingEngine(recorder, settings) as engine:
            asyncio.run(_answer(engine, missing(warn=True), total, recordings, seconds))
            _await_recorder(engine, recordings)
    if not recordings.paths():
        raise ConfigError("No answer of two tokens or more was recorded; check the prompts, or allow more time.")


async def _answer(
    engine: Engine, calls: Iterator[tuple[int, Call]], total: int, recordings: Recordings, seconds: float | None
) -> None:
    began, tokens = time.monotonic() - recordings.seconds, 0

    async def work() -> None:
        nonlocal tokens
        for number, call in calls:
            if _is_full(recordings):
                return
            try:
                found = await (engine.achat if call.chat else engine.agenerate)(call.prompt, **call.fields)
                tokens += found.completion_tokens
            except (RequestError, GenerationError) as error:
                logger.warning(f"Skipping line {number}: {error}")
            _require_recorder(engine)
            recordings.note_seconds(time.monotonic() - began)
            bar.set_postfix(tokens=str(tokens), refresh=False)
            bar.update()

    bar = tqdm(total=total, desc="Recording", unit="prompt", mininterval=1 if sys.stderr.isatty() else 30)
    with bar, contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if seconds is None else seconds - recordings.seconds):
            await asyncio.gather(*(work() for _ in range(engine.config.max_running_requests)))
    recordings.note_seconds(time.monotonic() - began)
    if _is_full(recordings):
        logger.warning(f"Recording has ended, since the disk under {recordings.folder} is nearly full.")


def _is_full(recordings: Recordings) -> bool:
    return shutil.disk_usage(recordings.folder).free < _SPARE_BYTES


def _await_recorder(engine: Engine, recordings: Recordings) -> None:
    """An answer is saved in the step after its last, and in order. So one more is recorded as a marker."""
    marker, deadline = recordings.path(choice_seed(0, 0)), time.monotonic() + _SAVING_SECONDS
    marker.unlink(missing_ok=True)
    for max_tokens in 2, 1:
        engine.generate([0], max_tokens=max_tokens, ignore_eos=True, seed=0)
    while not marker.exists():
        _require_recorder(engine)
        if time.monotonic() > deadline:
            raise EngineError(f"No recording arrives in {recordings.folder}; on a cluster, name a shared folder.")
        time.sleep(0.05)
    marker.unlink()


def _require_recorder(engine: Engine) -> None:
    if engine.stats()["drafting"] not in ("on", "drafter late"):
        raise EngineError("Recording has stopped, as the warning above explains. Once that is mended, a rerun goes on.")
