"""Anthropic's tools, some of which a conversation loads or withdraws as it goes."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import InstanceOf

from draftwood.core.errors import RequestError
from draftwood.core.requests.tools import FunctionName
from draftwood.core.requests.validation import Model, Object, Switch, Text, expecting


class _Kind(Model):
    type: Text | None = None


class _Tool(Model):
    name: FunctionName
    description: Text | None = None
    input_schema: Object
    input_examples: Annotated[InstanceOf[list[Any]], expecting("a list")] | None = None
    strict: Switch | None = None
    defer_loading: Switch | None = None


class Toolset:
    """Templates list the tools at the start of the prompt, so a change to that list would lose the whole prefix cache.

    A tool that comes later is therefore described at the place where it is loaded, and the list stays as it was.
    """

    def __init__(self, given: Sequence[Any], chosen: str | None) -> None:
        """A tool that `tool_choice` has chosen is not deferred."""
        self._known: dict[str, dict[str, Any]] = {}
        self._offered: dict[str, dict[str, Any]] = {}
        for index, each in enumerate(given):
            tool = _read(each, f"tools[{index}]")
            if tool.name in self._known:
                raise RequestError(f"tools has two tools named {tool.name}; give each a name of its own.", "tools")
            self._known[tool.name] = _function(tool)
            if not tool.defer_loading or tool.name == chosen:
                self._offered[tool.name] = self._known[tool.name]
        self._offered = self._offered or dict(self._known)  # With all of them deferred, none could load the others.
        self._described = set(self._offered)
        self.listed = tuple(self._offered.values())

    @property
    def offered(self) -> list[dict[str, Any]]:
        """Those that the answer may call, as chat completions spell them."""
        return list(self._offered.values())

    def define(self, given: Any, place: str) -> str:
        """This and the next two return what the model is to be told."""
        tool = _read(given, place)
        self._known[tool.name] = _function(tool)
        self._described.discard(tool.name)
        return self.load(tool.name)

    def load(self, name: str) -> str:
        if name not in self._known:  # An agent's history outlives the servers whose tools it used.
            return self.withdraw(name)
        self._offered[name] = self._known[name]
        if name in self._described:
            return f"The tool {name} is available."
        self._described.add(name)
        # It may go into a system message, where a marker such as <think> would be a token.
        definition = json.dumps(self._known[name]["function"], ensure_ascii=False).replace("<", r"\u003c")
        return f"The tool {name} is available: {definition}"

    def withdraw(self, name: str) -> str:
        self._offered.pop(name, None)
        return f"The tool {name} is no longer available."


def _read(given: Any, place: str) -> _Tool:
    if (kind := _Kind.read(given, place).type) not in (None, "custom"):
        raise RequestError(
            f"{place} has the type {kind:.80}, which is one of Anthropic's own tools. This server has none of those; "
            "send tools that have an input_schema, and run them in the client.",
            place.partition("[")[0],
        )
    tool = _Tool.read(given, place)
    if tool.input_schema.get("type") not in (None, "object"):
        raise RequestError(f"{place}.input_schema must be the JSON schema of an object.", place.partition("[")[0])
    return tool


def _function(tool: _Tool) -> dict[str, Any]:
    description = tool.description
    if tool.input_examples:
        examples = json.dumps(tool.input_examples, ensure_ascii=False)
        description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
