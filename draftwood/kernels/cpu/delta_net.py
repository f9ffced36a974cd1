"""The calls into `delta_net.c`. It lays out each head's state in its own way, and a node's decay is a factor."""

import ctypes
from ctypes import addressof, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.kernels.interface import DeltaRule, DeltaStates
from draftwood.kernels.layout import Batch


class _LayerStruct(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("convolution", "decay_rates", "decay_bias", "matrices", "inputs")),
        *((name, c_void_p) for name in ("node_inputs", "node_keys", "node_updates", "node_decays")),
        *((name, c_int) for name in ("key_heads", "key_dim", "value_heads", "value_dim", "recent", "first_slot")),
    )


class _BatchStruct(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("row_starts", "states", "counts", "snapshots", "slots", "paths")),
        *((name, c_int) for name in ("rows", "depth")),
    )


@dataclass(frozen=True, slots=True)
class _SettledStates(DeltaStates):
    rule: DeltaRule
    struct: _LayerStruct


def settle(states: DeltaStates, rule: DeltaRule) -> DeltaStates:
    weights, held = (rule.convolution, rule.decay_rates, rule.decay_bias), (states.matrices, states.inputs)
    nodes = states.node_inputs, states.node_keys, states.node_updates, states.node_decays
    sizes = rule.key_heads, rule.key_dim, rule.value_heads, rule.value_dim, len(rule.convolution) - 1
    struct = _LayerStruct(*_addresses(torch.float32, *weights, *held, *nodes), *sizes, states.first_slot)
    return _SettledStates(*held, states.first_slot, *nodes, rule, struct)


class DeltaNet:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._described: tuple[Batch, _BatchStruct] | None = None

    def verify(self, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
        """See `Kernels.delta_net`."""
        assert isinstance(states, _SettledStates) and states.rule is rule
        stride, step = x.stride()
        assert x.dtype is torch.float32 and step == 1
        out = torch.empty(x.shape[0], rule.value_heads, rule.value_dim, dtype=torch.float32)
        structs = addressof(states.struct), addressof(self._describe(batch))
        self._library.delta_net(*structs, out.data_ptr(), x.data_ptr(), stride)
        return out

    def commit(self, states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
        """See `Kernels.advance_states`."""
        assert isinstance(states, _SettledStates)
        moves = _addresses(torch.int32, sources, destinations, paths)
        self._library.advance_states(addressof(states.struct), *moves, *paths.shape)

    def _describe(self, batch: Batch) -> _BatchStruct:
        """The batch for C, built once for all the layers of a pass."""
        if self._described is None or self._described[0] is not batch:
            rows = batch.recurrence
            assert rows
            tensors = batch.row_starts, rows.states, rows.counts, rows.snapshots, batch.slots, batch.paths
            struct = _BatchStruct(*_addresses(torch.int32, *tensors), len(rows.states), batch.paths.shape[1])
            self._described = (batch, struct)
        return self._described[1]


def _addresses(dtype: torch.dtype, *tensors: Tensor) -> list[int]:
    assert all(tensor.dtype is dtype and tensor.is_contiguous() for tensor in tensors)
    return [tensor.data_ptr() for tensor in tensors]
