"""DDTree for a batch, in tensors of fixed shapes. Each depth has one distribution, so a beam search is exact."""

import numpy as np
import torch
from torch import Tensor

from draftwood.drafters.trees.growth import Level, best_nodes
from draftwood.kernels.layout import upload


class Beams:
    def __init__(self) -> None:
        self._pairs: dict[tuple[int, int, int], Tensor] = {}

    def best_tree(self, tokens: Tensor, logs: Tensor, count: int) -> list[Tensor]:
        """As `best_nodes`, from each depth's best tokens and their log probabilities [rows, depth, k]."""
        levels = [Level(tokens[:, 0], logs[:, 0], torch.zeros_like(tokens[:, 0], dtype=torch.int64))]
        for depth in range(1, min(logs.shape[1], count)):
            beam = levels[-1].logs
            parents, ranks = self._pairs_within(beam.shape[1], logs.shape[2], count - depth, logs.device)
            sums = beam.index_select(1, parents) + logs[:, depth].index_select(1, ranks)
            best, picks = sums.topk(min(count - depth, len(ranks)))
            levels.append(Level(tokens[:, depth].gather(1, ranks[picks]), best, parents[picks]))
        return best_nodes(levels, count)

    def _pairs_within(self, beam: int, k: int, room: int, device: torch.device) -> Tensor:
        """The paths and ranks that can be among the best `room`. The i-th with the r-th is no better than i * r."""
        if (key := (beam, k, room)) not in self._pairs:  # Before a graph's capture, since it is run once first.
            worse = np.arange(1, beam + 1)[:, None] * np.arange(1, k + 1)
            self._pairs[key] = upload((worse <= room).nonzero(), np.int64, device)
        return self._pairs[key]
