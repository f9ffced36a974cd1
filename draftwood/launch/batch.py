"""The batch job: one output row for each input line, whatever is wrong with any of them."""

import asyncio
import hashlib
import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

import draftwood
from draftwood.config import EngineConfig
from draftwood.errors import ConfigError, EngineError, RequestError
from draftwood.launch.batch_output import BatchOutput
from draftwood.launch.json_lines import Record, read_records
from draftwood.launch.openai_format import Call, error_body, read_body, response_body
from draftwood.requests import Speculation

_INVALID = "invalid_request"
_ENVELOPE = {"custom_id", "method", "url", "body"}
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\]*)"')


@dataclass(frozen=True, slots=True)
class _Line:
    number: int
    custom_id: str | int
    request: Call | str  # Or what is wrong with the line.
    response_id: str = ""  # A digest of the request, by which a rerun knows its own rows.


def run_batch(
    source: Path, destination: Path, settings: dict[str, Any], defaults: Mapping[str, Any], *, overwrite: bool
) -> int:
    config = EngineConfig(**settings)
    if source.exists() and destination.exists() and source.samefile(destination):
        raise ConfigError("--input and --output are the same file; choose another --output.")

    def lines() -> Iterator[_Line]:
        return _read_lines(source, config.model, defaults)

    index = {line.number: line.response_id for line in lines()}
    if not index:
        raise ConfigError(f"{source} holds no requests; write one JSON object a line.")
    numbers = {response_id: number for number, response_id in index.items()}

    def line_of(row: Any) -> int | None:
        if row["error"] and row["error"]["code"] == _INVALID:
            return None  # The line or the settings may have been corrected.
        return numbers[row["response"]["body"]["id"]]

    try:
        with closing(BatchOutput(destination)) as output:
            if not overwrite:
                output.resume(line_of)
            job = _Job(output, len(index))
            if len(output) < len(index):
                # The job bounds the queue itself, by the lines that it has in flight.
                with draftwood.Engine(**settings | {"max_queued_requests": None}) as engine:
                    if overwrite:  # Only now, so that a mistaken setting costs no results.
                        output.clear()
                    asyncio.run(job.run(engine, (line for line in lines() if line.number not in output)))
            output.put_in_order()
    except OSError as error:
        raise EngineError(f"Cannot write {destination} ({error}). Once that is mended, a rerun goes on.") from None
    print(job.summary(destination), file=sys.stderr)
    return 1 if job.errors else 0


def _read_lines(source: Path, model: str, defaults: Mapping[str, Any]) -> Iterator[_Line]:
    first_use: dict[str | int, int] = {}
    for record in read_records(source):
        custom_id = record.value.get("custom_id")
        if record.problem and (legible := _CUSTOM_ID.search(record.text)):
            custom_id = legible[1]
        if custom_id is None or type(custom_id) not in (str, int):
            custom_id = f"line-{record.number}"
        try:
            if (first := first_use.setdefault(custom_id, record.number)) != record.number:
                raise RequestError(f"Line {first} has the same custom_id; give each line its own.")
            call = read_call(record, defaults)
        except RequestError as error:
            yield _Line(record.number, custom_id, str(error))
            continue
        essence = json.dumps([model, custom_id, call.prompt, call.fields, call.return_token_ids], sort_keys=True)
        digest = hashlib.sha256(essence.encode()).hexdigest()[:32]
        yield _Line(record.number, custom_id, call, f"{'chatcmpl' if call.chat else 'cmpl'}-{digest}")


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
    def __init__(self, output: BatchOutput, total: int) -> None:
        self._output, self._total, self._kept = output, total, len(output)
        self._tokens, self._seconds, self._speculation = 0, 0.0, Speculation()
        self.errors = 0

    async def run(self, engine: "draftwood.Engine", lines: Iterator[_Line]) -> None:
        """Each task takes the next line when it is free, so only the lines in flight are in memory."""
        began = time.perf_counter()
        with tqdm(
            total=self._total, initial=self._kept, unit="row", mininterval=1 if sys.stderr.isatty() else 10
        ) as bar:

            async def work() -> None:
                for line in lines:
                    self._output.append(line.number, await self._row(engine, line))
                    bar.update()

            await asyncio.gather(*(work() for _ in range(2 * engine.config.max_running_requests)))
        self._seconds = time.perf_counter() - began

    def summary(self, destination: Path) -> str:
        text = f"{self._total} rows in {destination}: {self.errors} errors, {self._kept} kept from an earlier run."
        if self._speculation.steps:
            speed, accept_length = self._tokens / self._seconds, self._speculation.accept_length
            text += f" {self._tokens} tokens at {speed:.1f} tokens/s; accept length {accept_length:.2f}."
        return text

    async def _row(self, engine: "draftwood.Engine", line: _Line) -> dict[str, Any]:
        try:
            if isinstance(call := line.request, str):
                raise RequestError(call)
            found = await (engine.achat if call.chat else engine.agenerate)(call.prompt, **call.fields)
        except RequestError as error:
            self.errors += 1
            message = f"Line {line.number}: {error}"
            response = {"status_code": 400, "body": error_body(message)}
            problem = {"code": _INVALID, "message": message}
            return {"custom_id": line.custom_id, "response": response, "error": problem}
        results = found if isinstance(found, list) else [found]
        for result in results:
            self._tokens += result.completion_tokens
            self._speculation += result.speculation
        model = engine.config.served_model_name or engine.config.model
        response = {"status_code": 200, "body": response_body(line.response_id, model, call, results)}
        return {"custom_id": line.custom_id, "response": response, "error": None}
