"""What a request asks for and does not get is logged, once."""

import pytest

from draftwood.core.requests.notices import warn_once
from draftwood.launch.protocol.anthropic.bodies import read_body
from draftwood.launch.protocol.responses.request import read_request
from tests.support.engines import user

LARK = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}


def message(**fields):
    return read_body({"model": "any", "max_tokens": 1, "messages": user("a"), **fields}).requests()


def response(**fields):
    return read_request({"input": "a", "client_metadata": {}, **fields}, None, {})


@pytest.mark.parametrize(
    ("ask", "fields", "named"),
    [
        (message, {"temprature": 0}, "temprature"),
        (message, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "budget_tokens"),
        (response, {"tools": [{"type": "web_search"}]}, "web_search"),
        (response, {"tools": [LARK]}, "Lark"),
    ],
)
def test_the_operator_is_told(ask, fields, named, monkeypatch):
    warn_once.cache_clear()
    monkeypatch.setattr("draftwood.core.requests.notices.logger.warning", (warnings := []).append)
    ask(metadata={})
    assert not warnings
    ask(**fields), ask(**fields)
    assert len(warnings) == 1 and named in warnings[0]
