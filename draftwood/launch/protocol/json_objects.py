"""Parses one JSON object, such as a request body, a line of a batch file or the arguments of a call."""

import json
from typing import Any

from draftwood.core.errors import RequestError
from draftwood.core.requests.constraints import MAX_NESTING, nests_deeper

_MAX_DEPTH = MAX_NESTING + 8  # Room for a schema within a request. Much more could not be pickled.


def parse_object(text: str | bytes) -> dict[str, Any]:
    """Its errors continue a sentence that begins with what the text is."""
    too_deep = RequestError(f"is nested too deeply; the limit is {_MAX_DEPTH} levels")
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        cause = "a byte is NUL or not UTF-8" if "\0" in error.doc[error.pos : error.pos + 2] else error.msg
        raise RequestError(f"is not valid JSON ({cause}, {line}column {error.colno})") from None
    except UnicodeError:
        raise RequestError("is not valid UTF-8") from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"cannot be used: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("is not a JSON object")
    brackets = sum(map(text.count, "[{")) if isinstance(text, str) else sum(map(text.count, b"[{"))
    if brackets > _MAX_DEPTH and nests_deeper(value, _MAX_DEPTH):
        raise too_deep
    return value


def call_arguments(text: str) -> dict[str, Any]:
    """Empty for a call that was cut off, so that no client runs a tool on a part of its input."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads 1e999 as infinity, which JSON cannot spell.
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    for key, item in pairs if len(value) < len(pairs) else ():
        if value[key] is not item and value[key] != item:
            raise ValueError(f"the key {key!r} has two values")
    return value
