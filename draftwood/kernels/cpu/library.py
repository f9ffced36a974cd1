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
from typing import Any, NamedTuple

import torch

from draftwood.core.environment import cache_folder

_SOURCES = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-shared", "-fPIC"]


class Build(NamedTuple):
    lanes: int
    extensions: tuple[str, ...]  # As gcc names them.

    @property
    def pairs_bfloat16(self) -> bool:
        return "avx512bf16" in self.extensions


_AVX2 = "avx2", "fma", "f16c"
_AVX512 = *_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl"
BUILDS = {  # The fastest first.
    "avx512-bf16": Build(16, (*_AVX512, "avx512vnni", "avx512bf16")),
    "avx512-vnni": Build(16, (*_AVX512, "avx512vnni")),
    "avx512": Build(16, _AVX512),
    "avx2-vnni": Build(8, (*_AVX2, "avxvnni")),
    "avx2": Build(8, _AVX2),
    "avx2x2": Build(16, _AVX2),  # AVX-512's tiling on AVX2 instructions, for tests.
}
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float8_e4m3fn: 3, torch.uint8: 3}

_P, _I = c_void_p, c_int
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "set_threads": (None, [_I]),
    "pack": (None, [_P, _P]),
    "embed": (None, [_P, _P, _P, _I, _I]),
    "linear": (None, [_P, _P, _P, _I, _P, c_float, _P]),
    "run_layers": (None, [_P, _I, _P, _P, _P, _P, _I]),
    "multiply_integers": (None, [_P, _P, _P, _P, _I, _I]),
    "quantize": (None, [_P, _P, _P, _I, _I, _I, _I, _P, _I]),
    "attend": (None, [_P, _P, _P, _P, _I, _P, _I, _P, _P, c_float]),
    "multiply_stack": (None, [_P, _P, _P, _P, _I, _I]),
    "move": (None, [_P, _P, _P, _I]),
    "delta_net": (None, [_P, _P, _P, _P, _I]),
    "advance_states": (None, [_P, _P, _P, _P, _I, _I]),
    "normalize_gated": (None, [_P, _P, _I, _I, _I, _P, _I, _P, c_float]),
    "gate_values": (None, [_P, _P, _P, _I]),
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
    _fields_ = (
        *((name, _P) for name in ("weight", "bias")),
        *((name, _I) for name in ("count", "out_features", "in_features", "gated", "coding", "format")),
    )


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


class LayerStruct(ctypes.Structure):
    _fields_ = (
        *((name, _P) for name in ("qkv", "out", "gate_up", "down", "cache")),
        *((name, _P) for name in ("attention_norm", "q_norm", "k_norm", "mlp_norm")),
        ("eps", c_float),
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
    # Torch knows what the system allows, and ATEN_CPU_CAPABILITY lowers that.
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0)
    words = {*Path("/proc/cpuinfo").read_text().replace("_", "").split()}
    if "AuthenticAMD" not in words:  # Intel's bfloat16 dot products have half the speed of its float32 arithmetic.
        words.discard("avx512bf16")
    usable = (name for name, build in BUILDS.items() if build.lanes <= lanes and words.issuperset(build.extensions))
    return [name for name in usable if name != "avx2x2"]


@functools.cache
def load(target: str) -> ctypes.CDLL:
    build = BUILDS[target]
    flags = [*_FLAGS, "-Wno-psabi", f"-DLANES={build.lanes}", *(f"-m{name}" for name in build.extensions)]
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
