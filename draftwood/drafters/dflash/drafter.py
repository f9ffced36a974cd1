"""DFlash: one pass over an anchor and mask tokens gives a distribution for each depth, and DDTree a tree of them.

With a transition, as in DSpark and DFlash2, the tree grows from that one pass a depth at a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.errors import ConfigError
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import Drafter
from draftwood.drafters.batches import TextFacts, entry_batch, flat_batch
from draftwood.drafters.dflash.beams import Beams
from draftwood.drafters.dflash.format import BlockMask, DFlashFormat, MarkovShape
from draftwood.drafters.dflash.layers import BlockLayer, ConvolvedLayer
from draftwood.drafters.dflash.transitions import CandidateSelector, MarkovHead
from draftwood.drafters.model_drafter import SURPLUS, TappedDrafter
from draftwood.drafters.tapped import TappedSpec, Vocabulary, key_value_linear
from draftwood.drafters.trees.growth import grow
from draftwood.drafters.trees.ranking import Search
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import Batch, Tensors, upload
from draftwood.models.layers.linear import ColumnLinear, Loader
from draftwood.models.loading.stored import unpickle

MASK_EMBEDDING = "mask_embedding.pt"


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(TappedSpec):
    """A width of 1 gives DFlash's own chain."""

    format: DFlashFormat

    def load(self, kernels: Kernels) -> Drafter:
        with self.loading(kernels) as loader:
            return DFlashDrafter(self, DFlash(self, loader), loader)


class DFlash:
    def __init__(self, spec: DFlashSpec, loader: Loader) -> None:
        self._format = form = spec.format
        arch, shape = form.layers, form.transition
        hidden, inputs = arch.hidden_size, len(spec.taps) * form.target_hidden_size
        self._fc = ColumnLinear(loader, [("fc", hidden, slice(None))], inputs, None)
        layers, norm = [f"layers.{i}" for i in range(arch.num_layers)], loader.norm("hidden_norm", hidden, arch.eps)
        self._key_values = [key_value_linear(arch, loader, layer, hidden, norm) for layer in layers]
        self._layers: list[BlockLayer | ConvolvedLayer] = [
            ConvolvedLayer(form, form.convolution, loader, layer)
            if form.convolution
            else BlockLayer(form, loader, layer)
            for layer in layers
        ]
        self._rotary = arch.rope.on(loader.kernels.device)
        self._mask_embedding = _read_mask_embedding(spec, loader.kernels)
        self.transition: MarkovHead | CandidateSelector | None
        if isinstance(shape, MarkovShape):
            bias = loader.weights.read("markov_head.markov_w2.weight", [form.draft_vocab_size, shape.rank])
            self.vocabulary = Vocabulary(spec, loader, bias)
            self.transition = MarkovHead(loader, shape, self.vocabulary.head, arch.vocab_size, hidden)
        else:
            self.vocabulary = Vocabulary(spec, loader)
            self.transition = CandidateSelector(loader, shape, arch.vocab_size, hidden) if shape else None
        self.caches = [layer.attention.cache for layer in self._layers]

    def store(self, batch: Batch, hidden: Tensor) -> None:
        """Every layer's keys and values come straight from the target's hidden states [positions, taps, width]."""
        features, angles = self._fc(hidden.flatten(1)), self._rotary(batch.positions)
        for layer, key_values in zip(self._layers, self._key_values, strict=True):
            layer.attention.store(key_values(features), batch, angles)

    def forward(self, batches: Mapping[BlockMask, Batch]) -> Tensor:
        """The outputs' stream. The batches hold the same whole blocks, and differ in what those see."""
        form, batch = self._format, batches[self._format.masks[0]]
        x, angles = self.vocabulary.embed(batch.tokens), self._rotary(batch.positions)
        if self._mask_embedding is not None:
            is_anchor = torch.arange(len(x), device=x.device)[:, None] % form.block_size == 0
            x = torch.where(is_anchor, x, self._mask_embedding)
        if form.embedding_scale != 1:
            x *= form.embedding_scale
        for layer, mask in zip(self._layers, form.masks, strict=True):
            x = layer(x, batches[mask], angles)
        return x.index_select(0, batch.outputs)

    def logits(self, x: Tensor) -> Tensor:
        form, logits = self._format, self.vocabulary.head.logits(x)
        if form.logit_scale != 1:
            logits *= form.logit_scale
        return (logits / form.logit_cap).tanh() * form.logit_cap if form.logit_cap else logits


