"""What a layer remembers between passes."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from draftwood.kernels.layout import Batch
from draftwood.kernels.reference import Kernels, KeyValues, Norm


@dataclass(frozen=True, slots=True)
class AcceptedPaths:
    """The accepted nodes below the roots, row by row and in order of depth."""

    sources: Tensor  # [nodes] int32, the scratch slot that each was verified in
    destinations: Tensor  # [nodes] int32, the slot of its position in its request's pages


class LayerCache(Protocol):
    """Verify a tree, then commit a path.

    Each kind has a `verify` method for its own layer's inputs. That makes a row's tokens up to the root permanent,
    and holds the nodes below the root aside by scratch slot. Whatever is not committed is forgotten by the next step.
    """

    bytes_per_token: int

    def allocate(self, num_pages: int) -> None: ...

    def commit(self, paths: AcceptedPaths) -> None: ...


class AttentionCache:
    """Paged keys and values. Nodes are held aside in scratch slots."""

    _entries: KeyValues

    def __init__(self, kernels: Kernels, heads: int, head_dim: int) -> None:
        self._kernels, self._heads, self._head_dim = kernels, heads, head_dim
        self.bytes_per_token = kernels.cache_bytes_per_token(heads, head_dim)

    def allocate(self, num_pages: int) -> None:
        self._entries = self._kernels.new_cache(num_pages, self._heads, self._head_dim)

    def verify(self, batch: Batch, qkv: Tensor, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None) -> Tensor:
        return self._kernels.attend(qkv, self._entries, batch, rotary, qk_norms)

    def store(self, batch: Batch, kv: Tensor, rotary: Tensor, k_norm: Norm | None) -> None:
        self._kernels.store(kv, self._entries, batch, rotary, k_norm)

    def commit(self, paths: AcceptedPaths) -> None:
        self._kernels.move(self._entries, paths.sources, paths.destinations)
