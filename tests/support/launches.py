"""What a step asks of a GPU, seen without one: launches, collectives, and each Triton kernel compiled."""

import contextlib
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Admission, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.cuda import launching
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.group import LoneRank
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from draftwood.workers.target.graph_runner import GraphRunner, Limits
from tests.support.models.full_size import KIMI, QWEN

ROOT = Path(__file__).parents[2]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BIG = {"Qwen3.5": QWEN, "Kimi": KIMI}
TARGETS = (90, 100, 120)
SM120_SHARED_BYTES = 101_376


class Trace(TorchDispatchMode):
    """Each call as its name, arguments and results. Triton's are recorded and not run."""

    def __init__(self):
        super().__init__()
        self.calls, self._patch = [], mock.patch.object(launching, "_run", self._launch)

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.calls.append((function, tree_leaves([arguments, keywords]), tree_leaves(result)))
        return result

    def _launch(self, kernel, grid, arguments, constants):
        self.calls.append((kernel, [*arguments, grid, constants], []))

    def triton(self):
        return [(kernel, given[:-2], given[-1]) for kernel, given, _ in self.calls if hasattr(kernel, "fn")]

    def launches(self):
        """Views and empty tensors launch nothing. Any other torch operation counts as one launch."""
        idle = re.compile(r"aten\.(new_)?empty|_unsafe_view|lift_fresh")
        return [f for f, _, _ in self.calls if not (getattr(f, "is_view", False) or idle.search(str(f)))]


class Recording(LoneRank):
    def __init__(self, rank, size):
        super().__init__(rank, size)
        self.calls = []

    def all_reduce(self, tensor):
        self.calls.append(("all_reduce", tensor.shape, tensor.dtype))
        return tensor

    def all_gather(self, tensor):
        self.calls.append(("all_gather", tensor.shape, tensor.dtype))
        return super().all_gather(tensor)


def full_size(name, layers=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "config.json").write_text(json.dumps(BIG[name]))
        spec = ModelSpec.read(Checkpoint.locate(str(path)), "auto", "hollow")
    return replace(spec, architecture=replace(spec.architecture, num_layers=layers or spec.architecture.num_layers))


def graph_runner(spec, device, group, *, rows, tree_size, pages=4, depth=6, fp8=False, sizes=None, prompt=0, taps=()):
    """With `sizes`, it has only those buckets."""
    kernels = TritonKernels(torch.device(device), spec.dtype)
    kernels.captures, is_recurrent = True, spec.architecture.is_recurrent
    model, _ = spec.load(kernels, group, fp8)
    limits = Limits(rows=rows, tree_size=tree_size, depth=depth, prompt_tokens=prompt)
    requests, size = RequestTable(rows, 16 * pages), Allocate(rows * pages, (2 * rows + 1) * is_recurrent)
    with mock.patch("draftwood.kernels.graphs._SIZES", tuple(sizes)) if sizes else contextlib.nullcontext():
        return GraphRunner(model, kernels, group, requests, size, rows * tree_size, taps, limits), model


def graphs_of(runner, size):
    return [runner.graphs.captured[key][1] for key in (("forward", size, False), ("sample", size), ("commit", size))]


def decoding(lengths, pages=4, recurrent=False):
    """A plan that admits requests, each at its newest token."""
    rows = tuple(Row(n, 0, tuple(range(n * pages, (n + 1) * pages)), depth=6) for n in range(len(lengths)))
    admissions = tuple(
        Admission(
            n, (7,) * length, 1, 16 * pages, Sampling(n, 0.7 * n), length - 1, (n + 1, n + 1) if recurrent else None
        )
        for n, length in enumerate(lengths)
    )
    return StepPlan(0, 0, rows, admissions)


def name_of(kernel):
    return f"{kernel.fn.__module__.removeprefix('draftwood.kernels.cuda.')}.{kernel.fn.__name__}"


def specializations(trace):
    """The distinct Triton launches, each as what `compile_for` takes."""
    from triton.runtime.jit import mangle_type

    found = {}
    for kernel, arguments, constants in trace.triton():
        options = {name: value for name, value in constants.items() if name.startswith(("num_", "maxnreg"))}
        fixed, types, hints = {name: constants[name] for name in constants.keys() - options}, {}, {}
        for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
            is_number = isinstance(value, int) and not parameter.do_not_specialize
            if value is None or (is_number and value == 1):
                fixed[parameter.name] = value
                continue
            types[parameter.name] = "i32" if isinstance(value, int) else mangle_type(value)
            if (
                value.storage_offset() * value.itemsize % 16 == 0
                if torch.is_tensor(value)
                else is_number and value % 16 == 0
            ):
                hints[index,] = [["tt.divisibility", 16]]
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        found[name_of(kernel), str(signature), str(sorted(fixed.items()))] = kernel, signature, fixed, hints, options
    return list(found.values())


def compile_for(target, kernel, signature, fixed, hints, options):
    """Shared bytes, registers, and bytes spilled. The process must not have TRITON_INTERPRET set."""
    import triton
    from triton.backends.compiler import GPUTarget

    source = triton.compiler.ASTSource(kernel, signature, fixed, hints)
    compiled = triton.compile(
        source, target=GPUTarget("cuda", target, 32), options=options | {"enable_fp_fusion": True}
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return compiled.metadata.shared, *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
