"""Compiles the C sources for this processor, caches the result, and declares its functions.

The library takes bare pointers and links against libc alone, so it is independent of torch's version.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from ctypes import c_double, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from draftwood.core.environment import cache_folder

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-shared", "-fPIC"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_TARGETS = {  # name: (lanes, flags)
    "avx512": (16, [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]),
    "avx2": (8, _AVX2),
    "avx2x2": (16, [*_AVX2, "-Wno-psabi"]),  # AVX-512's tiling on AVX2 instructions, for tests.
}

_P, _I = c_void_p, c_int
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "set_threads": (None, [_I]),
    "pack": (None, [_P, _P]),
    "embed": (None, [_P, _P, _P, _I, _I]),
    "linear": (None, [_P, _P, _P, _I, _P, c_float, _P]),
    "attend": (None, [_P, _P, _P, _P, _I, _P, _I, _P, _P, c_float]),
    "multiply_stack": (None, [_P, _P, _P, _P, _I, _I]),
    "move": (None, [_P, _P, _P, _I]),
    "delta_net": (None, [_P, _P, _P, _P, _I]),
    "advance_states": (None, [_P, _P, _P, _P, _I, _I]),
    "normalize_gated": (None, [_P, _P, _I, _I, _I, _P, _I, _P, c_float]),
    "drop_gates": (None, [_P, _P, _I, _I, _I, _I]),
    "apply_gates": (None, [_P, _P, _I, _I, _I, _I]),
    "mask_logits": (None, [_P, _I, _I, _P, _I, _P, _I]),
    "choose_tokens": (None, [_P, _P, _P, _I, _I, _P, _P, _P, _I]),
    "top_scores": (None, [_P, _P, _P, _P, _I, _I, _P, _P, _P, _P, _I, _I]),
    "penalize": (None, [_P, _I, _I, _P, _P, _P, _P, _P, _I, _P]),
    "truncate_logits": (None, [_P, _I, _I, _P, _P, _P, _P]),
    "mailbox_bytes": (c_size_t, []),
    "all_reduce": (_I, [_P, _I, _I, c_double, _P, c_size_t]),
    "all_gather": (_I, [_P, _I, _I, c_double, _P, _P, c_size_t]),
}


class UnavailableError(Exception):
    """The tuned kernels cannot run here. The message completes "..., because"."""


class MatrixStruct(ctypes.Structure):
    _fields_ = (("weight", _P), ("bias", _P), ("out_features", _I), ("in_features", _I), ("gated", _I), ("format", _I))


class CacheStruct(ctypes.Structure):
    _fields_ = (
        ("keys", _P),
        ("values", _P),
        ("heads", _I),
        ("dim", _I),
        ("format", _I),
        ("key_scale", c_float),
        ("value_scale", c_float),
    )


class StackStruct(ctypes.Structure):
    _fields_ = (
        *((name, _P) for name in ("codes", "scales", "multipliers")),
        *((name, _I) for name in ("count", "rows", "columns", "coding", "format", "scale_format")),
        *((name, _I) for name in ("block_rows", "block_columns")),
    )


class BatchStruct(ctypes.Structure):
    _fields_ = (
        *((name, _P) for name in ("slots", "prefix_lengths", "paths", "row_starts", "page_table")),
        *((name, _I) for name in ("tokens", "rows", "depth", "pages")),
    )


def supported_targets() -> list[str]:
    """The builds that this machine can run, fastest first."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return []
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])


def lanes(target: str) -> int:
    return _TARGETS[target][0]


@functools.cache
def load(target: str) -> ctypes.CDLL:
    flags = [*_FLAGS, f"-DLANES={lanes(target)}", *_TARGETS[target][1]]
    digest = hashlib.sha256(repr((flags, platform.libc_ver())).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    folder = cache_folder()
    path = folder / f"kernels-{target}-{digest.hexdigest()[:16]}.so"
    try:
        if not path.exists():
            _compile(flags, path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"{folder} cannot hold them ({error}); set XDG_CACHE_HOME to another folder") from error
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _compile(flags: list[str], path: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks may compile at the same time, so each builds aside and renames.
    with tempfile.TemporaryDirectory(dir=path.parent) as aside:
        built = Path(aside) / path.name
        command = [*compiler, *flags, *map(str, sorted(_SOURCES.glob("*.c"))), "-o", str(built), "-pthread", "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise UnavailableError(f"there is no C compiler {compiler[0]!r}; install gcc or set CC") from None
        except subprocess.CalledProcessError as error:
            raise UnavailableError(f"{compiler[0]} could not compile them: {error.stderr.strip()[-400:]}") from None
        built.replace(path)
