"""The fields of `EngineConfig` as command-line flags."""

import argparse
import math
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.files import read_text
from draftwood.core.setting_types import flag, is_repeatable, value_type


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine settings")
    text = "A Ray Serve config such as ray_config.yaml, or a YAML mapping of settings. Flags override it."
    group.add_argument("--config", type=Path, dest="config_path", metavar="FILE", help=text)
    for setting in fields(EngineConfig):
        names = [flag(name) for name in (setting.name, *setting.metadata["aliases"])]
        kind, text = value_type(setting), setting.metadata["help"]
        if kind is bool:
            group.add_argument(*names, action="store_true", default=None, help=text)
        else:
            text += "" if setting.default is None else f" Default: {setting.default}."
            metavar = "|".join(setting.metadata["choices"]) or ("TEXT" if kind is str else "N")
            action = "append" if is_repeatable(setting) else "store"
            group.add_argument(*names, action=action, type=kind, metavar=metavar, help=text)


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given, once they are known to be valid."""
    flags = {f.name: value for f in fields(EngineConfig) if (value := getattr(arguments, f.name)) is not None}
    EngineConfig(**(settings := arguments.config.settings | flags))
    if getattr(arguments, "connect", None) and (idle := sorted(settings.keys() - {"ray_address", "log_level"})):
        raise ConfigError(f"With --connect the engine is running already; drop {', '.join(map(flag, idle))}.")
    return settings


def add_connect_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--connect", metavar="NAME", help="Use the running engine with this --name.")


def add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("constraint").add_mutually_exclusive_group()
    group.add_argument("--json-schema", metavar="JSON|FILE", help="The answer fits this JSON schema.")
    group.add_argument("--regex", metavar="PATTERN", help="The whole answer matches this regular expression.")
    group.add_argument("--ebnf", metavar="TEXT|FILE", help="The answer follows this grammar, from its rule root.")


def constraint_fields(arguments: argparse.Namespace) -> dict[str, str]:
    if arguments.regex is not None:
        return {"regex": arguments.regex}
    for name, mark in ("json_schema", "{"), ("ebnf", "::="):
        if (given := getattr(arguments, name)) is not None:
            is_text = mark in given and not os.path.isfile(given)
            return {name: given if is_text else read_text(Path(given), flag(name))}
    return {}


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def amount(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def add_prompt_flags(parser: argparse.ArgumentParser, *, required: bool, temperature: float) -> None:
    """For the commands that record the target's answers."""
    add = parser.add_argument
    add("--prompts", type=Path, required=required, metavar="FILE", help="A batch file, or JSON lines with turns.")
    add("--max-prompt-chars", type=positive, metavar="N", help="Keep only prompts shorter than this.")
    add("--max-tokens", type=positive, default=128, metavar="N", help="Of each answer. Default: 128.")
    text = f"For lines that set none. Default: {temperature}."
    add("--temperature", type=amount, default=temperature, metavar="T", help=text)
