"""Reads each line of a batch file as a request to one of OpenAI's routes."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from draftwood.core.errors import RequestError
from draftwood.launch.batch.index import BatchIndex
from draftwood.launch.batch.records import Record, read_records
from draftwood.launch.protocol.openai.bodies import CHAT, COMPLETIONS, Call, read_body
from draftwood.launch.protocol.responses.request import RESPONSES, ResponseRequest, in_its_words, read_request
from draftwood.launch.protocol.responses.response import ID_PREFIX

_ENVELOPE = {"custom_id", "method", "url", "body"}
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\]*)"')


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    custom_id: str | int
    request: Call | RequestError  # Or what is wrong with the line.
    response_id: str = ""  # A digest of the request, by which a rerun knows its own rows.
    as_response: ResponseRequest | None = None  # If it is a line for the Responses API.


class _NothingEarlier:
    def conversation(self, response_id: str) -> NoReturn:
        raise RequestError("A batch stores no responses; send the earlier items as input.", "previous_response_id")

    def item(self, item_id: str) -> NoReturn:
        raise RequestError("A batch stores no items; send the item itself in place of its id.", "input")


def read_lines(source: Path, model: str, defaults: Mapping[str, Any], index: BatchIndex) -> Iterator[Line]:
    for record in read_records(source):
        custom_id = record.value.get("custom_id")
        if record.problem and (legible := _CUSTOM_ID.search(record.text)):
            custom_id = legible[1]
        if custom_id is None or type(custom_id) not in (str, int):
            custom_id = f"line-{record.number}"
        try:
            if (first := index.first_use(custom_id, record.number)) != record.number:
                raise RequestError(f"Line {first} has the same custom_id; give each line its own.")
            call, as_response = read_call(record, defaults)
            if call.stream:
                raise RequestError("A batch cannot stream; remove the field stream.", "stream")
        except RequestError as error:
            yield Line(record.number, custom_id, error)
            continue
        essence = [model, custom_id, call.prompt, call.fields, call.return_token_ids]
        essence += [as_response.settings, as_response.packs_reasoning] if as_response else []
        if call.prompt_logprobs is not None or call.has_functions:  # They change the shape of the body.
            essence += [call.prompt_logprobs, call.has_functions]
        digest = hashlib.sha256(json.dumps(essence, sort_keys=True).encode()).hexdigest()[:32]
        unnamed = replace(call, names=(), is_name_whole=False)  # A caller's own id would hide a changed request.
        response_id = ID_PREFIX + digest if as_response else unnamed.identifier(digest)
        yield Line(record.number, custom_id, call, response_id, as_response)


def read_call(record: Record, defaults: Mapping[str, Any]) -> tuple[Call, ResponseRequest | None]:
    url, body = _url_and_body(record)
    given = [key for key in ("messages", "prompt", "input") if body.get(key) is not None]
    if url == RESPONSES or (url is None and given == ["input"]):
        with in_its_words():
            request = read_request(body | {"store": False}, _NothingEarlier(), defaults)
        return request.call, request
    return read_body(url, body, defaults), None


def _url_and_body(record: Record) -> tuple[str | None, dict[str, Any]]:
    value = record.value
    if record.problem:
        raise RequestError(record.problem)
    if type(value.get("custom_id")) not in (str, int, type(None)):
        raise RequestError("custom_id must be a string.")
    if "body" not in value:
        return None, {key: item for key, item in value.items() if key != "custom_id"}
    if stray := value.keys() - _ENVELOPE:
        raise RequestError(f"{', '.join(sorted(stray))} cannot stand beside body; a request's fields go inside it.")
    if str(value.get("method") or "POST").upper() != "POST":
        raise RequestError(f"The method {value['method']!r} is not supported; use POST.")
    if (url := value.get("url")) not in (None, CHAT, COMPLETIONS, RESPONSES):
        raise RequestError(f"The URL {url!r} is not supported; use {CHAT}, {COMPLETIONS} or {RESPONSES}.")
    if not isinstance(value["body"], dict):
        raise RequestError("The request body must be a JSON object.")
    return url, value["body"]
