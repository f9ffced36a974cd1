"""A request as the controller receives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.core.requests.sampling import SamplingParams
from draftwood.core.requests.tools import Tools


@dataclass(frozen=True, slots=True)
class Chat:
    """A prompt that still has to go through the chat template."""

    messages: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any]
    tools: Tools | None = None
    adds_generation_prompt: bool = True
    continues: bool = False  # The answer goes on with the last message.


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: str | tuple[int, ...] | Chat
    params: SamplingParams
    stream: bool = False
    tenant: str = ""  # Requests share cached prefixes only if they have the same, and the same `cache_salt`.
    names: tuple[str, ...] = ()  # By which its tenant can abort it.
