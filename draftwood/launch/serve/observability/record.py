"""What is known of one HTTP request. None of it is the caller's text."""

import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from draftwood.core.requests.outputs import Speculation, Timings
from draftwood.launch.api.dispatcher import Closings

ID_HEADER = "x-request-id"
CLIENT_LEFT = 499  # As nginx and Serve write it.

_ID = re.compile(r"[ -~]{1,256}")
_KEY = "draftwood.record"


@dataclass
class RequestRecord:
    id: str
    began_ns: int = field(default_factory=time.time_ns)
    status: int | None = None  # That of an error, even if a stream had begun with 200.
    response_id: str | None = None
    closings: Closings = field(default_factory=list)

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        """An id that is no plain line of ASCII is replaced."""
        if _KEY not in scope:
            scope[_KEY] = RequestRecord(request_id(scope))
        return scope[_KEY]

    def usage(self) -> tuple[dict[str, Any], Timings | None]:
        """Of those of its prompts that the engine has taken and closed."""
        if not (closed := [each for closing in self.closings if closing.done() and (each := closing.result())]):
            return {}, None
        names = "prompt_tokens", "cached_tokens", "completion_tokens", "preemptions"
        counts: dict[str, Any] = {name: sum(getattr(each, name) for each in closed) for name in names}
        if accept_length := sum((each.speculation for each in closed), Speculation()).accept_length:
            counts["accept_length"] = round(accept_length, 2)
        return counts, Timings.slowest(each.timings for each in closed)


def request_id(scope: Scope) -> str:
    given = Headers(scope=scope).get(ID_HEADER, "")
    return given if _ID.fullmatch(given) else uuid.uuid4().hex
