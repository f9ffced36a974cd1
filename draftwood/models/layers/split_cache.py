"""A latent cache that is split along the sequence, so that the ranks hold one copy of it between them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.interface import Kernels, LatentRule
from draftwood.kernels.layout import Batch
from draftwood.models.layers.caches import AcceptedPaths, LatentCache
from draftwood.models.layers.sequence_split import Run, SequenceSplit


class SplitLatentCache(LatentCache):
    """It takes the same batches as a whole copy, and gives the same results. Its `costs` are for this rank's pages."""

    def __init__(self, kernels: Kernels, rule: LatentRule, width: int, fp8: bool, split: SequenceSplit) -> None:
        super().__init__(kernels, rule, width, fp8)
        self._split = split

    def allocate(self, num_pages: int, num_nodes: int, num_states: int = 0) -> None:
        """After the split has been resized. One more slot stands for those of the other ranks."""
        super().allocate(self._split.own_pages, num_nodes + 1)

    def store(self, batch: Batch, entries: Tensor, rotary: Tensor) -> None:
        for run in self._split.runs(batch):
            super().store(run.local, *run.take(entries, rotary))

    def verify(self, batch: Batch, queries: Tensor, entries: Tensor, rotary: Tensor) -> Tensor:
        outputs = [
            (self._send_pages if run.gathered else self._send_queries)(run, *run.take(queries, entries, rotary))
            for run in self._split.runs(batch)
        ]
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def commit(self, paths: AcceptedPaths) -> None:
        self._kernels.move_latents(self.entries, *self._split.moves(paths))

    def _send_queries(self, run: Run, queries: Tensor, entries: Tensor, rotary: Tensor) -> Tensor:
        """Every rank attends for all heads over its own pages, and each head's rank merges the results."""
        kernels, group = self._kernels, self._split.group
        absorbed = kernels.absorb_queries(queries, entries, self._rule, self.entries, run.local, rotary)
        if missing := self._split.most_heads - absorbed.shape[1]:
            absorbed = F.pad(absorbed, (0, 0, 0, missing))
        partials = kernels.attend_partial(group.all_gather(absorbed), self._rule, self.entries, run.local)
        return kernels.merge_partials(group.all_to_all(partials), self._rule)

    def _send_pages(self, run: Run, queries: Tensor, entries: Tensor, rotary: Tensor) -> Tensor:
        """Every rank gets a whole copy of these rows' contexts, for as long as it attends to them."""
        assert run.gathered and run.sent_pages is not None
        own = self._split.own_pages
        pages = self.entries[: own * PAGE_SIZE].view(torch.uint8).view(own, -1)  # Collectives take no FP8.
        copy = self._split.group.all_gather(pages.index_select(0, run.sent_pages))
        copy = copy.contiguous().view(self._dtype).view(-1, self._width)
        super().store(run.local, entries, rotary)
        return self._kernels.attend_latents(queries, entries, self._rule, copy, run.gathered, rotary)
