"""Proves Draftwood on this machine's GPUs, and writes one report. It installs nothing, and needs no network."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

from draftwood.launch.cli.doctor.machine import describe_machine
from draftwood.workers.host import usable_cores

ROOT = Path(__file__).parents[2]
MODELS = "Qwen3.5", "Kimi"
TEST_SECONDS, TIMING_SECONDS = 360, 50  # Which leaves time to start and to stop within 8 minutes.
SECONDS_FOR_EACH_FURTHER_GPU = 120  # Engines on Ray take every GPU, and so run one after another.
BYTES_PER_WORKER = 4 << 30


class Step:
    """A Python module in a process of its own, which a fault of the device cannot take the report down with."""

    def __init__(self, log, *arguments):
        self._log = log
        with log.open("w") as output:
            self._process = psutil.Popen(
                [sys.executable, "-u", "-m", *map(str, arguments)], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT
            )

    def finish(self, deadline):
        """Whether it succeeded, and what it printed."""
        try:
            return self._process.wait(max(deadline - time.monotonic(), 0)) == 0, self._log.read_text()
        except psutil.TimeoutExpired:
            family = [self._process, *self._process.children(recursive=True)]
            self._process.send_signal(2)  # pytest then writes the results that it has.
            for process in psutil.wait_procs(family, timeout=5)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return False, self._log.read_text() + "\nIt ran out of time."


def describe_tests(results):
    """From pytest's JUnit file."""
    cases = [case for case in ElementTree.parse(results).iter("testcase") if case.get("name")]
    outcomes = Counter(next((each.tag for each in case), "passed") for case in cases)
    yield ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) + ".\n"
    for case in cases:
        for each in case:
            reason = (each.get("message") or "no reason given").splitlines()[0]
            yield f"- {each.tag.capitalize()}: `{case.get('name')}`: {reason}"


def run_tests(folder, name, selection, workers, deadline):
    results = folder / f"{name}.xml"
    flags = ["-q", "--tb=short", "--durations=10", f"--numprocesses={workers}", "--maxschedchunk=1"]
    step = Step(folder / f"{name}.log", "pytest", *flags, f"--junitxml={results}", *selection)
    is_well, output = step.finish(deadline)
    lines = [*describe_tests(results)] if results.exists() else []
    return is_well, "\n".join(lines) + ("" if is_well else f"\n\n```\n{output}\n```")


def run(folder, gpus):
    """Yields each part's title, whether it is well, and its text."""
    deadline, suite = (
        time.monotonic() + TEST_SECONDS,
        ["tests/gpu", "tests/kernels/cuda", "--ignore=tests/kernels/cuda/test_compiles.py"],
    )
    # These fill Triton's cache beside the tests. The timed runs come last, with the GPU to themselves.
    compiling = [Step(folder / f"{name}.first", "benchmarks.gpu_rank", name, "--layers", 4) for name in MODELS]
    workers = max(1, min(usable_cores() - len(MODELS), torch.cuda.mem_get_info()[0] // BYTES_PER_WORKER - 4))
    yield "Tests", *run_tests(folder, "alone", [*suite, *["-m", "not ray"] * (gpus > 1)], workers, deadline)
    for step in compiling:
        step.finish(deadline)
    if gpus > 1:
        deadline = time.monotonic() + TEST_SECONDS + SECONDS_FOR_EACH_FURTHER_GPU * (gpus - 1)
        yield f"Tests on {gpus} GPUs", *run_tests(folder, "together", [*suite, "-m", "ray"], 0, deadline)
    for name in MODELS:
        step = Step(folder / f"{name}.log", "benchmarks.gpu_rank", name, "--layers", 12)
        yield name, *step.finish(time.monotonic() + TIMING_SECONDS)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="Default: gpu-report.md.")
    report, machine = parser.parse_args().report, [*describe_machine()]
    if not (gpus := torch.cuda.device_count()):
        sys.exit("\n".join([*machine, "There is no GPU to test."]))
    os.environ.pop("TRITON_INTERPRET", None)
    began, failed, parts = time.monotonic(), [], ["# GPU report", "\n".join(f"- {line}" for line in machine)]
    with tempfile.TemporaryDirectory(prefix="draftwood-") as folder:
        for title, is_well, text in run(Path(folder), gpus):
            failed += [title] * (not is_well)
            parts += [f"## {title}", text.strip()]
            report.write_text("\n\n".join(parts) + "\n")
            print(f"{title}: {'well' if is_well else 'FAILED'} after {time.monotonic() - began:.0f} s.", flush=True)
    verdict = f"Failed: {', '.join(failed)}." if failed else "All is well."
    report.write_text("\n\n".join([*parts, f"{verdict} It took {time.monotonic() - began:.0f} s."]) + "\n")
    print(f"{verdict} The report is {report}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
