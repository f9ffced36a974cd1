import os
import subprocess
import sys

from triton.runtime import KernelInterface

from draftwood.kernels.cuda import attention, pointwise, products, routing, sampling
from draftwood.kernels.cuda.delta_net import convolution, recurrent
from tests.support.launches import SM120_SHARED_BYTES, TARGETS
from tests.support.servers import ROOT


def test_each_kernel_compiles_for_each_target_within_sm120s_shared_memory(record_property):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_kernels"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    launched = {
        name
        for module in (attention, convolution, recurrent, pointwise, products, routing, sampling)
        for name, kernel in vars(module).items()
        if isinstance(kernel, KernelInterface) and "program_id" in kernel.fn.__code__.co_names
    }
    assert {(name, target) for name, target, *_ in rows} == {(name, f"sm_{to}") for name in launched for to in TARGETS}
    assert max(int(row[3]) for row in rows) <= SM120_SHARED_BYTES
    record_property("spilled bytes", {(name, target): spilled for name, target, *_, spilled in rows if int(spilled)})
