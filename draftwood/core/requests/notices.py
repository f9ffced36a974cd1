"""Tells the operator what clients ask for and do not get, where a refusal would stop a whole agent."""

import functools
import logging

logger = logging.getLogger("draftwood")


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """An agent asks for the same in every request."""
    logger.warning(message)