class DFlashDrafter(TappedDrafter):
    def __init__(self, spec: DFlashSpec, model: DFlash, loader: Loader) -> None:
        form, head, size = spec.format, model.vocabulary.head, spec.format.layers.vocab_size
        super().__init__(spec, loader.kernels, model.caches, size, head.token_ids, head.text_rows, form.block_size)
        self._model, self._form, self._beams = model, form, Beams()
        self._hidden_size, self.weight_bytes = form.target_hidden_size, loader.loaded_bytes
        self.trainable = loader.tracked or ()
        self._grows, device = model.transition is not None, loader.kernels.device
        self._pass_tokens = max(form.block_size, spec.width * self._grows)
        self._offsets = torch.arange(form.block_size, dtype=torch.int32, device=device)
        ahead = self._offsets - self._offsets[:, None]  # [queries, keys]
        reaches = {mask: (mask.window or form.block_size) - 1 for mask in form.masks}
        self._sees = {mask: (ahead >= -reach) & (ahead <= reach * (not mask.causal)) for mask, reach in reaches.items()}

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        form, device = self._form, self._kernels.device
        numbers = np.arange(self._pages.spare * form.block_size).reshape(-1, form.block_size)
        self._scratch = upload(numbers + self._first_scratch_slot, np.int32, device)
        self._outputs = upload(numbers[:, form.block_size - form.depth :].copy(), np.int32, device)
        self._paths = {mask: torch.where(sees, self._scratch[:, None], -1) for mask, sees in self._sees.items()}

    def _store(self, facts: TextFacts, inputs: Tensors, hidden: Tensor) -> None:
        batch = entry_batch(self._pages, inputs)
        self._coverage.record(batch.slots)
        self._model.store(batch, hidden)

    def _propose(self, search: Search, inputs: Tensors) -> list[Tensor]:
        form, slots, anchors, model = self._form, inputs["slots"], inputs["lengths"] - 1, self._model
        # Always the whole block, since a shorter one would change every row's logits.
        tokens = torch.nn.functional.pad(inputs["roots"][:, None], (0, form.block_size - 1), value=form.mask_token)
        scratch, outputs = (
            self._scratch[: len(slots)],
            self._outputs[: len(slots), : search.depth].flatten().contiguous(),
        )
        blocks = {mask: self._block(search, mask, slots, anchors, tokens, scratch) for mask in self._sees}
        x = model.forward({mask: replace(batch, outputs=outputs) for mask, batch in blocks.items()})
        # Without the position just before the anchor, a block is guesswork.
        is_ready = self._coverage.holds(self._pages.cache_slots(slots, (anchors - 1).clamp(min=0)))
        inputs = {**inputs, "depths": inputs["depths"] * is_ready}
        if model.transition is None:
            return self._ddtree(search, inputs, model.logits(x))
        logits, hidden = (
            each.unflatten(0, (len(slots), -1)) for each in (model.logits(x), model.vocabulary.normalize(x))
        )
        after = model.transition.following(logits, hidden, self._ranker.tokens_of)
        return grow(
            search, inputs, self._ranker, after(0, inputs["roots"]), lambda level, above, _: after(level, above)
        )

    def _ddtree(self, search: Search, inputs: Tensors, logits: Tensor) -> list[Tensor]:
        width = self._spec.width
        has_surplus = width > 1 and search.nodes > search.row_nodes
        k = min(width * SURPLUS, search.nodes) if has_surplus else width
        # A depth's scores serve every path to it, so penalties can count no drafts.
        by_node = self._ranker.by_node(search, inputs, search.depth)
        tokens, logs = self._ranker.rank(search, by_node, logits, range(search.depth), None, k)
        if has_surplus:
            logs[..., width:].masked_fill_(inputs["steered"][:, None, None] == 0, -torch.inf)
        logs.masked_fill_((self._offsets[: search.depth] >= inputs["depths"][:, None])[..., None], -torch.inf)
        return self._beams.best_tree(tokens, logs, search.nodes)

    def _block(
        self, search: Search, mask: BlockMask, slots: Tensor, anchors: Tensor, tokens: Tensor, scratch: Tensor
    ) -> Batch:
        """Tokens and their scratch slots are [rows, block]."""
        size, positions = tokens.shape[1], anchors[:, None] + self._offsets
        window = mask.window if mask.window and mask.window < search.pages * PAGE_SIZE + size else None
        # From here on, all of a block sees the context.
        shared = torch.minimum(anchors + size - window, anchors).clamp(min=0) if window else None
        context = self._coverage.context(slots, shared, anchors, search.pages)
        paths = [context.loose[:, None].expand(-1, size, -1), self._paths[mask][: len(slots)]]
        if window and shared is not None:
            edge = shared[:, None] - 1 - self._offsets
            places = self._pages.cache_slots(slots[:, None], edge.clamp(min=0))
            in_window = edge[:, None] >= (positions - window + 1).clamp(min=0)[..., None]
            paths.append(torch.where(in_window & self._coverage.holds(places)[:, None], places[:, None], -1))
        flat = tokens.flatten(), positions.flatten(), scratch.flatten(), torch.cat(paths, dim=2).flatten(0, 1)
        return flat_batch(search, context.pages, context.lengths, *flat)


def _read_mask_embedding(spec: DFlashSpec, kernels: Kernels) -> Tensor | None:
    if MASK_EMBEDDING not in spec.checkpoint.files:
        return None
    stored = unpickle(spec.checkpoint.path(MASK_EMBEDDING))
    embedding = stored.get("embedding") if isinstance(stored, dict) else stored
    if not (isinstance(embedding, Tensor) and embedding.numel() == spec.format.layers.hidden_size):
        raise ConfigError(f"{MASK_EMBEDDING} does not hold one embedding; download or copy it again.")
    return kernels.vector(embedding.flatten())
