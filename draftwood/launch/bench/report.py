"""A benchmark's results as a table and a chart."""

import contextlib
import os
import platform
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from draftwood.config import PAGE_SIZE

_COLUMNS = {  # key: (heading, decimals)
    "concurrency": ("Concurrency", 0),
    "decode_speed": ("Decode tok/s", 1),
    "throughput": ("Throughput tok/s", 1),
    "first_token_seconds": ("First token s", 2),
    "accept_length": ("Accept length", 2),
    "overhead_ms": ("Outside passes ms", 2),
}
_USABLE_COLUMNS = {
    "usable": ("Usable", 0),
    "usable_per_second": ("Usable/s", 3),
}


def machine() -> dict[str, Any]:
    return {"platform": platform.platform(), "cpus": os.cpu_count(), "memory_bytes": psutil.virtual_memory().total}


def processes(stats: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An engine's workers, with the memory of those on this machine."""
    for process in stats["processes"]:
        if process["role"] != "controller":
            process["cache_bytes"] = stats["touched_pages"] * PAGE_SIZE * process["cache_bytes_per_token"]
            if process["node"] == socket.gethostname():
                with contextlib.suppress(psutil.Error):
                    process["resident_bytes"] = psutil.Process(process["pid"]).memory_info().rss
            yield process


def table(results: Sequence[dict[str, Any]]) -> str:
    columns = _COLUMNS if results[0]["usable"] is None else _COLUMNS | _USABLE_COLUMNS
    rows = [["Contender", *(heading for heading, _ in columns.values())]]
    for result in results:
        cells = ["-" if result[key] is None else f"{result[key]:.{places}f}" for key, (_, places) in columns.items()]
        rows.append([result["contender"], *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def chart(results: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only needed here.

    names = list(dict.fromkeys(result["contender"] for result in results))
    levels = list(dict.fromkeys(result["concurrency"] for result in results))
    key, label, style = ("throughput", "Throughput, tokens/s", "%.1f")
    if results[0]["usable"] is not None:
        key, label, style = ("usable_per_second", "Usable answers/s", "%.2f")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(names)
    for index, name in enumerate(names):
        heights = [result[key] for result in results if result["contender"] == name]
        places = [level + (index - (len(names) - 1) / 2) * width for level in range(len(levels))]
        axes.bar_label(axes.bar(places, heights, width, label=name), fmt=style)
    axes.set_xticks(range(len(levels)), map(str, levels))
    axes.set(title=title, xlabel="Concurrent requests", ylabel=label)
    axes.margins(y=0.1)
    figure.legend(loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=120)
