"""Gated DeltaNet in Triton. `reference/delta_net.py` has the mathematics."""

from draftwood.kernels.cuda.delta_net.passes import verify
from draftwood.kernels.cuda.delta_net.recurrent import MAX_NODES, commit

__all__ = ["MAX_NODES", "commit", "verify"]
