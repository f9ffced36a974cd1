"""The fields of `EngineConfig` as command-line flags."""

import argparse
from dataclasses import fields
from typing import Any

from draftwood.config import EngineConfig, flag, value_type


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine settings")
    for setting in fields(EngineConfig):
        names = [flag(name) for name in (setting.name, *setting.metadata["aliases"])]
        kind, text = value_type(setting), setting.metadata["help"]
        if kind is bool:
            group.add_argument(*names, action="store_true", default=None, help=text)
        else:
            text += "" if setting.default is None else f" Default: {setting.default}."
            metavar = "|".join(setting.metadata["choices"]) or ("TEXT" if kind is str else "N")
            group.add_argument(*names, type=kind, metavar=metavar, help=text)


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, once they are known to be valid."""
    settings = {f.name: getattr(arguments, f.name) for f in fields(EngineConfig)}
    settings = {name: value for name, value in settings.items() if value is not None}
    EngineConfig(**settings)
    return settings


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
