"""Anthropic's error shape."""

from typing import Any

from draftwood.launch.protocol.problems import LONGEST_MESSAGE, Problem

_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(problem: Problem) -> dict[str, Any]:
    kind = _KINDS.get(problem.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": problem.message[:LONGEST_MESSAGE]}}
