"""The batch job: one output row for each input line, whatever is wrong with any of them."""

import asyncio
import hashlib
import json
import logging
import re
import sqlite3
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError, EngineError, GenerationError, QueueFullError, RequestError
from draftwood.core.files import require_lasting
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Result, Speculation
from draftwood.launch.api.client import Client, open_engine
from draftwood.launch.batch.fingerprints import OtherSettingsError, RowFingerprints
from draftwood.launch.batch.index import BatchIndex
from draftwood.launch.batch.output import BatchOutput
from draftwood.launch.batch.progress import Progress
from draftwood.launch.batch.records import Record, read_records
from draftwood.launch.protocol.openai.bodies import Call, read_body, response_body
from draftwood.launch.protocol.openai.errors import error_body
from draftwood.launch.protocol.problems import problem_of

logger = logging.getLogger("draftwood")

_RETRY_SECONDS = 1.0
_INVALID, _FAILED = "invalid_request", "server_error"
_ENVELOPE = {"custom_id", "method", "url", "body"}
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\]*)"')


@dataclass(frozen=True, slots=True)
class _Line:
    number: int
    custom_id: str | int
    request: Call | RequestError  # Or what is wrong with the line.
    response_id: str = ""  # A digest of the request, by which a rerun knows its own rows.


def run_batch(
    source: Path,
    destination: Path,
    name: str | None,
    settings: dict[str, Any],
    defaults: Mapping[str, Any],
    *,
    overwrite: bool,
) -> int:
    """On the running engine with this name, or else on one of its own."""
    if source.exists() and destination.exists() and source.samefile(destination):
        raise ConfigError("--input and --output are the same file; choose another --output.")
    require_lasting(destination, "--output")
    try:
        with ExitStack() as resources:
            engine = resources.enter_context(open_engine(name, settings)) if name else None
            config = engine.config if engine else EngineConfig(**settings)
            model, fingerprints = config.model, RowFingerprints(_fingerprint(engine, config), config)
            index = resources.enter_context(closing(BatchIndex()))
            total = _index_lines(_read_lines(source, model, defaults, index), index, fingerprints)
            if not total:
                raise ConfigError(f"{source} holds no requests; write one JSON object a line.")
            output = resources.enter_context(closing(BatchOutput(destination, index)))
            if not overwrite:
                output.resume(lambda row: _line_of(row, index, fingerprints))
            if fingerprints.unchecked:
                logger.warning(
                    f"{fingerprints.unchecked} rows of {destination} come from a version that did not record its "
                    "settings, so they cannot be checked. They are kept; --overwrite would redo them."
                )
            job = _Job(output, fingerprints, total, index.count_rows())
            if job.kept < total:
                # The job bounds the queue itself, by the lines that it has in flight.
                engine = engine or resources.enter_context(open_engine(None, settings | {"max_queued_requests": None}))
                if overwrite:  # Only now, so that a mistaken setting costs no results.
                    output.clear()
                lines = _read_lines(source, model, defaults, index)
                asyncio.run(job.run(engine, (line for line in lines if not index.has_row(line.number))))
            if index.count_rows() != total:
                raise EngineError(f"{source} changed while the job ran; run it again on a file that stays as it is.")
            output.put_in_order()
    except OtherSettingsError:
        raise ConfigError(
            f"{destination} holds rows that were made with other weights, another tokenizer, template, type or parser, "
            "or a schema in another order; restore those, choose another --output, or pass --overwrite."
        ) from None
    except (OSError, sqlite3.Error) as error:
        raise EngineError(f"Cannot write {destination} ({error}). Once that is mended, a rerun goes on.") from None
    print(job.summary(destination), file=sys.stderr)
    return 1 if job.errors else 0


def _fingerprint(engine: Client | None, config: EngineConfig) -> str:
    if engine:
        return engine._dispatcher.head.call("fingerprint").result()
    from draftwood.cluster.resolve import fingerprint_of  # Here, so that `--help` does not load torch.

    return fingerprint_of(config)


def _index_lines(lines: Iterator[_Line], index: BatchIndex, fingerprints: RowFingerprints) -> int:
    total = 0
    for line in lines:
        total += 1
        if isinstance(line.request, Call):
            index.add_request(line.response_id, line.number, fingerprints.of_request(line.request))
    return total


def _line_of(row: Any, index: BatchIndex, fingerprints: RowFingerprints) -> int | None:
    if row["error"] and row["error"]["code"] in (_INVALID, _FAILED):
        return None  # The line or the settings may have been corrected.
    line, stamp = index.request((body := row["response"]["body"])["id"])
    return line if fingerprints.still_holds(body.get("system_fingerprint"), stamp) else None


