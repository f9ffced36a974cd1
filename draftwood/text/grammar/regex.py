"""Regular expressions in Python's syntax, read by Python's own parser.

Dialects disagree on what \\d, \\w and \\s cover. They are read here as ASCII, and their negations as excluding all of
Unicode's digits, letters and spaces, so a match is a match in any dialect.
"""

import functools
import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

from draftwood.constraints import MAX_NESTING
from draftwood.errors import RequestError
from draftwood.text.grammar.expressions import (
    ANY_CHAR,
    EMPTY,
    MAX_COUNT,
    Chars,
    Expression,
    either,
    repeat,
    series,
    to_regex,
)

_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_DOT = ~Chars.among("\n\r\u2028\u2029")
_BEGINNINGS, _ENDS = {"AT_BEGINNING", "AT_BEGINNING_STRING"}, {"AT_END", "AT_END_STRING"}
_UNSUPPORTED = {
    "ASSERT": "lookahead or lookbehind",
    "ASSERT_NOT": "lookahead or lookbehind",
    "FAILURE": "lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"\b, or an anchor that is not at an end",
}
_PROPERTY = r"\\[pP](?:\{[^}]*\}|[A-Z])"
# Escapes and sets are matched too, so that a property or a group's name is recognised only where it is one.
_FOREIGN = re.compile(rf"{_PROPERTY}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<(?=[A-Za-z_])", re.DOTALL)

# What may stand beyond a part at an end of the pattern, unless it is anchored. None: it is not at that end.
_Beyond = Expression | None


def parse_regex(pattern: str, *, search: bool = False) -> Expression:
    """The texts that match it whole, or with `search`, those that hold a match. An error completes "The regex ..."."""
    parsed = _parse(python_pattern(pattern))
    margin = repeat(ANY_CHAR, 0, None) if search else EMPTY
    return _series(parsed, parsed.state.flags, margin, margin, 0)


def python_pattern(pattern: str) -> str:
    """With Unicode properties and JavaScript's named groups spelled as `re` takes them, once it is known to parse."""

    def members(match: re.Match[str]) -> str:
        return _set_body(_members(match[0])) if match[0][1] in "pP" else match[0]

    def translate(match: re.Match[str]) -> str:
        if match[0] == "(?<":
            return "(?P<"
        if match[0][0] == "[":
            return re.sub(rf"{_PROPERTY}|\\.", members, match[0])
        return f"[{members(match)}]" if re.fullmatch(_PROPERTY, match[0]) else match[0]

    try:
        translated = _FOREIGN.sub(translate, pattern)
    except regex.error as error:
        raise RequestError(f"is malformed: {error.msg}") from None
    _parse(translated)
    return translated


def _parse(pattern: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # About what `[[` may mean in a later Python.
            return _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise RequestError(f"is malformed: {error}") from None
    except RecursionError:
        raise _too_deep() from None


def _series(parsed: Any, flags: int, before: _Beyond, after: _Beyond, depth: int) -> Expression:
    if depth > MAX_NESTING:
        raise _too_deep()
    items = list(parsed)
    while before is not None and items and _is_anchor(items[0], _BEGINNINGS):
        items, before = items[1:], EMPTY
    while after is not None and items and _is_anchor(items[-1], _ENDS):
        items, after = items[:-1], EMPTY

    parts, margins = [], [before, after]
    for index, (operation, value) in enumerate(items):
        inner: list[_Beyond] = [None, None]
        if _has_anchor([(operation, value)]):  # Then each of its options decides what may stand beside it.
            for side, is_outermost in enumerate((index == 0, index == len(items) - 1)):
                if is_outermost:
                    inner[side], margins[side] = margins[side], None
        parts.append(_item(operation.name, value, flags, inner[0], inner[1], depth))
    return series([margins[0] or EMPTY, *parts, margins[1] or EMPTY])


def _item(operation: str, value: Any, flags: int, before: _Beyond, after: _Beyond, depth: int) -> Expression:
    match operation:
        case "LITERAL":
            return _set([(_parser.LITERAL, value)], flags)
        case "NOT_LITERAL":
            return _set([(_parser.NEGATE, None), (_parser.LITERAL, value)], flags)
        case "IN":
            return _set(value, flags)
        case "ANY":
            return ANY_CHAR if flags & re.DOTALL else _DOT
        case "BRANCH":
            return either(_series(option, flags, before, after, depth) for option in value[1])
        case "SUBPATTERN":
            _, added, removed, inner = value
            return _series(inner, (flags | added) & ~removed, before, after, depth + 1)
        case "MAX_REPEAT" | "MIN_REPEAT":
            low, high, inner = value
            if low > MAX_COUNT:
                raise RequestError(f"repeats something {low:,} times, and the limit is {MAX_COUNT:,}")
            high = None if high == _parser.MAXREPEAT else min(high, MAX_COUNT)
            return repeat(_series(inner, flags, None, None, depth + 1), low, high)
    raise RequestError(f"uses {_UNSUPPORTED.get(operation, operation)}, which no grammar can enforce")


def _is_anchor(item: Any, names: set[str]) -> bool:
    return item[0].name == "AT" and item[1].name in names


def _has_anchor(items: Any) -> bool:
    return any(
        operation.name == "AT"
        or (operation.name == "SUBPATTERN" and _has_anchor(value[3]))
        or (operation.name == "BRANCH" and any(map(_has_anchor, value[1])))
        for operation, value in items
    )


def _set(items: Any, flags: int) -> Chars:
    negated = items[0][0].name == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for operation, value in items[negated:]:
        if operation.name == "CATEGORY":
            opposite, escape = "_NOT_" in value.name, _CATEGORIES[value.name.rpartition("_")[2]]
            found = _category(escape, wide=opposite != negated)
            ranges += (~found if opposite else found).ranges
        else:
            ranges.append(value if operation.name == "RANGE" else (value, value))
    chars = Chars.of(ranges)
    if flags & re.IGNORECASE and chars.ranges:
        chars = _folded(chars, ascii_only=bool(flags & re.ASCII) and not negated)
    return ~chars if negated else chars


@functools.cache
def _category(escape: str, wide: bool) -> Chars:
    narrow = Chars.among("".join(re.findall(escape, _every_character()[:128], re.ASCII)))
    # JavaScript counts the byte-order mark as a space.
    return _runs(re.compile(escape + "+")) | Chars.among("\ufeff" * (escape == r"\s")) if wide else narrow


@functools.cache
def _folded(chars: Chars, ascii_only: bool) -> Chars:
    return _runs(re.compile(to_regex(chars) + "+", re.IGNORECASE | (re.ASCII if ascii_only else 0)))


@functools.cache
def _members(unicode_property: str) -> Chars:
    return _runs(regex.compile(unicode_property + "+"))


def _runs(pattern: Any) -> Chars:
    return Chars.of((match.start(), match.end() - 1) for match in pattern.finditer(_every_character()))


@functools.cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))


def _set_body(chars: Chars) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in chars.ranges)


def _too_deep() -> RequestError:
    return RequestError(f"is nested too deeply; the limit is {MAX_NESTING} groups")
