"""How far NCCL may reach peer-to-peer: as far as the cards need at first, and less after each probe that fails.

NCCL_PROTO is left alone. Naming LL128 there forces it on over PCIe, where NCCL says that it can corrupt data.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from draftwood.core.errors import ProbeError, first_line
from draftwood.kernels.driver import is_sm120

_T = TypeVar("_T")

_LEVEL, _DISABLE = "NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE"
_ANYWHERE, _WITHIN_SWITCHES, _NOWHERE = f"{_LEVEL}=SYS", f"{_LEVEL}=PXB", f"{_DISABLE}=1"
_SYSTEM_FILE, _CPU_INFO = Path("/etc/nccl.conf"), Path("/proc/cpuinfo")


def connect_with(setting: str | None, device: torch.device, connect: Callable[[], _T]) -> _T:
    """Sets NAME=VALUE, or else what suits the machine, unless the user has chosen. A failed probe names the next.

    NCCL reads its variables once, so this comes before a process's first communicator, and a retry needs new processes.
    """
    if device.type != "cuda" or _peer_settings():
        return connect()
    if setting := setting or (_ANYWHERE if _needs_longer_reach(device) else None):
        name, value = setting.split("=")
        os.environ[name] = value
    try:
        return connect()
    except ProbeError as error:
        error.safer_setting = {_ANYWHERE: _WITHIN_SWITCHES, _NOWHERE: None}.get(setting or "", _NOWHERE)
        raise


def limit_on_peers() -> str | None:
    """Says which setting keeps NCCL from some peer-to-peer writes, if one does. Our own kernel then makes none."""
    settings = _peer_settings()
    if settings.get(_DISABLE) == "1":
        return f"{_NOWHERE} is set"
    level = settings.get(_LEVEL, "SYS")
    return None if level == "SYS" or (level.isdigit() and int(level) >= 4) else f"{_LEVEL}={level} is set"


@contextlib.contextmanager
def writing_to_peers() -> Iterator[None]:
    """Our own kernel may take paths that NCCL's probe did not. If one breaks the device, a restart avoids them."""
    try:
        yield
    except torch.AcceleratorError as error:
        failure = ProbeError(f"The one-shot all-reduce broke the device ({first_line(error)}).")
        failure.safer_setting = _WITHIN_SWITCHES
        raise failure from error


def _needs_longer_reach(device: torch.device) -> bool:
    """SM120 cards have no NVLink, and between more than two NCCL goes through host memory unless they share switches.

    Their owners report that peer-to-peer is faster across AMD's host bridges. We know of no such report for Intel's.
    """
    return is_sm120(device) and "AuthenticAMD" in _read(_CPU_INFO)


def _peer_settings() -> dict[str, str]:
    """As NCCL finds them: the environment comes before the user's file, and that before the system's."""
    own_file = Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))
    lines = (line.partition("=") for file in (_SYSTEM_FILE, own_file) for line in _read(file).splitlines())
    settings = {name: value for name, _, value in lines} | dict(os.environ)
    return {name: settings[name] for name in (_LEVEL, _DISABLE) if name in settings}


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""
