"""The bodies of SGLang's `/generate`."""

import functools
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from draftwood.core.errors import RequestError
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Choice, Delta, Logprob, PromptLogprobs, Result
from draftwood.core.requests.validation import Model, Switch, expecting
from draftwood.launch.api.prompts import is_batch
from draftwood.launch.protocol.long_lists import mapped
from draftwood.launch.protocol.openai.bodies import MAX_PROMPTS, Call, RequestId, without_neutral
from draftwood.launch.protocol.openai.logprobs import value_of
from draftwood.launch.protocol.problems import renaming

_OURS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()} | {"top_logprobs": "top_logprobs_num", "prompt": "text"}
_NEUTRAL = {"logprob_start_len": -1, "log_metrics": True, "return_routed_experts": False, "background": False}
_DEFAULT_TOKENS = 128
_ENTRIES_PER_TOKEN = 1024  # Ids that a stream may repeat for each new token. A logprob is as long as four.


class _Body(Model):
    text: Any = None
    input_ids: Any = None
    sampling_params: Annotated[dict[Any, Any], expecting("one object")] = Field({})
    stream: Switch = False
    return_logprob: Switch = False
    top_logprobs_num: Any = 0
    logprob_start_len: Any = None
    cache_salt: Any = None
    priority: Any = None
    return_text_in_logprobs: Any = None  # It always is.
    rid: Annotated[RequestId | list[RequestId] | None, expecting("a string, or one for each prompt", MAX_PROMPTS)] = (
        None
    )


def read_body(given: dict[str, Any]) -> Call:
    given = {name: value for name, value in without_neutral(given).items() if value != _NEUTRAL.get(name)}
    for name in sorted(given.keys() - _Body.model_fields.keys()):
        raise RequestError(f"Unsupported field {name:.80}.", name[:80])
    body = _Body.read(given)
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("The request needs either text or input_ids.", "text")
    fields = without_neutral({_OURS.get(name, name): value for name, value in body.sampling_params.items()})
    fields |= {"logprobs": body.return_logprob, "top_logprobs": body.top_logprobs_num}
    if body.return_logprob and body.logprob_start_len is not None:
        fields |= {"prompt_logprobs": body.top_logprobs_num, "logprob_start_len": body.logprob_start_len}
    defaults = {"max_tokens": _DEFAULT_TOKENS, "cache_salt": body.cache_salt, "priority": body.priority}
    prompt, names = body.input_ids if body.text is None else body.text, body.rid or uuid.uuid4().hex
    if isinstance(names, list) and len(names) != (len(prompt) if is_batch(prompt) else 1):
        raise RequestError("rid must be a string, or one for each prompt.", "rid")
    return Call(
        False, prompt, defaults | fields, stream=body.stream, names=(names,) if isinstance(names, str) else (*names,)
    )


def name_answers(call: Call, requests: Sequence[Request]) -> tuple[list[str], list[Request]]:
    """An id for each answer, and the requests with those names. Answers that share a `rid` are numbered after it."""
    n, sharing = requests[0].params.n, len(requests) * requests[0].params.n // len(call.names)
    ids = [f"{name}_{number}" if sharing > 1 else name for name in call.names for number in range(sharing)]
    names = ((call.names[first // sharing], *ids[first : first + n]) for first in range(0, len(ids), n))
    return ids, [replace(request, names=own) for request, own in zip(requests, names, strict=True)]


in_its_words = functools.partial(renaming, _THEIRS)


def response_body(call: Call, ids: Sequence[str], results: Sequence[Result]) -> Any:
    """One object for one answer, and else a list."""
    answers = [(result, choice) for result in results for choice in result.choices]
    bodies = mapped(lambda answer, identifier: _finished(identifier, *answer), answers, ids)
    return bodies if is_batch(call.prompt) or len(answers) > 1 else next(iter(bodies))


@dataclass
class _Progress:
    id: str
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt: PromptLogprobs | None = None
    sent: int = 0  # Tokens in its latest chunk.

    @property
    def is_due(self) -> bool:
        scored = len(self.logprobs) + len(self.prompt or ())
        entries = len(self.tokens) + 4 * scored * (1 + len(self.logprobs[0].top) if self.logprobs else 1)
        return entries <= _ENTRIES_PER_TOKEN * (len(self.tokens) - self.sent)


class Chunks:
    """Each holds its whole answer so far, as SGLang's do. The last of each comes once its prompt is finished.

    They come less often as they grow, or a stream's size would be the square of its length.
    """

    def __init__(self, ids: Sequence[str], choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._answers = [_Progress(identifier) for identifier in ids]

    def of(self, prompt: int, delta: Delta) -> Iterator[dict[str, Any]]:
        first = prompt * self._choices_per_prompt
        answer = self._answers[first + delta.index]
        answer.text += delta.text
        answer.tokens += delta.token_ids
        answer.logprobs += delta.logprobs or []
        if delta.prompt_logprobs is not None:
            answer.prompt = delta.prompt_logprobs
        if delta.result is None:
            if answer.is_due:
                answer.sent = len(answer.tokens)
                yield _body(answer, None, delta) | {"index": first + delta.index}
            return
        for index, choice in enumerate(delta.result.choices, first):
            yield _finished(self._answers[index].id, delta.result, choice) | {"index": index}

    def last(self) -> Iterator[dict[str, Any]]:
        return iter(())


def _finished(identifier: str, result: Result, choice: Choice) -> dict[str, Any]:
    reason = {"type": choice.finish_reason}
    answer = _Progress(identifier, choice.text, choice.token_ids, choice.logprobs or [], result.prompt_logprobs)
    body = _body(answer, reason, result)
    body["meta_info"]["spec_accept_length"] = choice.speculation.accept_length
    return body | {"speculation": choice.speculation.to_dict(), "timings": result.timings.to_dict()}


def _body(answer: _Progress, finish_reason: Any, counts: Delta | Result) -> dict[str, Any]:
    def entry(item: Logprob) -> list[Any]:
        return [value_of(item), item.token_id, item.token]

    def alternatives(item: Logprob) -> list[Any] | None:
        return None if item.rank == 0 else [*map(entry, item.top)]

    facts = {"id": answer.id, "finish_reason": finish_reason, "completion_tokens": len(answer.tokens)}
    facts |= {"prompt_tokens": counts.prompt_tokens, "cached_tokens": counts.cached_tokens}
    if answer.prompt is not None:
        facts["input_token_logprobs"] = map(entry, answer.prompt.entries(0))
        facts["input_top_logprobs"] = map(alternatives, answer.prompt)
    if answer.logprobs or answer.prompt is not None:
        facts["output_token_logprobs"] = mapped(entry, answer.logprobs)
        facts["output_top_logprobs"] = mapped(alternatives, answer.logprobs)
    return {"text": answer.text, "output_ids": list(answer.tokens), "meta_info": facts}
