"""The calls into `delta_net.c`. It lays out each head's state in its own way, and a node's decay is a factor."""

import ctypes
from ctypes import addressof, c_int, c_void_p

import torch
from torch import Tensor

from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch


class _States(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("matrices", "inputs")),
        *((name, c_void_p) for name in ("node_inputs", "node_keys", "node_updates", "node_decays")),
        *((name, c_int) for name in ("key_heads", "key_dim", "value_heads", "value_dim", "recent", "first_slot")),
    )


class _Pass(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("convolution", "decay_rates", "decay_bias", "x", "out")),
        *((name, c_void_p) for name in ("row_starts", "states", "counts", "snapshots", "slots", "paths")),
        *((name, c_int) for name in ("x_stride", "rows", "depth")),
    )


def verify(library: ctypes.CDLL, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
    """See `Kernels.delta_net`."""
    assert batch.recurrence and x.dtype is torch.float32 and x.stride(1) == 1
    rows, (tokens, depth) = batch.recurrence, batch.paths.shape
    out = torch.empty(tokens, rule.value_heads, rule.value_dim, dtype=torch.float32)
    held = _describe(states)
    given = _Pass(
        *_addresses(torch.float32, rule.convolution, rule.decay_rates, rule.decay_bias),
        x.data_ptr(),
        out.data_ptr(),
        *_addresses(torch.int32, batch.row_starts, rows.states, rows.counts, rows.snapshots, batch.slots, batch.paths),
        x.stride(0),
        rows.states.shape[0],
        depth,
    )
    library.delta_net(addressof(held), addressof(given))
    return out


def commit(library: ctypes.CDLL, states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
    """See `Kernels.advance_states`."""
    held = _describe(states)
    library.advance_states(addressof(held), *_addresses(torch.int32, sources, destinations, paths), *paths.shape)


def _describe(states: DeltaStates) -> _States:
    nodes = states.node_inputs, states.node_keys, states.node_updates, states.node_decays
    (_, key_heads, key_dim), (_, value_heads, value_dim) = states.node_keys.shape, states.node_updates.shape
    addresses = _addresses(torch.float32, states.matrices, states.inputs, *nodes)
    return _States(*addresses, key_heads, key_dim, value_heads, value_dim, states.inputs.shape[1], states.first_slot)


def _addresses(dtype: torch.dtype, *tensors: Tensor) -> list[int]:
    assert all(tensor.dtype is dtype and tensor.is_contiguous() for tensor in tensors)
    return [tensor.data_ptr() for tensor in tensors]
