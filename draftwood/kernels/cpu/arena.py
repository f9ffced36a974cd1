"""The memory of packed weights."""

import contextlib
import mmap

import torch
from torch import Tensor

_BYTES = 256 << 20


class Arena:
    """Weights lie in the order of use, on huge pages, so a pass is one long stream."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        """Zeroed bytes."""
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, _BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # The kernel may be built without them.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(memory, dtype=torch.uint8)
        block, self._rest = self._rest[:size], self._rest[-(-size // 64) * 64 :]
        return block
