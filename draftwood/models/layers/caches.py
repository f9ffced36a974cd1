"""What a layer remembers between passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.core.messages.lifecycle import CacheCosts
from draftwood.kernels.interface import DeltaRule, DeltaStates, Kernels, KeyValues, LatentRule, Norm
from draftwood.kernels.layout import Batch


@dataclass(frozen=True, slots=True)
class StateMoves:
    """Each state in `sources`, moved on along its path, goes to its place in `destinations`."""

    sources: Tensor  # [moves] int32
    destinations: Tensor  # [moves] int32
    paths: Tensor  # [moves, depth] int32 scratch slots, padded with -1


@dataclass(frozen=True, slots=True)
class AcceptedPaths:
    """The accepted nodes below the roots, row by row and in order of depth."""

    sources: Tensor  # [nodes] int32, the scratch slot that each was verified in
    destinations: Tensor  # [nodes] int32, the slot of its position in its request's pages
    states: Sequence[StateMoves] = ()  # For recurrent caches, in turn: to their snapshots, and along the same paths.


class LayerCache:
    """Verify a tree, then commit a path.

    Each kind has a `verify` method for its own layer's inputs. That makes a row's tokens up to the root permanent,
    and holds the nodes below the root aside by scratch slot. Whatever is not committed is forgotten by the next step.
    """

    costs: CacheCosts

    def allocate(self, num_pages: int, num_nodes: int, num_states: int = 0) -> None:
        """The scratch slots follow the last page."""
        raise NotImplementedError

    def commit(self, paths: AcceptedPaths) -> None:
        raise NotImplementedError

    def restore(self, sources: Tensor, destinations: Tensor) -> None:
        """Start requests from snapshots. Pages need nothing like it, since they are shared as they are."""


def total_costs(caches: Sequence[LayerCache]) -> CacheCosts:
    return CacheCosts.total(cache.costs for cache in caches)


class AttentionCache(LayerCache):
    """Paged keys and values. Nodes are held aside in scratch slots."""

    entries: KeyValues

    def __init__(self, kernels: Kernels, heads: int, head_dim: int, fp8_scales: tuple[float, float] | None) -> None:
        self._kernels, self._form = kernels, (heads, head_dim, fp8_scales)
        size = kernels.cache_bytes_per_token(heads, head_dim, fp8_scales is not None)
        self.costs = CacheCosts(size, size, 0)

    def allocate(self, num_pages: int, num_nodes: int, num_states: int = 0) -> None:
        self.entries = self._kernels.new_cache(num_pages + pages_for(num_nodes), *self._form)

    def verify(
        self, batch: Batch, qkv: Tensor, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None, *, gated: bool = False
    ) -> Tensor:
        attend = self._kernels.attend_gated if gated else self._kernels.attend
        return attend(qkv, self.entries, batch, rotary, qk_norms)

    def store(self, batch: Batch, kv: Tensor, rotary: Tensor, k_norm: Norm | None) -> None:
        self._kernels.store(kv, self.entries, batch, rotary, k_norm)

    def commit(self, paths: AcceptedPaths) -> None:
        self._kernels.move(self.entries, paths.sources, paths.destinations)


class LatentCache(LayerCache):
    """One entry a token for all heads: its latent, then its rotated key. Every rank has a copy."""

    entries: Tensor

    def __init__(self, kernels: Kernels, rule: LatentRule, width: int, fp8: bool) -> None:
        self._kernels, self._rule, self._width = kernels, rule, width
        self._dtype = torch.float8_e4m3fn if fp8 else kernels.cache_dtype
        self.costs = CacheCosts(width * self._dtype.itemsize, width * self._dtype.itemsize, 0)

    def allocate(self, num_pages: int, num_nodes: int, num_states: int = 0) -> None:
        self.entries = self._kernels.zeros((num_pages * PAGE_SIZE + num_nodes, self._width), self._dtype)

    def store(self, batch: Batch, entries: Tensor, rotary: Tensor) -> None:
        self._kernels.store_latents(entries, self._rule, self.entries, batch, rotary)

    def verify(self, batch: Batch, queries: Tensor, entries: Tensor, rotary: Tensor) -> Tensor:
        return self._kernels.attend_latents(queries, entries, self._rule, self.entries, batch, rotary)

    def commit(self, paths: AcceptedPaths) -> None:
        self._kernels.move_latents(self.entries, paths.sources, paths.destinations)


class DeltaCache(LayerCache):
    """A state for each running request and each snapshot. State 0 stays blank, for the start of a text."""

    states: DeltaStates

    def __init__(self, kernels: Kernels, rule: DeltaRule) -> None:
        self._kernels, self._rule = kernels, rule
        wide, narrow = torch.float32, kernels.activation_dtype
        self._of_state = [
            ((rule.value_heads, rule.key_dim, rule.value_dim), wide),
            ((len(rule.convolution) - 1, rule.channels), narrow),
        ]
        self._of_node = [
            ((rule.channels,), narrow),
            ((rule.key_heads, rule.key_dim), wide),
            ((rule.value_heads, rule.value_dim), wide),
            ((rule.value_heads,), wide),
        ]
        sizes = (sum(torch.Size(s).numel() * t.itemsize for s, t in parts) for parts in (self._of_node, self._of_state))
        self.costs = CacheCosts(0, *sizes)

    def allocate(self, num_pages: int, num_nodes: int, num_states: int = 0) -> None:
        matrices, inputs = (self._kernels.zeros((num_states, *shape), dtype) for shape, dtype in self._of_state)
        nodes = (self._kernels.zeros((max(num_nodes, 1), *shape), dtype) for shape, dtype in self._of_node)
        blank = DeltaStates(matrices, inputs, num_pages * PAGE_SIZE, *nodes)
        self.states = self._kernels.settle_states(blank, self._rule)

    def verify(self, batch: Batch, x: Tensor) -> Tensor:
        return self._kernels.delta_net(x, self._rule, self.states, batch)

    def commit(self, paths: AcceptedPaths) -> None:
        for moves in paths.states:
            self._kernels.advance_states(self.states, moves.sources, moves.destinations, moves.paths)

    def restore(self, sources: Tensor, destinations: Tensor) -> None:
        for tensor in self.states.matrices, self.states.inputs:
            tensor[destinations] = tensor[sources]
