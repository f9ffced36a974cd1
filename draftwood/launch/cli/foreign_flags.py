"""Takes the engine's settings out of a command line, which may have been written for SGLang or vLLM."""

import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

from draftwood.core.config import SETTINGS, GivenSettings, did_you_mean, setting_name
from draftwood.core.errors import ConfigError
from draftwood.core.foreign_settings import REASONS, WITHOUT_EFFECT
from draftwood.core.setting_types import flag, is_repeatable, value_type
from draftwood.core.vllm_settings import OBJECTS

_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-q": "--quantization",
    "-O": "--optimization-level",
}
_LISTS = "api_key", "allowed_origins", "served_model_name", "allowed_media_domains"
_FLAG = re.compile(
    rf"(--[A-Za-z][\w-]*|{'|'.join(_SHORT_FLAGS)})(\.[\w.+-]+)?(?:(?:=|(?<=^-O)(?=\d\Z))(.*))?", re.DOTALL
)
_FOREIGN_SWITCH = re.compile(
    r"(?!.*_for_)(no|enable|disable|enforce|skip|show|use|sleep|collect|allow)_.*"
    r"|.*_(only|adaptive|scheduling|first|bind|disable_\w+)"
)


def sift(words: Sequence[str], own: Collection[str], *, takes_lists: bool = False) -> tuple[list[str], GivenSettings]:
    """The words for the command's parser, whose flags are `own`, and the settings. Others are refused together.

    With `takes_lists`, no positional argument is still to come, so several values may follow a flag, as in vLLM.
    """
    kept: list[str] = []
    flags: list[tuple[str, Any]] = []
    repeated: dict[str, list[str]] = {}
    pending = deque(words)
    while pending and pending[0] != "--":
        if not (match := _FLAG.fullmatch(word := pending.popleft())):
            kept.append(word)
            continue
        name, path, attached = setting_name(_SHORT_FLAGS.get(match[1], match[1])), match[2] or "", match[3]
        if flag(name) in own:
            kept.append(flag(name) + word.removeprefix(match[1]))
            continue
        value = _take_value(name, pending, takes_lists) if attached is None else attached
        if name in SETTINGS and is_repeatable(SETTINGS[name]):
            value = repeated[name] = repeated.get(name, []) + (value if isinstance(value, list) else [value])
        flags.append((flag(name) + path, _as_json(value) if path else value))
    if refused := [key for key, value in flags if not GivenSettings.takes(key, value)]:
        raise ConfigError(
            f"These flags are not supported, and ignoring them could change the results: {', '.join(refused)}."
            + "".join(dict.fromkeys(_hint(key, own) for key in refused))
        )
    given = GivenSettings(as_text=True, last_wins=True)
    for key, value in flags:
        given.add(key, value)
    return [*kept, *pending], given


def _take_value(name: str, pending: deque[str], takes_lists: bool) -> Any:
    setting = SETTINGS.get(name)
    if value_type(setting) is bool if setting else _FOREIGN_SWITCH.fullmatch(name):
        return True
    is_list = takes_lists and name in _LISTS
    values: list[str] = []
    while pending and pending[0] not in ("--", "-h") and not _FLAG.fullmatch(pending[0]):
        if values and not (is_list or (not setting and pending[0].isdecimal())):  # Such as the sizes of graphs.
            break
        values.append(pending.popleft())
    if not values and (setting or name in OBJECTS):
        raise ConfigError(f"{flag(name)} needs a value.")
    return values[0] if len(values) == 1 else values


def _as_json(value: Any) -> Any:
    """That of a dotted key, where text needs no quotes."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, TypeError, RecursionError):
        return value


def _hint(key: str, own: Collection[str]) -> str:
    if reason := REASONS.get(setting_name(key)):
        return f" {reason}"
    known = [*SETTINGS, *OBJECTS, *WITHOUT_EFFECT, "no_enable_prefix_caching"]
    return did_you_mean(key, [*own, *map(flag, known)], cutoff=0.8)
