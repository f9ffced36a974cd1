"""Tells the rows that a rerun may keep from those that other settings made."""

import hashlib
import json
from typing import Any

from draftwood.core.config import EngineConfig
from draftwood.core.requests.constraints import CONSTRAINT_FIELDS
from draftwood.launch.protocol.openai.bodies import Call


class OtherSettingsError(Exception):
    pass


class RowFingerprints:
    """A row's stamp is its `system_fingerprint`. Unlike its id, that covers the order of the request's keys."""

    def __init__(self, fingerprint: str, config: EngineConfig) -> None:
        self._fingerprint, self._backend = fingerprint, config.grammar_backend
        self._context = _digest([config.context_length, config.max_total_tokens])[:8]
        self.unchecked = 0

    def of_request(self, call: Call) -> str:
        ordered = {name: call.fields[name] for name in sorted(call.fields) if name in (*CONSTRAINT_FIELDS, "tools")}
        calls = [message.get("tool_calls") for message in call.prompt] if call.chat else None
        return f"fp_{_digest([self._fingerprint, ordered, ordered and self._backend, calls])[:16]}"

    def of_answer(self, stamp: str, is_cut_by_context: bool) -> str:
        return f"{stamp}_{self._context}" if is_cut_by_context else stamp

    def still_holds(self, found: Any, stamp: str) -> bool:
        """False if another context length cut the answer short."""
        if found is None:
            self.unchecked += 1
        elif not str(found).startswith(stamp):
            raise OtherSettingsError
        return found in (None, stamp, self.of_answer(stamp, True))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
