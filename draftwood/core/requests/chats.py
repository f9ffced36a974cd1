"""The fields of a request that decide how its conversation is rendered."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, InstanceOf

from draftwood.core.requests.inputs import Chat
from draftwood.core.requests.notices import warn_once
from draftwood.core.requests.tools import TOOL_FIELDS, read_tools
from draftwood.core.requests.validation import Model, Switch, expecting

THINKING_SWITCHES = "enable_thinking", "thinking"  # Qwen's template variable, and Kimi's and DeepSeek's.

_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class _Thinking(Model):
    type: Annotated[Literal["enabled", "disabled", "adaptive"], expecting('"enabled", "disabled" or "adaptive"')]
    keep: Annotated[Literal["all"] | None, expecting('"all"')] = None  # Kimi's, for the thoughts of earlier turns.
    budget_tokens: Any = None


class _Fields(Model):
    chat_template_kwargs: Annotated[
        InstanceOf[Mapping[str, Any]] | None, BeforeValidator(lambda given: given or None), expecting("a mapping")
    ] = None
    add_generation_prompt: Switch = True
    continue_final_message: Switch = False
    reasoning_effort: Annotated[_Effort | None, expecting("none, minimal, low, medium, high, xhigh or max")] = None
    thinking: Annotated[
        _Thinking | None,
        BeforeValidator(lambda given: {"type": "enabled" if given else "disabled"} if type(given) is bool else given),
    ] = None


CHAT_FIELDS = (*_Fields.model_fields, *TOOL_FIELDS)


def read_chats(conversations: Any, fields: Mapping[str, Any]) -> list[Chat]:
    read = _Fields.read({name: value for name, value in fields.items() if value is not None})
    continues, tools = read.continue_final_message, read_tools({name: fields.get(name) for name in TOOL_FIELDS})
    common = Chat((), _variables(read), tools, read.add_generation_prompt and not continues, continues)
    return [replace(common, messages=messages) for messages in conversations]


def _variables(read: _Fields) -> dict[str, Any]:
    """The template's own variables come before `thinking`, and that before `reasoning_effort`."""
    given, variables, thinks = read.chat_template_kwargs or {}, dict[str, Any](), None
    if effort := read.reasoning_effort:
        variables["reasoning_effort"], thinks = effort, effort != "none"
    if thinking := read.thinking:
        thinks = thinking.type != "disabled"
        if thinks and thinking.budget_tokens is not None:
            warn_once("A request sets thinking.budget_tokens, which is not enforced; only max_tokens ends a thought.")
        variables |= {"preserve_thinking": True} if thinking.keep else {}
    if thinks is not None and not given.keys() & {*THINKING_SWITCHES}:
        variables |= dict.fromkeys(THINKING_SWITCHES, thinks)
    return {**variables, **given}
