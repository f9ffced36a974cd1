"""Picks the fastest back end that works on this device."""

import functools
import types

import torch

from draftwood.errors import ConfigError
from draftwood.kernels.check import TRIALS, disagreements
from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.reference import Kernels

Choice = tuple[Kernels, str | None]  # With a warning if they are not the best that the device could have had.


def choose_kernels(
    device: torch.device, dtype: torch.dtype, threads: int, backend: str, graphs: bool = False
) -> Choice:
    if backend == "triton" or (backend == "auto" and device.type == "cuda"):
        return _on_triton(device, dtype, backend, graphs)
    return _on_cpu(dtype, threads, backend) if device.type == "cpu" else (Kernels(device, dtype), None)


def _on_cpu(dtype: torch.dtype, threads: int, backend: str) -> Choice:
    chosen = Kernels(torch.device("cpu"), dtype)
    targets = [] if backend == "reference" else library.supported_targets()
    reason = None if targets or backend == "reference" else "they need Linux on an x86-64 processor with AVX2"
    for target in targets:
        try:
            kernels = CpuKernels(target, dtype, threads)
        except library.UnavailableError as error:
            reason = str(error)
            continue
        if wrong := disagreements(kernels):
            reason = f"the {target} build disagrees with the reference in {', '.join(wrong)}; please report this"
            continue
        chosen = kernels
        break
    # Beside the tuned kernels torch only does small things, for which its own threads would just be in the way.
    torch.set_num_threads(1 if isinstance(chosen, CpuKernels) else threads)
    return chosen, reason and f"Using the slower {chosen.name} kernels in place of the tuned ones, because {reason}."


def _on_triton(device: torch.device, dtype: torch.dtype, backend: str, graphs: bool) -> Choice:
    try:
        from draftwood.kernels.cuda.kernels import TritonKernels
        from draftwood.kernels.cuda.launching import IS_INTERPRETED
    except ImportError as error:
        return Kernels(device, dtype), f"Using the slower reference kernels, because Triton is missing ({error})."
    if device.type == "cpu" and not IS_INTERPRETED:
        raise ConfigError("--kernel-backend triton needs a GPU, or TRITON_INTERPRET=1 for Triton's slow interpreter.")
    kernels, wrong = TritonKernels(device, dtype, borrows=backend == "auto"), _faults_of_triton(device, dtype)
    for operation in (operation for trial in wrong for operation in TRIALS[trial][1]):
        setattr(kernels, operation, types.MethodType(getattr(Kernels, operation), kernels))
    kernels.captures = graphs and not wrong  # The reference takes no padding.
    problem = f"Triton's kernels for {', '.join(wrong)} fail their check here, so those run as plain torch"
    return kernels, f"{problem}, without CUDA graphs. Please report what `draftwood doctor` prints." if wrong else None


@functools.cache
def _faults_of_triton(device: torch.device, dtype: torch.dtype) -> list[str]:
    from draftwood.kernels.cuda.kernels import TritonKernels

    return disagreements(TritonKernels(device, dtype, borrows=False))
