"""From the arguments of `Engine`'s methods to requests."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from draftwood.core.errors import RequestError, blaming_prompt
from draftwood.core.requests.chats import CHAT_FIELDS, read_chats
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.sampling import SamplingParams, TokenIds
from draftwood.core.requests.validation import Model, expecting

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class _Tokens(Model):
    prompt: Annotated[TokenIds, expecting("text or a list of token ids")]


def is_batch(given: Any) -> bool:
    """Whether this is a list of prompts or of conversations, and not one of them."""
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], str | list | tuple)


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def build_requests(
    given: Sequence[Any], fields: Mapping[str, Any], *, chat: bool, stream: bool, tenant: str = ""
) -> list[Request]:
    params = SamplingParams.from_fields({name: fields[name] for name in fields if not (chat and name in CHAT_FIELDS)})
    prompts: list[Any] = read_chats(given, fields) if chat else []
    for index, prompt in enumerate(() if chat else given):
        with blaming_prompt(index, len(given)):
            prompts.append(_raw_prompt(prompt))
    return [Request(uuid.uuid4().hex, prompt, params, stream, tenant) for prompt in prompts]


def _raw_prompt(prompt: Any) -> str | tuple[int, ...]:
    if is_conversation(prompt):
        raise RequestError("A prompt is text or token ids; send messages to `chat`.", "prompt")
    return prompt if isinstance(prompt, str) else _Tokens.read({"prompt": prompt}).prompt
