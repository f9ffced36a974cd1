"""The batch job: one output row for each input line, whatever is wrong with any of them."""

import asyncio
import logging
import sqlite3
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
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
from draftwood.launch.batch.lines import Line, read_lines
from draftwood.launch.batch.output import BatchOutput
from draftwood.launch.batch.progress import Progress
from draftwood.launch.protocol.openai.bodies import Call, response_body
from draftwood.launch.protocol.openai.errors import error_body
from draftwood.launch.protocol.problems import problem_of
from draftwood.launch.protocol.responses.request import in_its_words
from draftwood.launch.protocol.responses.response import Response

logger = logging.getLogger("draftwood")

_RETRY_SECONDS = 1.0
_INVALID, _FAILED = "invalid_request", "server_error"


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
            total = _index_lines(read_lines(source, model, defaults, index), index, fingerprints)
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
                lines = read_lines(source, model, defaults, index)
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


def _index_lines(lines: Iterator[Line], index: BatchIndex, fingerprints: RowFingerprints) -> int:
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


class _Job:
    def __init__(self, output: BatchOutput, fingerprints: RowFingerprints, total: int, kept: int) -> None:
        self._output, self._fingerprints, self._total, self.kept = output, fingerprints, total, kept
        self._tokens, self._seconds, self._speculation = 0, 0.0, Speculation()
        self.errors = 0

    async def run(self, engine: Client, lines: Iterator[Line]) -> None:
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

    async def _row(self, engine: Client, line: Line) -> dict[str, Any]:
        try:
            if isinstance(call := line.request, RequestError):
                raise call
            with in_its_words() if line.as_response else nullcontext():
                results = await _complete(engine, requests := call.requests())
        except (RequestError, GenerationError) as error:
            self.errors += 1
            message = f"Line {line.number}: {error}"
            problem = replace(problem_of(error), message=message)
            code = _INVALID if isinstance(error, RequestError) else _FAILED
            return _row_of(line, problem.status, error_body(problem), {"code": code, "message": message})
        for result in results:
            self._tokens += result.completion_tokens
            self._speculation += result.speculation
        model = engine.config.served_model_name or engine.config.model
        limit, choices = requests[0].params.max_tokens, (choice for result in results for choice in result.choices)
        is_cut = any(choice.finish_reason == "length" and len(choice.token_ids) != limit for choice in choices)
        stamp = {"system_fingerprint": self._fingerprints.of_answer(self._fingerprints.of_request(call), is_cut)}
        return _row_of(line, 200, _answer(line, call, model, results) | stamp, None)


def _answer(line: Line, call: Call, model: str, results: list[Result]) -> dict[str, Any]:
    if line.as_response is None:
        return response_body(line.response_id, model, call, results)
    response = Response(line.response_id, model, line.as_response)
    response.complete(results[0])
    return response.body()


def _row_of(line: Line, status: int, body: dict[str, Any], error: dict[str, str] | None) -> dict[str, Any]:
    """`custom_id` comes first, because that is how a rerun knows a torn row."""
    digits, names = uuid.uuid4().hex, line.request.names if isinstance(line.request, Call) else ()
    response = {"status_code": status, "request_id": names[0] if names else f"req_{digits}", "body": body}
    return {"custom_id": line.custom_id, "id": f"batch_req_{digits}", "response": response, "error": error}


async def _complete(engine: Client, requests: list[Request]) -> list[Result]:
    """An engine that others use too may have no room for now."""
    while True:
        with suppress(QueueFullError):
            return await engine._dispatcher.acomplete(requests)
        await asyncio.sleep(_RETRY_SECONDS)