def _read_lines(source: Path, model: str, defaults: Mapping[str, Any], index: BatchIndex) -> Iterator[_Line]:
    for record in read_records(source):
        custom_id = record.value.get("custom_id")
        if record.problem and (legible := _CUSTOM_ID.search(record.text)):
            custom_id = legible[1]
        if custom_id is None or type(custom_id) not in (str, int):
            custom_id = f"line-{record.number}"
        try:
            if (first := index.first_use(custom_id, record.number)) != record.number:
                raise RequestError(f"Line {first} has the same custom_id; give each line its own.")
            if (call := read_call(record, defaults)).stream:
                raise RequestError("A batch cannot stream; remove the field stream.", "stream")
        except RequestError as error:
            yield _Line(record.number, custom_id, error)
            continue
        essence = json.dumps([model, custom_id, call.prompt, call.fields, call.return_token_ids], sort_keys=True)
        digest = hashlib.sha256(essence.encode()).hexdigest()[:32]
        yield _Line(record.number, custom_id, call, call.identifier(digest))


def read_call(record: Record, defaults: Mapping[str, Any]) -> Call:
    value = record.value
    if record.problem:
        raise RequestError(record.problem)
    if type(value.get("custom_id")) not in (str, int, type(None)):
        raise RequestError("custom_id must be a string.")
    if "body" not in value:
        return read_body(None, {key: item for key, item in value.items() if key != "custom_id"}, defaults)
    if stray := value.keys() - _ENVELOPE:
        raise RequestError(f"{', '.join(sorted(stray))} cannot stand beside body; a request's fields go inside it.")
    if str(value.get("method") or "POST").upper() != "POST":
        raise RequestError(f"The method {value['method']!r} is not supported; use POST.")
    return read_body(value.get("url"), value["body"], defaults)


class _Job:
    def __init__(self, output: BatchOutput, fingerprints: RowFingerprints, total: int, kept: int) -> None:
        self._output, self._fingerprints, self._total, self.kept = output, fingerprints, total, kept
        self._tokens, self._seconds, self._speculation = 0, 0.0, Speculation()
        self.errors = 0

    async def run(self, engine: Client, lines: Iterator[_Line]) -> None:
        """Each task takes the next line when it is free, so only the lines in flight are in memory."""
        began = time.perf_counter()
        with closing(Progress(self._total, self.kept)) as progress:

            async def work() -> None:
                for line in lines:
                    self._output.append(line.number, await self._row(engine, line))
                    progress.advance()

            await asyncio.gather(*(work() for _ in range(2 * engine.config.max_running_requests)))
        self._seconds = time.perf_counter() - began

    def summary(self, destination: Path) -> str:
        text = f"{self._total} rows in {destination}: {self.errors} errors, {self.kept} kept from an earlier run."
        if self._speculation.steps:
            speed, accept_length = self._tokens / self._seconds, self._speculation.accept_length
            text += f" {self._tokens} tokens at {speed:.1f} tokens/s; accept length {accept_length:.2f}."
        return text

    async def _row(self, engine: Client, line: _Line) -> dict[str, Any]:
        try:
            if isinstance(call := line.request, RequestError):
                raise call
            results = await _complete(engine, requests := call.requests())
        except (RequestError, GenerationError) as error:
            self.errors += 1
            message = f"Line {line.number}: {error}"
            problem = replace(problem_of(error), message=message)
            response = {"status_code": problem.status, "body": error_body(problem)}
            code = _INVALID if isinstance(error, RequestError) else _FAILED
            return {"custom_id": line.custom_id, "response": response, "error": {"code": code, "message": message}}
        for result in results:
            self._tokens += result.completion_tokens
            self._speculation += result.speculation
        model = engine.config.served_model_name or engine.config.model
        limit, choices = requests[0].params.max_tokens, (choice for result in results for choice in result.choices)
        is_cut = any(choice.finish_reason == "length" and len(choice.token_ids) != limit for choice in choices)
        stamp = {"system_fingerprint": self._fingerprints.of_answer(self._fingerprints.of_request(call), is_cut)}
        response = {"status_code": 200, "body": response_body(line.response_id, model, call, results) | stamp}
        return {"custom_id": line.custom_id, "response": response, "error": None}


async def _complete(engine: Client, requests: list[Request]) -> list[Result]:
    """An engine that others use too may have no room for now."""
    while True:
        with suppress(QueueFullError):
            return await engine._dispatcher.acomplete(requests)
        await asyncio.sleep(_RETRY_SECONDS)
