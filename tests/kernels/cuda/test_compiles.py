import importlib
import os
import pkgutil
import subprocess
import sys

from triton.runtime import KernelInterface

from benchmarks.gpu_kernels import targets_of
from draftwood.kernels import cuda
from tests.support.launches import ROOT, name_of


def test_each_kernel_compiles_for_each_target_within_sm120s_shared_memory_and_without_spills():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_kernels"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    launched = {
        (name_of(kernel), f"sm_{target}")
        for module in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
        for kernel in list(vars(importlib.import_module(module.name)).values())
        if isinstance(kernel, KernelInterface) and "program_id" in kernel.fn.__code__.co_names
        for target in targets_of(kernel)
    }
    assert {tuple(line.split()[:2]) for line in done.stdout.splitlines()[1:]} == launched
