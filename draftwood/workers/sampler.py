"""Draws the target's token at every tree node, once for the whole group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftwood.kernels.draws import build_draw, build_filters
from draftwood.kernels.edits import Edits, build_edits
from draftwood.kernels.group import Group
from draftwood.kernels.layout import upload
from draftwood.kernels.reference import Draw, Filters, Kernels, TokenMasks
from draftwood.messages import NO_TOKEN, Masks, RequestView, TokenScore
from draftwood.models.layers import VocabularyTable
from draftwood.tree import TokenTree


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each node. A part that no request uses is `None`, and then costs nothing."""

    draw: Draw
    edits: Edits | None
    filtered: tuple[Tensor, Filters] | None  # Nodes, and their filters.
    scored: tuple[Tensor, Mapping[int, int]] | None  # Nodes that report logprobs, and `Scores.wanted`.
    top_k: int  # The most tokens that a filtered node can keep, or 0 if that has no bound.


@dataclass(frozen=True, slots=True)
class Scores:
    """Log probabilities at the scored nodes."""

    wanted: Mapping[int, int]  # Node -> how many alternatives its request reports.
    chosen: Tensor  # [scored]
    top: Tensor  # [scored, alternatives]
    top_tokens: Tensor  # [scored, alternatives]

    def read(self) -> dict[int, TokenScore]:
        rows = zip(self.wanted.items(), self.chosen.tolist(), self.top_tokens.tolist(), self.top.tolist(), strict=True)
        return {node: TokenScore(p, tuple(tokens[:k]), tuple(top[:k])) for (node, k), p, tokens, top in rows}


class Sampler:
    def __init__(self, kernels: Kernels, group: Group, head: VocabularyTable) -> None:
        self._kernels, self._group, self._head = kernels, group, head

    def prepare(self, rows: Sequence[tuple[RequestView, TokenTree]], draw_device: torch.device) -> SamplingBatch:
        device = self._kernels.device
        nodes = [(request, tree.branches()) for request, tree in rows]
        samplings = [request.sampling for request, branches in nodes for _ in branches]
        positions = [len(request.tokens) + len(branch) for request, branches in nodes for branch in branches]
        filtered = {node: s for node, s in enumerate(samplings) if s.filters}
        scored = {node: s.top_logprobs for node, s in enumerate(samplings) if s.top_logprobs is not None}
        return SamplingBatch(
            build_draw(samplings, positions, draw_device),
            build_edits(nodes, self._head.tokens, device),
            (upload([*filtered], np.int64, device), build_filters([*filtered.values()], device)) if filtered else None,
            (upload([*scored], np.int64, device), scored) if scored else None,
            max((s.top_k for s in filtered.values()), default=0) * all(s.top_k for s in filtered.values()),
        )

    def upload_masks(self, masks: Masks) -> TokenMasks | None:
        if not masks.table:
            return None
        device, table = self._kernels.device, np.frombuffer(bytearray().join(masks.table), np.uint8)
        return TokenMasks(
            upload(table.reshape(len(masks.table), -1), np.uint8, device), upload(masks.choices, np.int32, device)
        )

    def sample(
        self, logits: Tensor, batch: SamplingBatch, masks: TokenMasks | None = None
    ) -> tuple[Tensor, Scores | None]:
        """The int32 token that follows each node, from this rank's logits [nodes, its tokens], which it overwrites."""
        raw = self.adjust(logits, batch, masks)
        tokens = self.choose(logits, batch.draw, masks)
        return tokens, self.score(raw, tokens, batch)

    def adjust(self, logits: Tensor, batch: SamplingBatch, masks: TokenMasks | None) -> Tensor | None:
        """Apply what only some requests have. Returns the whole rows of the scored nodes as they were."""
        raw = self._head.gather(logits[batch.scored[0]]) if batch.scored else None
        if batch.edits:
            batch.edits.apply(logits)
        if batch.filtered:
            broken = _is_broken(logits)  # Masks and filters would hide it from `choose`.
            if masks:
                self._kernels.mask(logits, masks, self._head.tokens.start)
            nodes, filters = batch.filtered
            logits[nodes] = self._filter(logits[nodes], filters, batch.top_k)
            logits[:, :1].masked_fill_(broken, torch.nan)
        return raw

    def choose(self, logits: Tensor, draw: Draw, masks: TokenMasks | None) -> Tensor:
        broken = _is_broken(logits)
        scores, tokens = self._kernels.choose(logits, draw, masks, self._head.tokens.start)
        tokens = tokens.masked_fill(broken, NO_TOKEN)
        return self._agree(scores.masked_fill(broken, torch.inf), tokens) if self._group.size > 1 else tokens[:, 0]

    def score(self, raw: Tensor | None, tokens: Tensor, batch: SamplingBatch) -> Scores | None:
        if raw is None or batch.scored is None:
            return None
        nodes, wanted = batch.scored
        logprobs = raw.log_softmax(dim=1)
        top, top_tokens = logprobs.topk(min(max(wanted.values()), logprobs.shape[1]), dim=1)
        return Scores(wanted, logprobs.gather(1, tokens[nodes, None].long().clamp(min=0))[:, 0], top, top_tokens)

    def _filter(self, logits: Tensor, filters: Filters, top_k: int) -> Tensor:
        """Thresholds depend on the whole vocabulary. Top-k comes first, so with it each rank's best few will do."""
        group = self._group
        if not (group.size > 1 and 0 < top_k <= self._head.narrowest):
            return self._kernels.truncate(self._head.gather(logits), filters)[:, self._head.tokens]
        best, columns = (each[:, :top_k] for each in logits.sort(dim=1, descending=True, stable=True))
        offers = (
            group.all_gather(best.contiguous()).transpose(0, 1).flatten(1)
        )  # Equal logits stay in order of token id.
        kept = self._kernels.truncate(offers.contiguous(), filters)[:, group.rank * top_k : (group.rank + 1) * top_k]
        return torch.full_like(logits, -torch.inf).scatter_(1, columns, kept)

    def _agree(self, scores: Tensor, tokens: Tensor) -> Tensor:
        """The best of each rank's best [nodes, 1]. All ranks decide from the same gathered bits, so none can differ."""
        offers = self._group.all_gather(torch.cat([scores.view(torch.int32), tokens], dim=1))  # [ranks, nodes, 2]
        winners = offers[..., 0].view(torch.float32).argmax(dim=0, keepdim=True)
        return offers[..., 1].gather(0, winners)[0]


def _is_broken(logits: Tensor) -> Tensor:
    """[nodes, 1]: whether a node's logits hold a NaN."""
    return logits.sum(dim=1, keepdim=True).isnan()
