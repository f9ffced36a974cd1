"""Plain decoding against the memory's speed, and TP=2 against TP=1: python -m benchmarks.cpu.bandwidth"""

import ctypes
import mmap
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import draftwood
from benchmarks.common import ROUNDS, WIDTHS, decode_speed, ours, read_tasks

_SIZE, _THREADS = 1 << 30, 2
_READER = """
typedef float vec __attribute__((vector_size(32)));
float read_all(const vec *data, long count, int streams) {
    vec a = {0}, b = {0};
    for (long part = count / streams, i = 0; i + 1 < part; i += 2)
        for (int s = 0; s < streams; s++) {
            __builtin_prefetch(data + s * part + i + 32, 0, 0);
            a += data[s * part + i], b += data[s * part + i + 1];
        }
    return (a + b)[0];
}
"""


def make_reader():
    """A function that gives the bytes a second of a loop which only reads, with its best number of streams."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o", file.name]
        subprocess.run(command, input=_READER, text=True, check=True)
        read_all = ctypes.CDLL(file.name).read_all
    read_all.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_int
    memory = mmap.mmap(-1, _SIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    (data := np.frombuffer(memory, np.float32)).fill(1)

    def speed(streams):
        with ThreadPoolExecutor(_THREADS) as pool:
            began = time.perf_counter()
            parts = [*np.split(data, _THREADS)] * 4
            list(pool.map(lambda part: read_all(part.ctypes.data, len(part) // 8, streams), parts))
            return 4 * _SIZE / (time.perf_counter() - began)

    return lambda: max(map(speed, (1, 2, 4, 8)))


if __name__ == "__main__":
    tasks, read = read_tasks(__doc__), make_reader()
    settings = {"speculative_algorithm": "NONE", "cpu_threads": _THREADS, "disable_radix_cache": True}
    settings["log_level"] = "warning"
    for quantization in WIDTHS:
        settings["quantization"] = quantization
        with draftwood.Engine(**settings) as one, draftwood.Engine(tp_size=2, **settings) as two:
            weights = one.stats()["processes"][1]["weight_bytes"]
            # The memory's speed changes from second to second, so each answer is compared with the reading before it.
            turns = [
                (read() / weights, decode_speed([ours(one, task)]), decode_speed([ours(two, task)]))
                for task in tasks * ROUNDS
            ]
        limit, speed, _ = np.median(turns, axis=0)
        share, scaling = np.median([(first / limit, second / first) for limit, first, second in turns], axis=0)
        print(
            f"{quantization}: {weights / 1e6:.0f} MB at {limit * weights / 1e9:.1f} GB/s allow {limit:.1f} tokens/s. "
            f"TP=1 decodes {speed:.1f}, or {share:.0%}, and TP=2 {scaling:.2f}x that."
        )
