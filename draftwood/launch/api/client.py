"""The methods that an engine and a handle to one share."""

import contextlib
import os
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import Any, overload

import draftwood
from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError, RequestError, blaming_prompt
from draftwood.core.requests.inputs import Request
from draftwood.core.requests.outputs import Delta, Result
from draftwood.launch.api.columns import PerPrompt, plain, rows_of
from draftwood.launch.api.dispatcher import Dispatcher
from draftwood.launch.api.prometheus import expose
from draftwood.launch.api.prompts import Messages, Prompt, build_requests, is_batch, is_conversation


class Client:
    """Every method is safe across threads. Those that generate take the sampling fields as keywords."""

    config: EngineConfig

    @property
    def _dispatcher(self) -> Dispatcher:
        raise NotImplementedError

    @overload
    def generate(self, prompt: Prompt, **fields: Any) -> Result: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, per_prompt: PerPrompt | None = None, **fields: Any
    ) -> list[Result]: ...
    def generate(self, prompt: Any, **fields: Any) -> Result | list[Result]:
        """Continue raw text or token ids. A list or a column of prompts runs as a batch, and gives a list."""
        return self._complete(prompt, fields, chat=False)

    @overload
    def chat(self, messages: Messages, **fields: Any) -> Result: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], *, per_prompt: PerPrompt | None = None, **fields: Any
    ) -> list[Result]: ...
    def chat(self, messages: Any, **fields: Any) -> Result | list[Result]:
        """Answer a conversation through the chat template. A list of conversations gives a list."""
        return self._complete(messages, fields, chat=True)

    def stream(self, prompt: Prompt | Messages, **fields: Any) -> Generator[Delta, None, None]:
        """The deltas of one prompt or conversation. Leaving the loop aborts the request."""
        requests = _streamed(prompt, fields)

        def deltas() -> Generator[Delta, None, None]:  # It keeps a handle, and so its connection, alive.
            with contextlib.closing(self._dispatcher.run(requests)) as events:
                yield from (delta for _, delta in events)

        return deltas()

    async def agenerate(self, prompt: Prompt | Sequence[Prompt], **fields: Any) -> Any:
        """As `generate`. Cancelling it aborts the requests."""
        return await self._acomplete(prompt, fields, chat=False)

    async def achat(self, messages: Messages | Sequence[Messages], **fields: Any) -> Any:
        """As `chat`. Cancelling it aborts the requests."""
        return await self._acomplete(messages, fields, chat=True)

    async def astream(self, prompt: Prompt | Messages, **fields: Any) -> AsyncGenerator[Delta, None]:
        """As `stream`."""
        async with contextlib.aclosing(self._dispatcher.arun(_streamed(prompt, fields))) as events:
            async for _, delta in events:
                yield delta

    def stats(self) -> dict[str, Any]:
        return self._dispatcher.head.call("stats").result()

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return expose({None: self._dispatcher.head.call("metrics").result()})

    def flush_cache(self) -> None:
        """Forget the cached prefixes that no running request uses."""
        self._dispatcher.head.call("flush_cache").result()

    def set_speculation(
        self,
        *,
        enabled: bool | None = None,
        disable_batch_threshold: int | EllipsisType | None = ...,
        fixed_budget: bool | None = None,
    ) -> None:
        """Takes effect with the next step. What is left out stays as it is; a threshold of `None` removes it."""
        changes = speculation_changes(enabled, disable_batch_threshold, fixed_budget)
        self._dispatcher.head.call("set_speculation", changes).result()

    def swap_drafter(self, draft_model_path: str | os.PathLike[str] | None = None, *, algorithm: str = "auto") -> None:
        """Returns once the new drafter is in use. Requests go on meanwhile, and an error keeps the old one."""
        path = None if draft_model_path is None else os.path.expanduser(draft_model_path)
        if path and os.path.exists(path):  # The controller has another working directory.
            path = os.path.abspath(path)
        self._dispatcher.head.call("swap_drafter", path, algorithm, True).result()

    def _complete(self, given: Any, fields: dict[str, Any], *, chat: bool) -> Result | list[Result]:
        requests, is_list = _whole(given, fields, chat=chat)
        results = self._dispatcher.complete(requests, waits=is_list)
        return results if is_list else results[0]

    async def _acomplete(self, given: Any, fields: dict[str, Any], *, chat: bool) -> Result | list[Result]:
        requests, is_list = _whole(given, fields, chat=chat)
        results = await self._dispatcher.acomplete(requests, waits=is_list)
        return results if is_list else results[0]


def speculation_changes(
    enabled: Any = None, disable_batch_threshold: Any = ..., fixed_budget: Any = None
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, switch in ("enabled", enabled), ("fixed_budget", fixed_budget):
        if switch is not None:
            if not isinstance(switch, bool):
                raise ConfigError(f"{name} must be true or false, not {switch!r}.")
            changes[name] = switch
    if (threshold := disable_batch_threshold) is not ...:
        if not (threshold is None or (type(threshold) is int and threshold >= 0)):
            raise ConfigError(f"disable_batch_threshold must be a whole number of 0 or more, not {threshold!r}.")
        changes["disable_batch_threshold"] = threshold
    return changes


def _whole(given: Any, fields: dict[str, Any], *, chat: bool) -> tuple[list[Request], bool]:
    """The requests, and whether the caller gave a list of them."""
    given, per_prompt = plain(given), fields.pop("per_prompt", None)
    is_list = isinstance(given, list | tuple) and (not given or given[0] is None or is_batch(given))
    prompts = given if is_list else [given]
    if per_prompt is None:
        return build_requests(prompts, fields, chat=chat, stream=False), is_list
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, rows_of(per_prompt, len(prompts)), strict=True)):
        with blaming_prompt(index, len(prompts)):
            requests += build_requests([prompt], fields | own, chat=chat, stream=False)
    return requests, is_list


def _streamed(prompt: Any, fields: dict[str, Any]) -> list[Request]:
    if is_batch(prompt := plain(prompt)):
        raise RequestError("A stream takes one prompt; open one stream for each.")
    return build_requests([prompt], fields, chat=is_conversation(prompt), stream=True)


def open_engine(name: str | None, settings: dict[str, Any]) -> AbstractContextManager[Client]:
    """The running engine with this name, or else a new one."""
    return draftwood.connect(name, ray_address=settings.get("ray_address")) if name else draftwood.Engine(**settings)
