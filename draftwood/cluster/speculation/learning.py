"""The controller's part in learning while serving: it says when the engine is idle, and has hidden states sent."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from draftwood.core.messages.learning import Activity, Learning

LULL_SECONDS = 0.1  # A client that sends its next request at once leaves no time to learn in.
_LISTENING_TOKENS = 50_000  # Since it was last idle. An engine that never is then pays nothing more.


class LearningControl:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self.is_on = warn, False
        self._learning, self._heard = Learning(), 0

    @property
    def is_listening(self) -> bool:
        """Whether the drafter gets hidden states even while its model does not pay, when it has most to learn."""
        return self.is_on and self._heard < _LISTENING_TOKENS and not self._learning.problem

    def hear(self, tokens: int) -> None:
        self._heard += tokens

    def take(self, learning: Learning) -> None:
        self._learning = learning
        if learning.problem:
            self._warn(f"The drafter has stopped learning, and goes on drafting. {learning.problem}")

    @contextlib.contextmanager
    def idling(self, tell: Callable[[Activity], None]) -> Iterator[None]:
        was_told = False

        def announce() -> None:
            nonlocal was_told
            was_told, self._heard = True, 0
            tell(Activity(is_idle=True))

        timer = asyncio.get_running_loop().call_later(LULL_SECONDS, announce) if self.is_on else None
        try:
            yield
        finally:
            if timer:
                timer.cancel()
            if was_told:
                tell(Activity(is_idle=False))

    def stats(self) -> dict[str, Any] | None:
        return self._learning.as_json() if self.is_on else None
