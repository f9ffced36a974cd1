"""Downloads from the Hub into this node's cache. Processes on one node share each file, through the cache's locks."""

import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextvars import ContextVar
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError

from draftwood.core.errors import ConfigError, first_line

logger = logging.getLogger("draftwood")

_AT_ONCE = 8
_REPORT_SECONDS = 2.0

_report: ContextVar[Callable[[str], object]] = ContextVar("report", default=logger.debug)


@contextlib.contextmanager
def reporting_downloads(report: Callable[[str], object]) -> Iterator[None]:
    """This thread's downloads give it a sentence on their progress now and then, and an empty one at their end."""
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def download(name: str, commit: str, file: str) -> Path:
    try:
        return Path(hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:  # The Hub client's network errors share no base class.
        remedy = "Check the network and the disk."
        if hub.is_offline_mode():
            remedy = f"HF_HUB_OFFLINE is set, so run `hf download {name}` on that node first."
        problem = f"The node {socket.gethostname()} could not download {file} of {name} ({first_line(error)}). {remedy}"
        raise ConfigError(gate_advice(name, error) or problem) from None


def download_all(name: str, commit: str, files: Sequence[str]) -> list[Path]:
    jobs, has_reported = [Future[Path]() for _ in files], False
    todo = deque(zip(files, jobs, strict=True))

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                file, job = todo.popleft()
                try:
                    job.set_result(download(name, commit, file))
                except Exception as error:
                    job.set_exception(error)

    try:
        for _ in files[:_AT_ONCE]:  # After Ctrl-C, Python would wait for the threads of a pool.
            threading.Thread(target=work, name="draftwood-download", daemon=True).start()
        while True:
            done, left = wait(jobs, _REPORT_SECONDS, FIRST_EXCEPTION)
            paths = [job.result() for job in done]
            if not left:
                return [job.result() for job in jobs]
            size = sum(path.stat().st_size for path in paths) + _unfinished_bytes(name, commit)
            progress = f"{len(paths)} of {len(files)} files, {size / 1e9:.2f} GB so far"
            _report.get()(f"Downloading {name} to {socket.gethostname()}: {progress}.")
            has_reported = True
    finally:
        todo.clear()
        if has_reported:
            _report.get()("")


def gate_advice(name: str, error: BaseException) -> str | None:
    if not isinstance(error, GatedRepoError):
        return None
    terms = f"{name} is gated. Accept its terms at https://huggingface.co/{name}"
    if hub.get_token():
        return f"{terms} with the account that your token belongs to, and let that token read gated models."
    return f"{terms}, and then set HF_TOKEN or run `hf auth login`."


def _unfinished_bytes(name: str, commit: str) -> int:
    """From the disk, since another process may be the one that writes them."""
    total, config = 0, hub.try_to_load_from_cache(name, "config.json", revision=commit)
    for path in Path(config).parents[2].glob("blobs/*.incomplete") if isinstance(config, str) else ():
        with contextlib.suppress(OSError):  # It has just been finished.
            total += path.stat().st_blocks * 512
    return total
