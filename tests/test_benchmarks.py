"""A benchmark that reaches into the engine still runs."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.ray
@pytest.mark.download
def test_host_time_measures_each_drafter():
    line = [sys.executable, "-m", "benchmarks.host_time", "--models", "Qwen3.5", "--steps", "9"]
    line += ["--cases", "1 trees", "64 plain, schema"]
    done = subprocess.run(line, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("Qwen3.5")]
    assert [row[1] for row in rows] == ["n-grams"] * 2 + ["model and n-grams"] * 2 and float(rows[0][4]) > 0
