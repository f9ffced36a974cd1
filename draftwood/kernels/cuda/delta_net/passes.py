"""Which kernels a pass takes: two launches, and two more if its long rows go in chunks."""

import functools

import torch
from torch import Tensor

from draftwood.kernels.cuda.autotune import Autotuner, Trial, random_tensor
from draftwood.kernels.cuda.delta_net.chunked import CHUNK, scan
from draftwood.kernels.cuda.delta_net.convolution import convolve
from draftwood.kernels.cuda.delta_net.recurrent import recur
from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch, RowInput, build_batch

# Each with the columns of a state in one program of its scan. Fewer make more programs, which all read the same keys.
VERSIONS = {"token by token": None, "chunks of 16 columns": 16, "chunks of 8 columns": 8}
_DEFAULT = "chunks of 8 columns"

_TRIAL_TOKENS = 500


def verify(x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch, autotuner: Autotuner) -> Tensor:
    """See `Kernels.delta_net`."""
    assert batch.recurrence
    if batch.row_bound - batch.recurrence.node_bound < CHUNK:
        return _run(x, rule, states, batch, None)
    name = f"DeltaNet's prompts, {rule.key_heads} x {rule.key_dim} keys, {rule.value_heads} x {rule.value_dim} values"
    version = autotuner.choose(name, _DEFAULT, lambda: _trial(rule, x.dtype))
    return _run(x, rule, states, batch, VERSIONS[version])


def _run(x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch, columns: int | None) -> Tensor:
    out = x.new_empty((len(x), rule.value_heads, rule.value_dim), dtype=torch.float32)
    convolved = convolve(out, x, rule, states, batch)
    if columns:
        scan(out, convolved, states, batch, columns)
    recur(out, convolved, x, states, batch, is_scanned=bool(columns))
    return out


def _trial(rule: DeltaRule, dtype: torch.dtype) -> Trial:
    """A prompt with a snapshot. Only outputs are compared, so one more token then reads each of the two states."""
    device, heads, pages = rule.convolution.device, rule.value_heads, range(_TRIAL_TOKENS)
    row = RowInput(pages, 0, [0] * _TRIAL_TOKENS, state=0, snapshots=((_TRIAL_TOKENS // 2, 1),))
    prompt = build_batch([row], [], device)
    sequel = build_batch([RowInput(pages, 0, [0], state=state) for state in (0, 1)], [], device)
    no_nodes = (
        torch.empty((1, rule.channels), dtype=dtype, device=device),
        torch.empty((1, rule.key_heads, rule.key_dim), device=device),
        torch.empty((1, heads, rule.value_dim), device=device),
        torch.empty((1, heads), device=device),
    )

    def inputs(seed: int) -> tuple[Tensor, ...]:
        return (
            random_tensor((_TRIAL_TOKENS, rule.channels + 2 * heads), seed, device, dtype),
            random_tensor((2, heads, rule.key_dim, rule.value_dim), seed, device, torch.float32),
            random_tensor((2, len(rule.convolution) - 1, rule.channels), seed, device, dtype),
        )

    def run(columns: int | None, x: Tensor, matrices: Tensor, recent: Tensor) -> Tensor:
        states = DeltaStates(matrices.clone(), recent.clone(), 0, *no_nodes)
        outputs = _run(x, rule, states, prompt, columns)
        outputs[:2] += _run(x[:2], rule, states, sequel, None)
        return outputs

    versions = {label: functools.partial(run, columns) for label, columns in VERSIONS.items()}
    return Trial(versions, inputs, sum(tensor.nbytes for tensor in inputs(0)))
