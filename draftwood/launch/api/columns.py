"""Takes the columns of NumPy, Arrow and pandas, as Ray Data gives them, for lists."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from draftwood.core.errors import RequestError

PerPrompt = Sequence[Mapping[str, Any]] | Mapping[str, Any]


def plain(value: Any) -> Any:
    """In lists and dicts all the way down. An array of objects holds further arrays."""
    if isinstance(value, str):
        return value
    if convert := getattr(value, "to_pylist", None) or getattr(value, "tolist", None):
        value = convert()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not (value and type(value[0]) is int):  # Token ids may be a million.
        return [*map(plain, value)]
    return value


def rows_of(per_prompt: PerPrompt, count: int) -> list[dict[str, Any]]:
    """From a mapping for each prompt, or a column for each field. A gap leaves the call's own value in force."""
    frame: Any = per_prompt
    given = plain(frame.to_dict("records") if hasattr(frame, "iterrows") else per_prompt)
    if isinstance(given, Mapping):
        columns = {name: _sized(column, count, f"per_prompt[{name!r}]") for name, column in given.items()}
        given = [{name: column[row] for name, column in columns.items()} for row in range(count)]
    if not all(isinstance(row, Mapping | None) for row in _sized(given, count, "per_prompt")):
        raise RequestError('per_prompt must hold mappings such as {"seed": 1}.', "per_prompt")
    return [{name: value for name, value in (row or {}).items() if not _is_gap(value)} for row in given]


def _sized(items: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(items, list | tuple) or len(items) != count:
        raise RequestError(f"{name} must be a list with one item for each of the {count} prompts.", "per_prompt")
    return items


def _is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
