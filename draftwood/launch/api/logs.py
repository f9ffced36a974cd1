"""Where a command's or a replica's log goes."""

import logging


def log_to_stderr(*, is_stamped: bool, is_alone: bool = False) -> None:
    """With `is_alone`, the process's own handlers do not repeat it."""
    logger = logging.getLogger("draftwood")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    if is_stamped:
        logger.handlers[0].setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    if is_alone:
        logger.propagate = False
        logger.setLevel(logging.INFO)
