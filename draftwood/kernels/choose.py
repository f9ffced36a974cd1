"""Picks the fastest back end that works on this device."""

import torch

from draftwood.kernels.check import disagreements
from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.reference import Kernels


def choose_kernels(device: torch.device, dtype: torch.dtype, threads: int, backend: str) -> tuple[Kernels, str | None]:
    """The kernels, and a warning if they are not the best that the device could have had."""
    chosen = Kernels(device, dtype)
    if device.type != "cpu":
        return chosen, None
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
