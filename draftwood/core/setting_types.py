"""Pydantic types for the engine's settings. Each one's description completes "It must be"."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf, StringConstraints, TypeAdapter, ValidationError

from draftwood.core.errors import ConfigError

_SYNONYMS = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_SYNONYMS |= {"fp8": "fp8_e4m3", "deepseek_r1": "deepseek-r1", "qwen3-thinking": "deepseek-r1"}
_SYNONYMS |= {"qwen3_xml": "qwen3_coder", "qwen25": "qwen", "qwen3_json": "hermes", "guidance": "llguidance"}
_LAYER_IDS = r"^\[?\s*(-1|\d{1,4})([,\s]+(-1|\d{1,4}))*\s*\]?$"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_object(value: Any) -> dict[str, Any]:
    """From a mapping or JSON text. Its keys are names, which shows up YAML's reading of {a:1} as one key."""
    if not isinstance(value := _from_json(value), Mapping):
        raise ValueError("not an object")
    if not all(isinstance(key, str) and key.isidentifier() for key in value):
        raise ValueError("a key is no name")
    return dict(value)


def _json_text(value: Any) -> str:
    """Text keeps a config hashable."""
    try:
        return json.dumps(dict(sorted(json_object(value).items())), allow_nan=False)
    except (TypeError, RecursionError):
        raise ValueError("not JSON") from None


def _origins(value: Any) -> tuple[str, ...]:
    """From one, a list, or JSON lists as vLLM takes them."""
    listed: list[Any] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        listed += _from_json(each) if isinstance(each, str) and each.lstrip().startswith("[") else [each]
    return tuple(dict.fromkeys(map(_origin, listed)))


def _origin(value: Any) -> str:
    """As a browser writes it in its Origin header, with which it is compared."""
    if (text := str(value).strip().lower()) == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text)) or int(match[3] or 0) >= 1 << 16:
        raise ValueError("not an origin")
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + (f":{int(port)}" if port and int(port) != _DEFAULT_PORTS.get(scheme) else "")


_from_path = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
_from_ids = BeforeValidator(lambda ids: f"[{', '.join(map(str, ids))}]" if isinstance(ids, list | tuple) else str(ids))
_from_list = BeforeValidator(lambda keys: tuple(keys) if isinstance(keys, list) else keys)
_Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

Switch = Annotated[bool, "true or false"]
Count = Annotated[int, Field(gt=0), "a whole number above 0"]
CountOrAuto = Annotated[int, Field(gt=0), "auto or a whole number above 0"]
CountOrZero = Annotated[int, Field(ge=0), "a whole number of 0 or more"]
Seconds = Annotated[float, Field(gt=0), "a number above 0"]
Share = Annotated[float, Field(gt=0, le=1), "a share above 0 and of at most 1"]
Text = Annotated[InstanceOf[str], Field(min_length=1), _from_path, "text that is not empty"]
LayerIds = Annotated[str, Field(pattern=_LAYER_IDS), _from_ids, "layer numbers, as in 1,15,28"]
JsonObject = Annotated[str, BeforeValidator(_json_text), 'a JSON object, as in {"enable_thinking": false}']
Origins = Annotated[
    tuple[str, ...], BeforeValidator(_origins), "* or origins such as http://localhost:3000, without a path"
]
Folders = Annotated[
    tuple[Text, ...],
    BeforeValidator(lambda value: tuple(value) if isinstance(value, list | tuple) else (value,)),
    "a folder or a list of folders",
]
Keys = Annotated[
    _Key | Annotated[tuple[_Key, ...], Field(min_length=1)], _from_list, "text that is not empty, or be left out"
]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(setting: dataclasses.Field[Any]) -> Any:
    """The type in which a flag gives it."""
    return next((kind for kind in typing.get_args(_annotation(setting))[:1] if kind in (bool, int, float)), str)


def is_json(setting: dataclasses.Field[Any]) -> bool:
    return _annotation(setting) is JsonObject


def is_repeatable(setting: dataclasses.Field[Any]) -> bool:
    return _annotation(setting) in (Keys, Origins, Folders)


def checked(setting: dataclasses.Field[Any], value: Any, spelling: str = "") -> Any:
    if value is None and setting.default is None:
        return None
    if _annotation(setting) is CountOrAuto and str(value).strip().lower() == "auto":
        return None
    try:
        return _adapter(setting).validate_python(value, strict=True)
    except ValidationError:
        given = "" if setting.name == "api_key" else f", not {value!r}"
        expected = _annotation(setting).__metadata__[-1]
        raise ConfigError(f"{spelling or flag(setting.name)} must be {expected}{given}.") from None


def parse_setting(setting: dataclasses.Field[Any], value: Any) -> Any:
    """Converts a value that was given as text, if it spells one of the setting's type."""
    if value is None:  # Whoever wrote `api_key:` did not mean an open server, so that is refused as empty.
        return "" if setting.name == "api_key" else None
    if (kind := value_type(setting)) is str:
        return str(value) if type(value) in (int, float) else value
    with contextlib.suppress(ValueError):
        if isinstance(value, str | float):
            return TypeAdapter(kind).validate_python(str(value).strip() if kind is bool else float(value))
    return value


def _annotation(setting: dataclasses.Field[Any]) -> Any:
    if not (choices := setting.metadata["choices"]):
        return typing.get_args(setting.type)[0] if setting.default is None else setting.type
    spellings = _SYNONYMS | {choice.lower(): choice for choice in choices}
    respelled = BeforeValidator(lambda value: spellings.get(str(value).lower()) if isinstance(value, str) else value)
    return Annotated[Literal[*choices], respelled, f"one of {', '.join(choices)}"]


@functools.cache
def _adapter(setting: dataclasses.Field[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(_annotation(setting))
