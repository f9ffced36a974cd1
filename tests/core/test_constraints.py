import json

import pydantic
import pytest

from draftwood.core.errors import RequestError
from draftwood.core.requests.constraints import MAX_NESTING, Constraint
from draftwood.core.requests.sampling import SamplingParams
from draftwood.launch.protocol.openai.bodies import read_body


class Reply(pydantic.BaseModel):
    z: int
    a: str


SCHEMA = Reply.model_json_schema()


def read(**fields):
    return SamplingParams.from_fields(fields).constraint


def test_every_spelling_of_a_schema_gives_one_constraint_in_the_order_written():
    found = {
        read(json_schema=SCHEMA),
        read(json_schema=Reply),
        read(json_schema=json.dumps(SCHEMA, indent=4)),
        read(guided_json=SCHEMA, regex=None),
        read(structured_outputs={"json": SCHEMA, "regex": None, "disable_fallback": False}),
        read(response_format={"type": "json_schema", "json_schema": {"name": "r", "strict": True, "schema": SCHEMA}}),
        read(response_format=Reply),
    }
    (constraint,) = found
    assert list(json.loads(constraint.text)["properties"]) == ["z", "a"]


def test_the_other_kinds():
    assert read(regex="a") == read(guided_regex="a") == read(structured_outputs={"regex": "a"})
    assert read(ebnf="g") == read(guided_grammar="g") == Constraint("ebnf", "g")
    assert read(choices=["é"]) == read(guided_choice=("é",)) == read(structured_outputs={"choice": ["é"]})
    any_object = read(json_schema={"type": "object"})
    assert read(response_format={"type": "json_object"}) == read(structured_outputs={"json_object": True}) == any_object
    assert read(response_format={"type": "text"}) is None


def nested(levels):
    return '{"a":' * levels + "0" + "}" * levels


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "a", "response_format": {"type": "json_object"}}, "one constraint.*regex and response_format"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": {"minimum": float("nan")}}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be a JSON schema"),
        ({"json_schema": nested(MAX_NESTING + 1)}, "nested too deeply"),
        ({"json_schema": nested(100_000)}, "nested too deeply"),
        ({"regex": "a" * 2**20 + "a"}, "too large"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": 3}, "must be a string"),
        ({"choices": []}, "one or more strings"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "r"}}}, "response_format must be"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        ({"constraint": "a"}, "Unsupported field constraint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(RequestError, match=message):
        read(**fields)


def test_the_deepest_schema_passes():
    assert read(json_schema=nested(MAX_NESTING)).text == nested(MAX_NESTING)


def test_a_batch_lines_own_constraint_replaces_the_commands():
    def constraint_of(**fields):
        return read(**read_body(None, {"prompt": "a", **fields}, {"regex": "r"}).fields)

    assert constraint_of() == Constraint("regex", "r")
    assert constraint_of(ebnf="g") == Constraint("ebnf", "g")
    assert constraint_of(response_format={"type": "text"}) is None
