"""The Python API."""

import asyncio
import atexit
import contextlib
import logging
import queue
from collections.abc import AsyncGenerator, Generator, Sequence
from types import EllipsisType
from typing import Any, Self, overload

from draftwood.cluster.head import open_head
from draftwood.config import EngineConfig
from draftwood.drafters.base import DrafterSpec
from draftwood.errors import ConfigError, DraftwoodError, EngineError, RequestError
from draftwood.launch.dispatcher import Dispatcher, Event
from draftwood.launch.prompts import Messages, Prompt, build_requests, is_batch, is_conversation
from draftwood.requests import Delta, Request, Result

logger = logging.getLogger("draftwood")


class Engine:
    """A running model. The keywords are the fields of `EngineConfig`, and every method is safe across threads.

    The methods that generate take the sampling fields as keywords, and raise `RequestError` for a bad one.
    """

    _drafter: DrafterSpec | None = None  # For our own tools.

    def __init__(self, model: Any = None, **settings: Any) -> None:
        self.config = EngineConfig.from_keywords(settings if model is None else {"model": model, **settings})
        logger.setLevel(self.config.log_level.upper())
        with contextlib.ExitStack() as resources:
            self._head, blueprint = resources.enter_context(open_head(self.config, self._drafter))
            where = f"at TP={self.config.tp_size} on {blueprint.device}"
            drafts = (
                f"with {blueprint.drafter.name} drafts" if blueprint.drafter and not self._drafter else "without drafts"
            )
            logger.info(f"Loading {self.config.model} {where}, {drafts}.")
            for warning in self._head.call("start").result():
                logger.warning(warning)
            self._dispatcher = Dispatcher(self._head)
            self._resources = resources.pop_all()
        atexit.register(self.shutdown)

    def shutdown(self) -> None:
        """End the engine's processes. Unfinished requests fail with `EngineError`."""
        atexit.unregister(self.shutdown)
        self._dispatcher.fail(EngineError("The engine was shut down."))
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @overload
    def generate(self, prompt: Prompt, **fields: Any) -> Result: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **fields: Any) -> list[Result]: ...
    def generate(self, prompt: Any, **fields: Any) -> Result | list[Result]:
        """Continue raw text or token ids. A list of prompts runs as a batch, and gives a list."""
        return self._complete(prompt, fields, chat=False)

    @overload
    def chat(self, messages: Messages, **fields: Any) -> Result: ...
    @overload
    def chat(self, messages: Sequence[Messages], **fields: Any) -> list[Result]: ...
    def chat(self, messages: Any, **fields: Any) -> Result | list[Result]:
        """Answer a conversation through the chat template. A list of conversations gives a list."""
        return self._complete(messages, fields, chat=True)

    def stream(self, prompt: Prompt | Messages, **fields: Any) -> Generator[Delta, None, None]:
        """The deltas of one prompt or conversation. Leaving the loop aborts the request."""
        requests = _streamed(prompt, fields)
        return (delta for _, delta in self._run(requests))

    async def agenerate(self, prompt: Prompt | Sequence[Prompt], **fields: Any) -> Any:
        """As `generate`. Cancelling it aborts the requests."""
        return await self._acomplete(prompt, fields, chat=False)

    async def achat(self, messages: Messages | Sequence[Messages], **fields: Any) -> Any:
        """As `chat`. Cancelling it aborts the requests."""
        return await self._acomplete(messages, fields, chat=True)

    async def astream(self, prompt: Prompt | Messages, **fields: Any) -> AsyncGenerator[Delta, None]:
        """As `stream`."""
        async with contextlib.aclosing(self._arun(_streamed(prompt, fields))) as events:
            async for _, delta in events:
                yield delta

    def stats(self) -> dict[str, Any]:
        return self._head.call("stats").result()

    def set_speculation(
        self, *, enabled: bool | None = None, disable_batch_threshold: int | EllipsisType | None = ...
    ) -> None:
        """Takes effect with the next step. What is left out stays as it is; a threshold of `None` removes it."""
        changes: dict[str, Any] = {}
        if enabled is not None:
            if not isinstance(enabled, bool):
                raise ConfigError(f"enabled must be True or False, not {enabled!r}.")
            changes["enabled"] = enabled
        if disable_batch_threshold is not ...:
            EngineConfig(speculative_disable_batch_threshold=disable_batch_threshold)  # Checks the value.
            changes["disable_batch_threshold"] = disable_batch_threshold
        self._head.call("set_speculation", changes).result()

    def _complete(self, given: Any, fields: dict[str, Any], *, chat: bool) -> Any:
        requests = build_requests(given if is_batch(given) else [given], fields, chat=chat, stream=False)
        return _in_order(given, requests, dict(self._run(requests)))

    async def _acomplete(self, given: Any, fields: dict[str, Any], *, chat: bool) -> Any:
        requests = build_requests(given if is_batch(given) else [given], fields, chat=chat, stream=False)
        return _in_order(given, requests, dict([event async for event in self._arun(requests)]))

    def _run(self, requests: list[Request]) -> Generator[tuple[str, Delta], None, None]:
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with self._dispatcher.submitted(requests, inbox.put):
            unfinished = len(requests)
            while unfinished:
                event = _unwrap(inbox.get())
                unfinished -= event[1].result is not None
                yield event

    async def _arun(self, requests: list[Request]) -> AsyncGenerator[tuple[str, Delta], None]:
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def sink(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, event)

        with self._dispatcher.submitted(requests, sink):
            unfinished = len(requests)
            while unfinished:
                event = _unwrap(await inbox.get())
                unfinished -= event[1].result is not None
                yield event


def _streamed(prompt: Any, fields: dict[str, Any]) -> list[Request]:
    if is_batch(prompt):
        raise RequestError("A stream takes one prompt; open one stream for each.")
    return build_requests([prompt], fields, chat=is_conversation(prompt), stream=True)


def _unwrap(event: Event) -> tuple[str, Delta]:
    if isinstance(event, DraftwoodError):
        raise type(event)(*event.args)  # A copy, since many callers may get the same error.
    return event


def _in_order(given: Any, requests: list[Request], last_deltas: dict[str, Delta]) -> Any:
    results = [last_deltas[request.id].result for request in requests]
    return results if is_batch(given) else results[0]
