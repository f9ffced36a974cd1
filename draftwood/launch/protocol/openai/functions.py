"""The older `functions` and `function_call`, which are tools with one call a turn."""

from typing import Annotated, Any

from pydantic import InstanceOf

from draftwood.core.errors import RequestError
from draftwood.core.requests.tools import MAX_TOOLS, TOOL_FIELDS
from draftwood.core.requests.validation import STOP_EARLY, Model, expecting


class _Fields(Model):
    functions: Annotated[
        list[InstanceOf[dict[str, Any]]], STOP_EARLY, expecting('a list of {"name": "..."}', MAX_TOOLS)
    ]


def as_tools(fields: dict[str, Any]) -> dict[str, Any]:
    for name in fields.keys() & {*TOOL_FIELDS}:
        raise RequestError(f"A request with functions cannot also have {name}; give them all as tools.", name)
    functions = _Fields.read(fields).functions
    match choice := fields.get("function_call", "auto"):
        case "none" | "auto":
            pass
        case {"name": str(name)} if any(function.get("name") == name for function in functions):
            choice = {"type": "function", "function": {"name": name}}
        case _:
            raise RequestError(
                'function_call must be "none", "auto" or {"name": "..."} of a function.', "function_call"
            )
    rest = {name: value for name, value in fields.items() if name not in ("functions", "function_call")}
    tools = [{"type": "function", "function": function} for function in functions]
    return rest | {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}


def finish_reason(reason: str) -> str:
    return "function_call" if reason == "tool_calls" else reason
