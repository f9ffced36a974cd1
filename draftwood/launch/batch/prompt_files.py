"""The prompt files of `bench`, `distill` and `doctor`: batch files, or lines with `turns` as Spec-Bench has them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draftwood.launch.batch.lines import read_call
from draftwood.launch.batch.records import Record
from draftwood.launch.protocol.openai.bodies import Call

_LABELS = {"id", "question_id", "task_id", "category", "reference"}  # Benchmarks' keys beside a prompt.


def read_prompt(record: Record, defaults: Mapping[str, Any]) -> Call:
    value = {key: item for key, item in record.value.items() if key not in _LABELS}
    match value:
        case {"turns": [str(text), *_], **rest}:
            value = {**rest, "messages": [{"role": "user", "content": text}]}
    return read_call(replace(record, value=value), defaults)[0]
