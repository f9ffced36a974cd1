"""Anthropic's error shape."""

import re
from typing import Any

from draftwood.launch.protocol.problems import LONGEST_MESSAGE, TOO_LONG, Problem

_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_THEIR_FIELDS = {"stop": "stop_sequences", "response_format": "output_config.format"}
_TOOL_SCHEMA = re.compile(r"^(tools\[\d+\])\.function\.parameters")
_LENGTHS = re.compile(r"context length is (?P<context>\d+) tokens\. The prompt has (?P<prompt>[\w ]+) tokens")


def error_body(problem: Problem) -> dict[str, Any]:
    kind = _KINDS.get(problem.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": _in_its_words(problem)[:LONGEST_MESSAGE]}}


def _in_its_words(problem: Problem) -> str:
    message, field = problem.message, problem.field or ""
    if problem.code == TOO_LONG and (found := _LENGTHS.search(message)):
        # At these words Claude Code knows to compact its history.
        return f"prompt is too long: {found['prompt']} tokens > {int(found['context']) - 1} maximum. {message}"
    if field in _THEIR_FIELDS and message.startswith(field):
        return _THEIR_FIELDS[field] + message.removeprefix(field)
    return _TOOL_SCHEMA.sub(r"\1.input_schema", message)
