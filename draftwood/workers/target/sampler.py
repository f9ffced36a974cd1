"""Draws the target's token at every tree node, once for the whole group."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.messages.step import NO_TOKEN, Masks
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Draw, Filters, Kernels, TokenMasks
from draftwood.kernels.layout import Arrays, stage, upload
from draftwood.kernels.reference.kernels import row_slices
from draftwood.kernels.sampling.draws import filter_arrays, filters_of
from draftwood.kernels.sampling.penalties import PenaltyState
from draftwood.models.layers.linear import VocabularyTable


class Sampler:
    """It takes this rank's logits [nodes, its tokens], and for each node its entry of `RequestTable.sampling`."""

    def __init__(self, kernels: Kernels, group: Group, head: VocabularyTable, slots: int) -> None:
        self._kernels, self._group, self._head = kernels, group, head
        self.penalties = PenaltyState(kernels, slots, head.vocab_size, np.arange(head.tokens.start, head.tokens.stop))

    def upload_masks(self, masks: Masks) -> Tensor:
        table = np.frombuffer(bytearray().join(masks.table), np.uint8)
        return upload(table.reshape(len(masks.table), -1), np.uint8, self._kernels.device)

    def adjust(self, logits: Tensor, nodes: Arrays, sampling: NDArray, mask_table: Tensor | None) -> Tensor | None:
        """Apply what only some requests have. Returns the logits of the nodes that report logprobs, as they were."""
        device, scored = self._kernels.device, (sampling["top_logprobs"] >= 0).nonzero()[0]
        raw = logits[upload(scored, np.int64, device)] if len(scored) else None
        if sampling["penalizes"].any():
            is_short = nodes["positions"] + 1 < sampling["may_end_from"]
            inputs = stage({"slots": nodes["slots"], "branches": nodes["branches"], "short": is_short}, device)
            self.penalties.apply(logits, **inputs)
        if len(filtered := sampling["filters"].nonzero()[0]):
            broken = _is_broken(logits)  # Masks and filters would hide it from `choose`.
            if mask_table is not None:
                masks = TokenMasks(mask_table, upload(nodes["mask_choices"], np.int32, device))
                self._kernels.mask(logits, masks, self._head.tokens.start)
            inputs = stage({"nodes": filtered, **filter_arrays(sampling[filtered])}, device)
            self._filter(logits, inputs["nodes"], filters_of(inputs), int(sampling["top_k"][filtered].max()))
            logits[:, :1].masked_fill_(broken, torch.nan)
        return raw

    def choose(self, logits: Tensor, draw: Draw, masks: TokenMasks | None) -> Tensor:
        """The int32 token that follows each node. It may overwrite the logits."""
        broken = _is_broken(logits)
        scores, tokens = self._kernels.choose(logits, draw, masks, self._head.tokens.start)
        if self._group.size == 1:
            return tokens.masked_fill_(broken, NO_TOKEN)[:, 0]
        # As a score, the bits of NO_TOKEN are a NaN, which `argmax` prefers to any number.
        return self._agree(torch.cat([scores.view(torch.int32), tokens], dim=1).masked_fill_(broken, NO_TOKEN))

    def score(self, raw: Tensor | None, tokens: Tensor, sampling: NDArray) -> list[Tensor]:
        """For the nodes that `adjust` kept: the logprob of the token, and the best logprobs and their tokens."""
        if raw is None:
            return []
        wanted = sampling["top_logprobs"]
        nodes = upload((wanted >= 0).nonzero()[0], np.int64, self._kernels.device)
        drawn, alternatives = tokens[nodes, None].long().clamp(min=0), min(int(wanted.max()), self._head.vocab_size)
        parts = []
        for rows in row_slices(len(raw), self._head.vocab_size):
            logprobs = self._head.gather(raw[rows]).log_softmax(dim=1)
            parts.append((logprobs.gather(1, drawn[rows])[:, 0], *logprobs.topk(alternatives, dim=1)))
        return [*map(torch.cat, zip(*parts, strict=True))]

    def _filter(self, logits: Tensor, nodes: Tensor, filters: Filters, top_k: int) -> None:
        """Thresholds depend on the whole vocabulary. Top-k comes first, so with it the others' best few will do."""
        head, ranks = self._head, self._group.size
        has_limit = ranks > 1 and top_k <= head.narrowest
        # At most so wide on any rank, since all must cut the same rows.
        width = head.vocab_size - (ranks - 1) * (head.narrowest - top_k) if has_limit else head.vocab_size
        for rows in row_slices(len(nodes), width):
            at = rows if len(nodes) == len(logits) else nodes[rows]  # A slice copies nothing.
            own = logits[at]
            rivals, start = self._among_best(own, top_k) if has_limit else (head.gather(own), head.tokens.start)
            logits[at] = self._kernels.truncate(rivals, filters[rows])[:, start : start + own.shape[1]]

    def _among_best(self, logits: Tensor, top_k: int) -> tuple[Tensor, int]:
        """This rank's logits between the k best of each other rank, and the column at which they start.

        The ranks are in order, so a tie between one of these logits and any other still goes to the lower token id.
        """
        rank, offers = self._group.rank, self._group.all_gather(logits.topk(top_k, sorted=False).values)
        return torch.cat([*offers[:rank], logits, *offers[rank + 1 :]], dim=1), rank * top_k

    def _agree(self, best: Tensor) -> Tensor:
        """The best of each rank's score and token [nodes, 2]. All decide from the same bits, so none can differ."""
        offers = self._group.all_gather(best)  # [ranks, nodes, 2]
        winners = offers[..., 0].view(torch.float32).argmax(dim=0, keepdim=True)
        return offers[..., 1].gather(0, winners)[0]


def _is_broken(logits: Tensor) -> Tensor:
    """[nodes, 1]: whether a node's logits hold a NaN."""
    return logits.sum(dim=1, keepdim=True).isnan()
