"""OpenAI's error shape."""

from typing import Any

from draftwood.launch.protocol.problems import LONGEST_MESSAGE, Problem

_KINDS = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(problem: Problem) -> dict[str, Any]:
    kind, message = _KINDS.get(problem.status, "invalid_request_error"), problem.message[:LONGEST_MESSAGE]
    return {"error": {"message": message, "type": kind, "param": problem.field, "code": problem.code}}
