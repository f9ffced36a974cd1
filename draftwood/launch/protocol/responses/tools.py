"""The tools of a Responses request. The model sees each as a plain function, which is all that its template knows."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import InstanceOf

from draftwood.core.errors import RequestError
from draftwood.core.requests.notices import warn_once
from draftwood.core.requests.tools import MAX_TOOLS, FunctionName
from draftwood.core.requests.validation import STOP_EARLY, Model, Switch, Text, expecting

CUSTOM_INPUT = "input"  # The one parameter of the function that stands for a custom tool.
TOOL_SEARCH = "tool_search"

_DEFAULT_NAMESPACE = "functions"

Tool = dict[str, Any]
ToolList = Annotated[list[InstanceOf[Tool]], STOP_EARLY, expecting("a list of tools", MAX_TOOLS)]


class _Described(Model):
    name: FunctionName
    description: Text | None = None


class _Function(_Described):
    parameters: Annotated[InstanceOf[dict[str, Any]] | None, expecting("the JSON schema of an object")] = None
    strict: Switch | None = None


class _Grammar(Model):
    type: Annotated[Literal["grammar"], expecting('"text" or "grammar"')]
    syntax: Annotated[Literal["lark", "regex"], expecting('"lark" or "regex"')]
    definition: Text


class _Namespace(_Described):
    tools: ToolList


@dataclass(frozen=True, slots=True)
class Declared:
    """A tool as its client knows it."""

    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class Toolbox:
    def __init__(self) -> None:
        self._functions: dict[str, tuple[Declared, dict[str, Any]]] = {}

    def add(self, tools: Sequence[Tool], place: str, *, may_repeat: bool = False) -> None:
        """A conversation may load a tool twice, and then the first definition stands."""
        for index, tool in enumerate(tools):
            at = f"{place}[{index}]"
            if tool.get("type") != "namespace":
                self._add(tool, at, None, "", may_repeat)
                continue
            group = _Namespace.read(tool, at)
            for number, member in enumerate(group.tools):  # A long description is not paid for with each member.
                lead = "" if number else group.description or ""
                self._add(member, f"{at}.tools[{number}]", group.name, lead, may_repeat)

    def declared(self, name: str) -> Declared:
        """The model may call a function that does not exist, and it is for the client to say so."""
        return self._functions[name][0] if name in self._functions else Declared("function", name)

    def definitions(self) -> list[Tool]:
        return [{"type": "function", "function": function} for _, function in self._functions.values()]

    def _add(self, tool: Tool, place: str, namespace: str | None, lead: str, may_repeat: bool) -> None:
        function = _function(tool, place)
        declared = Declared(tool["type"], function["name"], namespace)
        name = function["name"] = function_name(declared.name, namespace)
        if lead:
            function["description"] = f"{lead}\n\n{function.get('description', '')}"
        if name in self._functions and not may_repeat:
            raise RequestError(f"{place} is a second tool named {name}; give each a name of its own.")
        self._functions.setdefault(name, (declared, function))
        if len(self._functions) > MAX_TOOLS:
            raise RequestError(f"The request has more than the limit of {MAX_TOOLS} tools.")


def chat_choice(choice: Any) -> Any:
    """A `tool_choice` as chat completions spell it."""
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            if len(tools) > MAX_TOOLS:
                raise RequestError(f"tool_choice allows more than the limit of {MAX_TOOLS} tools.", "tool_choice")
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_chosen, tools)]}}
    return _chosen(choice)


def _chosen(tool: Any) -> Tool:
    match tool:
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": function_name(name, tool.get("namespace"))}}
    raise RequestError(
        'tool_choice must be "none", "auto", "required", {"type": "function" or "custom", "name": "..."} or '
        f"allowed_tools that lists such, not {reprlib.repr(tool)}.",
        "tool_choice",
    )


def _function(tool: Tool, place: str) -> dict[str, Any]:
    match tool:
        case {"type": "function"}:
            function = _Function.read(tool, place)
            if (function.parameters or {}).get("type") not in (None, "object"):
                raise RequestError(f"{place}.parameters must be the JSON schema of an object.")
            return {name: value for name, value in function if value is not None}
        case {"type": "custom"}:
            return _custom(tool, place)
        case {"type": "tool_search", "execution": "client"}:
            return _function(tool | {"type": "function", "name": TOOL_SEARCH}, place)
    raise RequestError(
        f"{place} has the type {reprlib.repr(tool.get('type'))}, which is not supported. This server hosts no tools, "
        "and takes those that the client runs: function, custom, a namespace of those, and a client's tool_search."
    )


def _custom(tool: Tool, place: str) -> dict[str, Any]:
    """A regex is enforced. A Lark grammar is only shown to the model, since a JSON schema cannot hold one."""
    function = {name: value for name, value in _Described.read(tool, place) if value is not None}
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if tool.get("format") not in (None, {"type": "text"}):
        grammar = _Grammar.read(tool["format"], f"{place}.format")
        if grammar.syntax == "regex":
            text["pattern"], function["strict"] = f"^(?:{grammar.definition})$", True
        else:
            warn_once("A custom tool has a Lark grammar, which the model is shown and is not held to.")
            text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
    schema = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    return function | {"parameters": schema | {"additionalProperties": False}}
