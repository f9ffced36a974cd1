"""The exceptions that callers see. Each message names a cause and, where there is one, the remedy."""


class DraftwoodError(Exception):
    """Base of every error that Draftwood raises on purpose."""


class ConfigError(DraftwoodError, ValueError):
    """The engine cannot start with these settings, this checkpoint or this hardware."""


class RequestError(DraftwoodError, ValueError):
    """One request is invalid. The engine and other requests are unaffected."""


class QueueFullError(DraftwoodError):
    """The engine already holds `max_queued_requests` waiting requests."""


class EngineError(DraftwoodError, RuntimeError):
    """The engine has failed or was shut down."""
