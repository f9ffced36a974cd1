"""A request's tools, from OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StrictStr

from draftwood.core.errors import RequestError, blaming
from draftwood.core.requests.constraints import schema_text
from draftwood.core.requests.validation import STOP_EARLY, Model, Switch, expecting

TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
MAX_TOOLS = 512
_NO_PARAMETERS = {"type", "properties", "required", "title", "description", "$schema"}  # How clients say so.
FUNCTION_NAME = re.compile(r"[\w.-]{1,128}")


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    parameters: dict[str, Any]  # The JSON schema of its arguments.
    strict: bool | None


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: tuple[Mapping[str, Any], ...]  # As the chat template takes them.
    functions: tuple[Function, ...]  # Those that the answer may call.
    required: bool
    parallel: bool

    @property
    def are_enforced(self) -> bool:
        is_narrowed = len(self.functions) < len(self.definitions)
        return self.required or is_narrowed or any(function.strict for function in self.functions)


FunctionName = Annotated[
    StrictStr,
    Field(pattern=f"^{FUNCTION_NAME.pattern}$"),
    expecting("1 to 128 letters, digits, dots, dashes or underscores"),
]


class _Definition(Model):
    name: FunctionName
    parameters: Annotated[dict[Any, Any] | None, expecting("the JSON schema of an object")] = None
    strict: Switch | None = None


class _Tool(Model):
    type: Annotated[Literal["function"], expecting('"function"')]
    function: _Definition


_ToolList = Annotated[
    list[_Tool], STOP_EARLY, expecting('a list of {"type": "function", "function": {"name": "..."}}', MAX_TOOLS)
]


class _Allowed(Model):
    mode: Annotated[Literal["auto", "required"], expecting('"auto" or "required"')] = "auto"
    tools: _ToolList


class _Narrowed(Model):
    """The model is still shown all the tools, so that the prefix stays cached."""

    allowed_tools: _Allowed


class _Fields(Model):
    tools: _ToolList = Field([])
    parallel_tool_calls: Switch = True


def read_tools(fields: Mapping[str, Any]) -> Tools | None:
    """`None` if the answer can call none."""
    read = _Fields.read({name: value for name, value in fields.items() if value is not None})
    given, choice, parallel = fields.get("tools"), fields.get("tool_choice"), read.parallel_tool_calls
    with blaming("tools"):
        functions = _functions(read.tools)
    match choice:
        case "none":
            return None
        case None | "auto":
            required = False
        case "required":
            required = True
        case {"type": "function", "function": {"name": str(name)}}:
            required, parallel, functions = True, False, [each for each in functions if each.name == name]
        case {"type": "allowed_tools"}:
            allowed = _Narrowed.read(choice, "tool_choice").allowed_tools
            required, names = allowed.mode == "required", {tool.function.name for tool in allowed.tools}
            for name in sorted(names - {each.name for each in functions}):
                raise RequestError(f"tool_choice allows the function {name}, which is not in tools.", "tool_choice")
            functions = [each for each in functions if each.name in names]
        case _:
            raise RequestError(
                'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": "..."}} '
                'or of the type "allowed_tools".',
                "tool_choice",
            )
    if required and not functions:
        raise RequestError("tool_choice asks for a function that is not in tools.", "tool_choice")
    return Tools(tuple(given), tuple(functions), required, parallel) if given and functions else None


def _functions(given: list[_Tool]) -> list[Function]:
    found: dict[str, Function] = {}
    for index, tool in enumerate(given):
        function = _function(f"tools[{index}]", tool.function)
        if found.setdefault(function.name, function) is not function:
            raise RequestError(f"tools has two functions named {function.name}; give each a name of its own.")
    return list(found.values())


def _function(place: str, function: _Definition) -> Function:
    parameters = {key: value for key, value in (function.parameters or {}).items() if value is not None}
    parameters = parameters or {"properties": {}}
    if parameters.get("properties") == {} and parameters.keys() <= _NO_PARAMETERS:
        parameters["additionalProperties"] = False
    if parameters.get("type", "object") != "object":
        raise RequestError(f"{place}.function.parameters must be the JSON schema of an object.")
    text = schema_text(f"{place}.function.parameters", {"type": "object"} | parameters)
    return Function(function.name, json.loads(text), function.strict)
