"""Which kernels a pass takes: two launches, and two more if its long rows go in chunks."""

import torch
from torch import Tensor

from draftwood.kernels.cuda.autotune import Autotuner
from draftwood.kernels.cuda.delta_net.chunked import CHUNK, scan
from draftwood.kernels.cuda.delta_net.convolution import convolve
from draftwood.kernels.cuda.delta_net.recurrent import recur
from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch


def verify(x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch, autotuner: Autotuner | None = None) -> Tensor:
    """See `Kernels.delta_net`."""
    assert batch.recurrence
    return _run(x, rule, states, batch, in_chunks=batch.row_bound - batch.recurrence.node_bound >= CHUNK)


def _run(x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch, *, in_chunks: bool) -> Tensor:
    out = x.new_empty((len(x), rule.value_heads, rule.value_dim), dtype=torch.float32)
    convolved = convolve(out, x, rule, states, batch)
    if in_chunks:
        scan(out, convolved, states, batch)
    recur(out, convolved, x, states, batch, scanned_from=CHUNK if in_chunks else len(x) + 1)
    return out
