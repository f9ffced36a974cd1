"""The Hub's token, on its way from the process that starts an engine to those that download."""

import os
from dataclasses import dataclass, field

import huggingface_hub as hub

from draftwood.core.config import EngineConfig


@dataclass(frozen=True)
class HubToken:
    """It travels in an actor's arguments, which Ray does not log."""

    value: str | None = field(default=None, repr=False)

    @staticmethod
    def needed_by(config: EngineConfig) -> "HubToken":
        names = filter(None, [config.model, config.tokenizer_path, config.speculative_draft_model_path])
        return HubToken(None if all(os.path.exists(os.path.expanduser(name)) for name in names) else hub.get_token())

    def install(self) -> None:
        """In an actor's own process."""
        if self.value:
            os.environ["HF_TOKEN"] = self.value
