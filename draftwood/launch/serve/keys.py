"""API keys: where they come from, and whose a request is."""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError


def for_serving(config: EngineConfig) -> EngineConfig:
    """Accepted drafts show in an answer's counts and timing, so callers could test guesses at each other's answers."""
    scope = "salt" if config.speculative_answer_scope == "auto" else config.speculative_answer_scope
    return replace(with_keys(config), speculative_answer_scope=scope)


def with_keys(config: EngineConfig) -> EngineConfig:
    """Without one in the settings, the environment's. Ours may hold several, with whitespace between them."""
    for name in "DRAFTWOOD_API_KEY", "VLLM_API_KEY":
        if config.api_key is None and (given := os.environ.get(name)) is not None:
            if not given.strip():
                raise ConfigError(f"{name} is empty; give a key, or unset it for a server without one.")
            config = replace(config, api_key=given if name == "VLLM_API_KEY" else tuple(given.split()))
    return config


def tenant_of(headers: Mapping[str, str], keys: Sequence[str]) -> str | None:
    """A name for the key in these headers, or `None` if it is refused. Anthropic's clients may fill in both."""
    if not keys:
        return ""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for given in token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
        key = given.strip().encode("latin-1")
        if sum(hmac.compare_digest(key, each.encode()) for each in keys):
            return hashlib.sha256(key).hexdigest()
    return None
