"""The bodies of SGLang's `/generate`."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftwood.errors import RequestError
from draftwood.launch.openai_format import LEAST_LOGPROB, Call, take_switch, without_neutral
from draftwood.launch.prompts import is_batch
from draftwood.requests import Choice, Delta, Logprob, Result

_OURS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()} | {"top_logprobs": "top_logprobs_num", "prompt": "text"}
_NEUTRAL = {"logprob_start_len": -1, "return_text_in_logprobs": False}
_DEFAULT_TOKENS = 128


def read_body(body: dict[str, Any]) -> Call:
    body = {name: value for name, value in body.items() if value != _NEUTRAL.get(name) and value is not None}
    prompts = [body.pop(name) for name in ("text", "input_ids") if name in body]
    if len(prompts) != 1:
        raise RequestError("The request needs either text or input_ids.", "text")
    if not isinstance(sampling := body.pop("sampling_params", {}), dict):
        raise RequestError("sampling_params must be one object.", "sampling_params")
    fields = {_OURS.get(name, name): value for name, value in without_neutral(sampling).items()}
    fields |= {"logprobs": take_switch(body, "return_logprob"), "top_logprobs": body.pop("top_logprobs_num", 0)}
    stream = take_switch(body, "stream")
    if unknown := sorted(body.keys() - {"rid", "model", "return_text_in_logprobs"}):
        raise RequestError(f"Unsupported field {', '.join(unknown)}.", unknown[0])
    return Call(False, prompts[0], {"max_tokens": _DEFAULT_TOKENS} | fields, stream=stream)


@contextlib.contextmanager
def in_its_words() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if (theirs := _THEIRS.get(ours := error.field or "")) is None:
            raise
        message = str(error).replace(ours, theirs, 1) if str(error).startswith(ours) else str(error)
        raise RequestError(message, theirs) from None


def response_body(call: Call, results: Sequence[Result]) -> Any:
    """One object for one answer, and else a list."""
    bodies = [_finished(uuid.uuid4().hex, result, choice) for result in results for choice in result.choices]
    return bodies if is_batch(call.prompt) or len(bodies) > 1 else bodies[0]


@dataclass
class _Progress:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


class Chunks:
    """Each holds its whole answer so far, as SGLang's do. The last of each comes once its prompt is finished."""

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._answers: defaultdict[int, _Progress] = defaultdict(_Progress)

    def of(self, prompt: int, delta: Delta) -> Iterator[dict[str, Any]]:
        first = prompt * self._choices_per_prompt
        answer = self._answers[first + delta.index]
        answer.text += delta.text
        answer.tokens += delta.token_ids
        answer.logprobs += delta.logprobs or []
        if delta.result is None:
            yield _body(answer, None) | {"index": first + delta.index}
            return
        for index, choice in enumerate(delta.result.choices, first):
            yield _finished(self._answers[index].id, delta.result, choice) | {"index": index}

    def last(self) -> Iterator[dict[str, Any]]:
        return iter(())


def _finished(identifier: str, result: Result, choice: Choice) -> dict[str, Any]:
    reason = {"type": choice.finish_reason}
    body = _body(_Progress(identifier, choice.text, choice.token_ids, choice.logprobs or []), reason)
    body["meta_info"] |= {"prompt_tokens": result.prompt_tokens, "cached_tokens": result.cached_tokens}
    return body | {"speculation": choice.speculation.to_dict()}


def _body(answer: _Progress, finish_reason: Any) -> dict[str, Any]:
    def entry(item: Logprob) -> list[Any]:
        return [max(item.logprob, LEAST_LOGPROB), item.token_id, item.token]

    facts = {"id": answer.id, "finish_reason": finish_reason, "completion_tokens": len(answer.tokens)}
    if answer.logprobs:
        facts["output_token_logprobs"] = [entry(item) for item in answer.logprobs]
        facts["output_top_logprobs"] = [[entry(other) for other in item.top] for item in answer.logprobs]
    return {"text": answer.text, "output_ids": list(answer.tokens), "meta_info": facts}
