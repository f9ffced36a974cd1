"""Reads files of JSON records the way that people save them."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwood.errors import ConfigError

_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True, slots=True)
class Record:
    """A line that is not blank, or an item of an array. If it is not a JSON object, `problem` says why."""

    number: int
    text: str
    value: dict[str, Any]
    problem: str | None = None


def read_records(path: Path) -> Iterator[Record]:
    """JSON lines are streamed. A file that is one JSON array or one object, however laid out, is read whole."""
    try:
        with path.open(encoding=_encoding(path), errors="surrogateescape") as file:
            lines = (line.strip().lstrip(_BYTE_ORDER_MARK) for line in file)
            opening = next(filter(None, lines), "")
            file.seek(0)
            if opening.startswith("[") or opening == "{":
                try:
                    whole = json.loads(file.read().lstrip(_BYTE_ORDER_MARK))
                except (ValueError, RecursionError):
                    file.seek(0)
                else:
                    items = whole if isinstance(whole, list) else [whole]
                    yield from (_parse(n, json.dumps(item, ensure_ascii=False)) for n, item in enumerate(items, 1))
                    return
            for number, line in enumerate(file, 1):
                if text := line.strip().lstrip(_BYTE_ORDER_MARK):  # Joined files have marks in the middle.
                    yield _parse(number, text)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {path} ({error}); name a file of JSON lines in UTF-8.") from None


def _encoding(path: Path) -> str:
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        return codecs.lookup(json.detect_encoding(file.read(4))).name


def _parse(number: int, text: str) -> Record:
    try:
        text.encode()
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeEncodeError:
        return Record(number, text, {}, "It is not valid UTF-8; save the file in that encoding.")
    except json.JSONDecodeError as error:
        return Record(number, text, {}, f"It is not valid JSON ({error.msg}, column {error.colno}).")
    except (ValueError, RecursionError) as error:
        return Record(number, text, {}, f"It cannot be used: {error}.")
    if not isinstance(value, dict):
        return Record(number, text, {}, "It is not a JSON object.")
    return Record(number, text, value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if key in value and value[key] != item:
            raise ValueError(f"the key {key!r} has two values")
        value[key] = item
    return value
