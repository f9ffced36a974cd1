"""A target and a draft model whose graphs only take time, on devices that run behind the host."""

import functools
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from draftwood.core.messages.lifecycle import CacheCosts
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.eagle.features import FeatureDrafter
from draftwood.kernels.graphs import Graph, Graphs
from draftwood.models.base import Architecture
from draftwood.models.layers.caches import LayerCache
from draftwood.workers.target.device_state import REJECTED
from tests.support.asynchronous import Timeline

PASS_SECONDS, DRAFT_SECONDS = 0.01, 0.002
TOKEN = 260  # The target draws it wherever it may, and otherwise a lower one.
WIDTH = 8  # Of the hidden states. The real ones go from GPU to GPU, and cost the host nothing by their size.


class _NoCache(LayerCache):
    def __init__(self, is_recurrent):
        self.costs = CacheCosts(1, 1, int(is_recurrent))

    def allocate(self, *_):
        pass

    commit = allocate


def _replay_through(launch):
    """`launch` takes a graph's key, the graph and its inputs, once those are staged."""

    def replay(graphs, key, arrays):
        buffers, graph = graphs.captured[key]
        if arrays:
            buffers.fill(arrays)
        return launch(key, graph, arrays)

    Graphs.replay = replay


@dataclass(frozen=True, kw_only=True)
class AbsentTarget(Architecture):
    """It logs how long its device was idle before each pass."""

    log: Path

    def build(self, loader):
        device, log, latest = Timeline(loader.kernels), self.log.open("a", buffering=1), []
        loader.kernels.captures, loader.kernels.graph_nodes = True, 64

        def launch(key, graph, arrays):
            if key[0] == "forward":
                idle, latest[:] = device.occupy(PASS_SECONDS), [graph]
                if loader.group.rank == 0 and not key[2]:
                    print(idle, file=log)
            elif "mask_choices" in arrays:  # What a grammar allows takes the real kernels, which run during the pass.
                for each in *latest, graph:
                    each.replay()
                latest.clear()  # The next pass may run outside the graphs.
            elif key[0] == "sample":
                is_accepted = ((arrays["branches"] == TOKEN) | (arrays["branches"] < 0)).all(axis=1)
                graph.outputs[0].numpy()[: len(is_accepted)] = np.where(is_accepted, TOKEN, REJECTED)
            return graph.outputs

        def forward(batch, taps):
            logits = torch.zeros(len(batch.outputs), TOKEN + 1)
            logits[:, TOKEN] = 1e4
            return logits, torch.zeros(len(batch.tokens), len(taps), WIDTH) if taps else None

        _replay_through(launch)
        head = SimpleNamespace(vocab_size=self.vocab_size, tokens=slice(0, TOKEN + 1))
        cache = _NoCache(self.is_recurrent)
        return SimpleNamespace(caches=[cache], allocate=cache.allocate, split=None, head=head, forward=forward)


@dataclass(frozen=True, kw_only=True)
class AbsentDrafter(DrafterSpec):
    """MTP's or EAGLE-3's own host code, around graphs that always give the same trees."""

    vocab_size: int

    def load(self, kernels):
        device, kernels.captures = Timeline(kernels), True

        def launch(key, *_):
            if isinstance(key, int):  # It writes cache entries.
                return []
            device.occupy(DRAFT_SECONDS)
            return self._trees(key[0])

        _replay_through(launch)
        Graph.__init__ = lambda *_: None
        model = SimpleNamespace(width=WIDTH, hidden_size=WIDTH, vocab_size=self.vocab_size, token_ids=None)
        vars(model).update(caches=[_NoCache(False)], fuse=lambda hidden: hidden[:, 0], store=lambda *_: None)
        return FeatureDrafter(self, model, SimpleNamespace(kernels=kernels, tracked=None, loaded_bytes=0))

    @functools.cache  # noqa: B019  (A process has one.)
    def _trees(self, rows):
        """A chain of the target's token, and at each depth some wrong siblings."""
        nodes = [
            (-0.1 * level - 1.2 * rank - 0.1, TOKEN - rank, level << 20)
            for rank in range(self.width**2 - 1)
            for level in range(self.depth)
        ]
        return [torch.tensor(field).repeat(rows, 1) for field in zip(*sorted(nodes, reverse=True), strict=True)]
