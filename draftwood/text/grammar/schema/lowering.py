"""Turns a schema into shapes. Every value of a shape passes the schema; what cannot be made so is refused."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from draftwood.errors import RequestError
from draftwood.text.grammar.expressions import MAX_COUNT, NOTHING, Chars, Expression, lengths, restrict
from draftwood.text.grammar.regex import parse_regex
from draftwood.text.grammar.schema.conjunction import FINITE_TYPES, Conjunction, accepts
from draftwood.text.grammar.schema.formats import FORMATS
from draftwood.text.grammar.schema.negation import escapes, excludes
from draftwood.text.grammar.schema.reader import Schema
from draftwood.text.grammar.schema.shapes import (
    Anything,
    Array,
    Literals,
    Number,
    Object,
    Shape,
    Text,
    Union,
    drop_dead_ends,
)

MAX_CASES = 10_000

_PRINTABLE = Chars.of([(0x20, 0x7E)])


@dataclass(frozen=True, slots=True)
class _Barred:
    """A schema that a value must fail, and the keyword that says so."""

    schema: Schema
    keyword: str
    path: str


@dataclass(frozen=True, slots=True)
class _Case:
    """One way through the branching keywords."""

    parts: tuple[Schema, ...]
    barred: tuple[_Barred, ...] = ()
    decided: frozenset[tuple[int, str]] = frozenset()  # (id of a part, keyword)


def lower(schema: Schema) -> Union:
    root = _Lowering().union([schema])
    if (path := drop_dead_ends(root)) is not None:
        raise RequestError(f"The schema is unsatisfiable: no value can meet what it asks at {path}.")
    return root


def _refusal(keyword: str, path: str, reason: str) -> RequestError:
    return RequestError(f"The schema's {keyword} at {path} cannot be enforced: {reason}.")


class _Lowering:
    def __init__(self) -> None:
        # The parts are kept so that their ids stay theirs.
        self._unions: dict[frozenset[int], tuple[Union, list[Schema]]] = {}
        self._cases = 0

    def union(self, schemas: Sequence[Schema]) -> Union:
        """The same parts give the same union, which is what ends a recursive schema."""
        parts = Conjunction(schemas).parts
        key = frozenset(map(id, parts))
        if key not in self._unions:
            union = Union(parts[0].path if parts else "#")
            self._unions[key] = (union, parts)
            union.options = list(self._branch(_Case(tuple(parts)))) if parts else [Anything()]
        return self._unions[key][0]

    def _count(self, path: str) -> None:
        self._cases += 1
        if self._cases > MAX_CASES:
            raise RequestError(
                f"The schema is too complex: by {path} it has unfolded into over {MAX_CASES:,} cases; "
                "use fewer nested anyOf, oneOf and if."
            )

    def _branch(self, case: _Case) -> Iterator[Shape]:
        ours = Conjunction(case.parts)
        self._count(ours.parts[-1].path if ours.parts else "#")
        if (values := ours.values()) is not None:  # The validator settles every keyword for these.
            if kept := [value for value in values if not any(accepts(bar.schema, value) for bar in case.barred)]:
                yield Literals(kept, ours.origins)
            return
        for part in ours.parts:
            for keyword in ("anyOf", "oneOf", "if", "not"):
                if keyword in part and (id(part), keyword) not in case.decided:
                    decided = case.decided | {(id(part), keyword)}
                    for more, barred in _ways(part, keyword):
                        bars = [_Barred(schema, keyword, part.path) for schema in barred]
                        yield from self._branch(_Case((*case.parts, *more), (*case.barred, *bars), decided))
                    return
        for kind in ours.intended_types():
            if kind in FINITE_TYPES:
                only = Schema("#", {"type": [kind]})
                yield from self._branch(_Case((*case.parts, only), case.barred, case.decided))
            else:
                yield from self._avoid(ours, kind, case.barred, _lists_its_names(ours))

    def _avoid(self, ours: Conjunction, kind: str, barred: Sequence[_Barred], is_closed: bool) -> Iterator[Shape]:
        for index, bar in enumerate(barred):
            other = Conjunction([bar.schema])
            only_listed = is_closed and "patternProperties" not in ours.origins
            if kind == "object" and only_listed and set(other.required()) - set(ours.names()):
                continue
            if excludes(ours, kind, other):
                continue
            if (ways := escapes(ours, kind, other, bar.path)) is None:
                reason = f"no grammar can tell its {kind} values from those of {bar.schema.path}"
                raise _refusal(bar.keyword, bar.path, reason + "; try anyOf" * (bar.keyword == "oneOf"))
            for way in ways:
                self._count(bar.path)
                # A way can add a name, so the earlier schemas are looked at again.
                others = [*barred[index + 1 :], *(barred[:index] if "required" in way else ())]
                yield from self._avoid(Conjunction([*ours.parts, way]), kind, others, is_closed)
            return
        if kind == "object":
            yield from self._object(ours, is_closed)
        else:
            yield from (
                self._array(ours) if kind == "array" else _text(ours) if kind == "string" else _number(ours, kind)
            )

    def _array(self, ours: Conjunction) -> Iterator[Shape]:
        low, high = _counts(ours, "Items")
        if high is not None and low > high:
            return
        _require_absent(ours, "contains", "unevaluatedItems")
        size = max(map(len, ours.all("prefixItems")), default=0)
        prefix = [self.union(ours.item(index)) for index in range(size if high is None else min(size, high))]
        rest = self.union(ours.item(size)) if high is None or high > size else None
        if any(ours.all("uniqueItems")) and (high is None or high > 1):
            raise _refusal("uniqueItems", ours.origins["uniqueItems"], "a grammar cannot remember earlier items")
        yield Array(prefix, rest, low, high, ours.origins)

    def _object(self, ours: Conjunction, is_closed: bool) -> Iterator[Shape]:
        low, high = _counts(ours, "Properties")
        required = ours.required()
        if high is not None and max(low, len(required)) > high:
            return
        names, extras = ours.names(), ours.all("additionalProperties")
        is_closed = is_closed or not all(map(_admits_any, extras))
        has_patterns = any(ours.all("patternProperties"))
        naming = Conjunction(ours.all("propertyNames"))
        if (has_patterns or not is_closed) and (possible := naming.values()) is not None:  # So they can be listed.
            names += [name for name in dict.fromkeys(v for v in possible if isinstance(v, str)) if name not in names]
            is_closed, has_patterns = True, False
        patterns = self._patterns(ours) if has_patterns else []
        rest = None if has_patterns or is_closed else self.union(extras)
        if patterns or rest:
            _require_absent(ours, "unevaluatedProperties")
            if naming.origins.keys() - {"type"} or "string" not in naming.types():
                _require_absent(ours, "propertyNames")
            if low > len(required) + 1:
                raise _refusal("minProperties", ours.origins["minProperties"], "a grammar cannot keep free names apart")
        for part in ours.parts:
            if part.get("unevaluatedProperties") and set(names).difference(*Conjunction([part]).all("properties")):
                raise _refusal("unevaluatedProperties", part.path, "the object has names that it does not list")
        properties = {name: self.union(ours.property(name)) for name in names}
        yield Object(properties, required, patterns, rest, low, high, ours.origins)

    def _patterns(self, ours: Conjunction) -> list[tuple[Expression, Union]]:
        owner, *others = (part for part in ours.parts if part.get("patternProperties"))
        if others:
            raise _refusal("patternProperties", owner.path, f"{others[0].path} has more for the same object")
        extras = [p["additionalProperties"] for p in ours.parts if p is not owner and "additionalProperties" in p]
        patterns = []
        for pattern, schema in owner["patternProperties"].items():
            names = _pattern("patternProperties", owner.path, pattern)
            if len(owner["patternProperties"]) > 1:  # Beyond ASCII, dialects disagree on which pattern a name matches.
                names = restrict(names, _PRINTABLE)
            if names != NOTHING:
                patterns.append((names, self.union([schema, *extras])))
        return patterns


def _ways(part: Schema, keyword: str) -> list[tuple[list[Schema], list[Schema]]]:
    """Each way to satisfy the keyword: what a value must then pass, and what it must fail."""
    value = part[keyword]
    if keyword == "anyOf":
        return [([option], []) for option in value]
    if keyword == "oneOf":
        return [([option], value[:index] + value[index + 1 :]) for index, option in enumerate(value)]
    if keyword == "not":
        return [([], [value])]
    then, otherwise = ([part[name]] if name in part else [] for name in ("then", "else"))
    return [([value, *then], []), (otherwise, [value])] if then or otherwise else [([], [])]


def _admits_any(schema: Schema) -> bool:
    return schema.get("enum") != []


def _lists_its_names(ours: Conjunction) -> bool:
    """An object that lists its properties gets no others, unless it asks for them or for more than it lists."""
    is_enough = ours.counts("Properties")[0] <= len(ours.names())
    return "properties" in ours.origins and is_enough and not any(map(_admits_any, ours.all("additionalProperties")))


def _require_absent(ours: Conjunction, *keywords: str) -> None:
    for keyword in keywords:
        if keyword in ours.origins and (keyword == "contains" or any(ours.all(keyword))):  # {} asks for nothing.
            raise _refusal(keyword, ours.origins[keyword], "no backend supports it")


def _counts(ours: Conjunction, what: str) -> tuple[int, int | None]:
    low, high = ours.counts(what)
    if low > MAX_COUNT:
        raise _refusal(f"min{what}", ours.origins[f"min{what}"], f"the limit is {MAX_COUNT:,}")
    return low, high and min(high, MAX_COUNT)


def _pattern(keyword: str, path: str, pattern: str) -> Expression:
    try:
        return parse_regex(pattern, search=True)
    except RequestError as error:
        raise RequestError(f"The schema's {keyword} at {path} {error}.") from None


def _text(ours: Conjunction) -> Iterator[Shape]:
    low, high = _counts(ours, "Length")
    patterns = [_pattern("pattern", part.path, part["pattern"]) for part in ours.parts if "pattern" in part]
    patterns = list(dict.fromkeys([*patterns, *(parse_regex(FORMATS[name]) for name in ours.all("format"))]))
    spans = [lengths(pattern) for pattern in patterns]
    shortest, longest = max((a for a, _ in spans), default=0), min((b for _, b in spans), default=math.inf)
    if NOTHING not in patterns and max(low, shortest) <= min(math.inf if high is None else high, longest):
        # A bound that the pattern already keeps would only stand in a backend's way.
        yield Text(
            patterns, low if low > shortest else 0, None if high is None or high >= longest else high, ours.origins
        )


def _number(ours: Conjunction, kind: str) -> Iterator[Shape]:
    (low, low_excluded), (high, high_excluded) = ours.interval()
    step = ours.multiple()
    for given in ours.all("multipleOf"):
        if Fraction(given) != Fraction(str(given)):
            reason = f"{given} has no exact binary form, so validators reject some of its multiples"
            raise _refusal("multipleOf", ours.origins["multipleOf"], reason)
    if kind == "integer":
        step = Fraction(step.numerator if step else 1)
    bounds: dict[str, float] = {}
    if step:  # Bounds move inwards to the nearest multiple.
        if low > -math.inf:
            low = _plain(
                (math.floor(Fraction(low) / step) + 1 if low_excluded else math.ceil(Fraction(low) / step)) * step
            )
        if high < math.inf:
            high = _plain(
                (math.ceil(Fraction(high) / step) - 1 if high_excluded else math.floor(Fraction(high) / step)) * step
            )
        low_excluded = high_excluded = False
    if low > high or (low == high and (low_excluded or high_excluded)):
        return
    if low > -math.inf:
        bounds["exclusiveMinimum" if low_excluded else "minimum"] = low
    if high < math.inf:
        bounds["exclusiveMaximum" if high_excluded else "maximum"] = high
    is_integer = step is not None and step.denominator == 1
    yield Number(is_integer, bounds, _plain(step) if step and step != 1 else None, ours.origins)


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)
