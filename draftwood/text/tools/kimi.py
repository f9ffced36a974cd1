"""Kimi K2: one section that holds each call's id, `functions.NAME:NUMBER`, and its arguments as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from draftwood.text.grammar.expressions import Chars, Expression, literal, repeat, series
from draftwood.text.grammar.schema.shapes import Union, any_object
from draftwood.text.tools.base import LINE_BREAKS, Calls, Embed, ToolFormat
from draftwood.text.tools.scanner import Reading, Scanner

_OPEN, _CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_LONGEST_ID = 160


class Kimi(ToolFormat):
    markers = (_OPEN, _CLOSE, _BEGIN, _ARGUMENTS, _END)
    ends_thinking = ids_name_function = True

    def read(self, text: Scanner, calls: Calls) -> Reading[None]:
        while not (yield from text.accept(_CLOSE)):
            yield from text.expect(_BEGIN)
            identifier = yield from text.word(_ARGUMENTS, _LONGEST_ID)
            calls.begin(identifier.removeprefix("functions.").partition(":")[0])
            yield from text.json_value(calls.extend)
            calls.end()
            yield from text.expect(_END)
            text.consumed.clear()

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        parts = [
            f"{_BEGIN}{self.call_id(name, number, '')}{_ARGUMENTS}{json.dumps(arguments, ensure_ascii=False)}{_END}"
            for number, (name, arguments) in enumerate(calls)
        ]
        return _OPEN + "".join(parts) + _CLOSE

    def call(self, name: str, schema: Mapping[str, Any], shape: Union | None, embed: Embed) -> Expression:
        head = series([literal(f"{name}:"), repeat(Chars.among("0123456789"), 1, 5), literal(_ARGUMENTS)])
        return series([head, embed(shape or any_object())])

    def calls(self, call: Expression, most: int | None) -> Expression:
        one = series([literal(f"{_BEGIN}functions."), call, literal(_END)])
        return series([series([LINE_BREAKS, literal(_OPEN)]), repeat(one, 1, most), literal(_CLOSE)])

    def call_id(self, name: str, number: int, digest: str) -> str:
        """Its template writes a history's ids as they are, and the model copies their form."""
        return f"functions.{name}:{number}"
