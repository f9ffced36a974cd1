"""Lists in a response that are too long to build at once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

_FEW = 8


def mapped(function: Callable[..., Any], items: Sequence[Any], *more: Iterable[Any]) -> Iterable[Any]:
    """A long list in a body is an iterator, so that it is built and encoded a little at a time."""
    return map(function, items, *more) if len(items) > _FEW else [*map(function, items, *more)]
