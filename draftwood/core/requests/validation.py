"""Pydantic types for requests. Each checks its length before its items, and says in plain words what it takes."""

import math
import reprlib
from collections.abc import Sized
from numbers import Integral, Real
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    InstanceOf,
    StrictBool,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from draftwood.core.errors import RequestError

STOP_EARLY = Field(fail_fast=True)  # Or a million wrong items would make a million errors.

_OURS = "expected"


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, given: Any, place: str = "") -> Self:
        """`place` is where in the request it stands. The error names the first thing that is wrong."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
            raise cause
        path = (place + "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])).lstrip(".")
        problems = {_OURS: first["msg"], "missing": "is missing", "model_type": "must be an object"}
        problem = problems.get(first["type"], f"is not valid ({first['msg']})")
        raise RequestError(f"{path} {problem}.", path.replace("[", ".").partition(".")[0])


def expecting(what: str, most: int | None = None) -> WrapValidator:
    """`what` completes "It must be". An item that has words of its own keeps them."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if most is not None and isinstance(value, Sized) and not isinstance(value, str) and len(value) > most:
            raise _problem(f"has {len(value):,} items, and the limit is {most:,}")
        try:
            return validate(value)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            if first["type"] in (_OURS, "missing") and first["loc"]:
                raise
            raise _problem(f"must be {what}, not {reprlib.repr(value)}") from None

    return WrapValidator(check)


def number(kind: type, low: float, high: float = math.inf) -> GetPydanticSchema:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    bounds = Field(strict=True, ge=low, le=None if high == math.inf else high)
    what = f"{'a whole number' if kind is int else 'a number'} {span}"
    checked: Any = Annotated[kind, bounds, BeforeValidator(plain_number), expecting(what)]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(checked))


def plain_number(value: Any) -> Any:
    """From NumPy's types too. Data frames write 32 as 32.0 in a column that has gaps."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    is_whole = isinstance(value, Integral) or (float(value).is_integer() and abs(float(value)) < 2**53)
    return int(value) if is_whole else float(value)  # type: ignore[call-overload]


def _problem(text: str) -> PydanticCustomError:
    return PydanticCustomError(_OURS, "{text}", {"text": text})


Switch = Annotated[StrictBool, expecting("true or false")]
Text = Annotated[InstanceOf[str], expecting("a string")]  # Pydantic's own refuses the lone surrogates of JSON.
Object = Annotated[InstanceOf[dict[str, Any]], expecting("an object")]
