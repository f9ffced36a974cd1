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
from draftwood.messages import Masks, RequestView, TokenScore
from draftwood.models.layers import VocabularyTable
from draftwood.tree import TokenTree


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each node. A part that no request uses is `None`, and then costs nothing."""

    draw: Draw
    edits: Edits | None
    filtered: tuple[Tensor, Filters] | None  # Nodes, and their filters.
    scored: tuple[Tensor, Mapping[int, int]] | None  # Nodes that report logprobs, and `Scores.wanted`.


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

    def prepare(self, rows: Sequence[tuple[RequestView, TokenTree]]) -> SamplingBatch:
        device = self._kernels.device
        nodes = [(request, tree.branches()) for request, tree in rows]
        samplings = [request.sampling for request, branches in nodes for _ in branches]
        positions = [len(request.tokens) + len(branch) for request, branches in nodes for branch in branches]
        filtered = {node: s for node, s in enumerate(samplings) if s.filters}
        scored = {node: s.top_logprobs for node, s in enumerate(samplings) if s.top_logprobs is not None}
        return SamplingBatch(
            build_draw(samplings, positions, device),
            build_edits(nodes, self._head.tokens, device),
            (upload([*filtered], np.int64, device), build_filters([*filtered.values()], device)) if filtered else None,
            (upload([*scored], np.int64, device), scored) if scored else None,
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
        shard = self._head.tokens
        raw = self._head.gather(logits[batch.scored[0]]) if batch.scored else None
        if batch.edits:
            batch.edits.apply(logits)
        if masks:
            self._kernels.mask(logits, masks, shard.start)
        if batch.filtered:  # Their thresholds depend on the whole vocabulary.
            nodes, filters = batch.filtered
            logits[nodes] = self._kernels.truncate(self._head.gather(logits[nodes]), filters)[:, shard]
        scores, tokens, _ = self._kernels.top_scores(logits, batch.draw, shard.start, 1)
        tokens = self._agree(scores, tokens)
        if raw is None or batch.scored is None:
            return tokens, None
        nodes, wanted = batch.scored
        logprobs = raw.log_softmax(dim=1)
        top, top_tokens = logprobs.topk(min(max(wanted.values()), logprobs.shape[1]), dim=1)
        return tokens, Scores(wanted, logprobs.gather(1, tokens[nodes, None].long())[:, 0], top, top_tokens)

    def _agree(self, scores: Tensor, tokens: Tensor) -> Tensor:
        """The best of each rank's best [nodes, 1]. All ranks decide from the same gathered bits, so none can differ."""
        if self._group.size == 1:
            return tokens[:, 0]
        offers = self._group.all_gather(torch.cat([scores.view(torch.int32), tokens], dim=1))  # [ranks, nodes, 2]
        winners = offers[..., 0].view(torch.float32).argmax(dim=0, keepdim=True)
        return offers[..., 1].gather(0, winners)[0]
