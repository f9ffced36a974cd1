"""How DSpark and DFlash2 change a depth's logits for the token above. Each node then has children of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftwood.drafters.dflash.format import MarkovShape, SelectorShape
from draftwood.drafters.light.head import Head
from draftwood.models.layers.linear import ColumnLinear, Loader
from draftwood.models.loading.weights import ALL

# From a level and the tokens [rows * nodes] above it, to the logits [rows * nodes, columns] that follow each.
Following = Callable[[int, Tensor], Tensor]
TokensOf = Callable[[Tensor], Tensor]  # See `Ranker.tokens_of`.


class MarkovHead:
    """DSpark's: a bias of low rank for each pair of tokens. Its second factor is cut down with the head."""

    def __init__(self, loader: Loader, shape: MarkovShape, head: Head, vocab_size: int, hidden: int) -> None:
        self._kernels, self._head = loader.kernels, head
        self._table = loader.table(loader.weights.read("markov_head.markov_w1.weight", [vocab_size, shape.rank]))
        gate = [("markov_head.gate_proj", shape.rank, ALL)]
        self._gate = ColumnLinear(loader, gate, hidden + shape.rank, None, bias=True) if shape.gated else None

    def following(self, logits: Tensor, hidden: Tensor, tokens_of: TokensOf) -> Following:
        """For a block's logits [rows, depth, columns] and its normalized hidden states [rows, depth, width]."""

        def after(level: int, tokens: Tensor) -> Tensor:
            x = self._kernels.embed(tokens, self._table, 0)
            if self._gate:
                own = hidden[:, level].repeat_interleave(len(x) // len(hidden), dim=0)
                x = x * self._gate(torch.cat([own, x], dim=1)).sigmoid()
            return (self._head.bias(x).unflatten(0, (len(logits), -1)) + logits[:, level, None]).flatten(0, 1)

        return after


class CandidateSelector:
    """DFlash2's: it scores each depth's few likeliest tokens again.

    They share out only the probability that they had, and the other tokens keep theirs. So scores stay comparable
    between nodes, and a grammar still finds a legal token that is not among the few.
    """

    def __init__(self, loader: Loader, shape: SelectorShape, vocab_size: int, hidden: int) -> None:
        def codebook(name: str) -> Tensor:
            name = f"candidate_selector.{name}_codebook"  # Published files leave out ".weight".
            return loader.weights.read(name + ".weight" * (not loader.weights.has(name)), [vocab_size, shape.rank])

        self._kernels, self._count = loader.kernels, shape.candidates
        self._predecessors, self._successors = (loader.table(codebook(name)) for name in ("predecessor", "successor"))
        self._projection = ColumnLinear(
            loader, [("candidate_selector.hidden_projection", shape.rank, ALL)], hidden, None
        )

    def following(self, logits: Tensor, hidden: Tensor, tokens_of: TokensOf) -> Following:
        """As `MarkovHead.following`."""
        rows, depth, _ = logits.shape
        best, columns = logits.topk(min(self._count, logits.shape[2]))  # [rows, depth, k]
        successors = self._kernels.embed(tokens_of(columns.flatten()).int(), self._successors, 0)
        contexts = self._projection(hidden.flatten(0, 1)).view(rows, depth, 1, -1)
        keys = successors.view(*best.shape, -1).float() * contexts  # [rows, depth, k, rank]
        totals = best.logsumexp(dim=2, keepdim=True)

        def after(level: int, tokens: Tensor) -> Tensor:
            above = self._kernels.embed(tokens, self._predecessors, 0).float().unflatten(0, (rows, -1))
            scores = (best[:, level, None] + above @ keys[:, level].mT).log_softmax(dim=2) + totals[:, level, None]
            whole = logits[:, level, None].expand(-1, above.shape[1], -1)
            return whole.scatter(2, columns[:, level, None].expand_as(scores), scores).flatten(0, 1)

        return after
