"""Grows trees with a model that turns a token and the feature before it into the next feature, as EAGLE-3 and MTP do.

An entry pairs the target's feature at one position with the token at the next, and is stored at the token's position.
So it depends on nothing past its own page, and prefixes can be shared.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.lifecycle import CacheCosts
from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.batches import NodeBatches, TextFacts, entry_batch, text_batch
from draftwood.drafters.light.text_rows import TextRows
from draftwood.drafters.model_drafter import TappedDrafter
from draftwood.drafters.trees.growth import grow
from draftwood.drafters.trees.ranking import Search
from draftwood.kernels.layout import Batch, Tensors, upload
from draftwood.models.layers.caches import LayerCache
from draftwood.models.layers.linear import Loader


class FeatureModel(Protocol):
    width: int  # Of a feature.
    vocab_size: int  # The target's.
    hidden_size: int  # Of one of its taps.

    @property
    def token_ids(self) -> NDArray | None:
        """The target's id for each of its logits, if its vocabulary is reduced."""

    @property
    def caches(self) -> Sequence[LayerCache]: ...

    def fuse(self, hidden: Tensor) -> Tensor:
        """Features [positions, width] from the target's hidden states [positions, taps, its width]."""

    def store(self, batch: Batch, features: Tensor) -> None:
        """Only write the entries. With one layer, that needs no attention."""

    def forward(self, batch: Batch, features: Tensor) -> Tensor:
        """The stream before the final norm."""

    def logits(self, x: Tensor) -> Tensor: ...

    def next_features(self, x: Tensor) -> Tensor: ...


class FeatureDrafter(TappedDrafter):
    # The newest feature of each request slot, and then the last of each page, from which a prefix hit goes on.
    _features: Tensor
    _precedes: Tensor  # For each of those, the position that follows it, or -1.

    def __init__(
        self,
        spec: DrafterSpec,
        model: FeatureModel,
        loader: Loader,
        text_rows: TextRows | None = None,
        window: int | None = None,
    ) -> None:
        columns = np.arange(model.vocab_size) if model.token_ids is None else model.token_ids
        scratch = spec.width * spec.depth
        super().__init__(spec, loader.kernels, model.caches, model.vocab_size, columns, text_rows, scratch)
        self._model, self._hidden_size, self.weight_bytes = model, model.hidden_size, loader.loaded_bytes
        self.trainable = loader.tracked or ()
        self._stores_by_attending, self._window = len(model.caches) > 1, window
        feature_bytes = model.width * loader.kernels.activation_dtype.itemsize
        self.cache_costs = CacheCosts.total([self.cache_costs, CacheCosts(token=feature_bytes // PAGE_SIZE)])

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        super().allocate(requests, num_pages)
        self._first_page = self._pages.spare + 1
        count = self._first_page + self._pages.num_places
        self._features = self._kernels.zeros((count, self._model.width), self._kernels.activation_dtype)
        self._precedes = torch.full([count], -1, dtype=torch.int32, device=self._kernels.device)

    def follow(self, plan: StepPlan) -> None:
        super().follow(plan)
        if plan.admissions:
            self._void([new.slot for new in plan.admissions])

    def _forget(self, places: Sequence[int]) -> None:
        super()._forget(places)
        self._void([self._first_page + place for place in places])

    def _void(self, features: Sequence[int]) -> None:
        self._precedes.index_fill_(0, upload(features, np.int64, self._kernels.device), -1)

    def _store(self, facts: TextFacts, inputs: Tensors, hidden: Tensor) -> None:
        attends, fused, spare = self._stores_by_attending, self._model.fuse(hidden), self._pages.spare
        batch = text_batch(self._pages, inputs, facts) if attends else entry_batch(self._pages, inputs)
        owners, positions, following = inputs["owners"], batch.positions, batch.positions + 1
        places = torch.where(following % PAGE_SIZE == 0, self._first_page + batch.slots // PAGE_SIZE, spare)
        self._features[places], self._precedes[places] = fused, following
        before, is_known = self._feature_before(owners, positions)
        # A backlog may be older than what the request has.
        self._precedes.scatter_reduce_(0, owners.long(), following, "amax")
        self._features[torch.where(self._precedes[owners] == following, owners, spare)] = fused
        is_first = (owners != owners.roll(1)) | (positions != following.roll(1))
        features = torch.where(is_first[:, None], before, fused.roll(1, 0))
        batch = replace(batch, slots=torch.where(is_first & ~is_known, self._spare_page * PAGE_SIZE, batch.slots))
        self._coverage.record(batch.slots)
        if attends:
            self._model.forward(self._around_gaps(batch, inputs, facts.width), features)
        else:
            self._model.store(batch, features)

    def _propose(self, search: Search, inputs: Tensors) -> list[Tensor]:
        slots, roots, model = inputs["slots"], inputs["lengths"] - 1, self._model
        features, is_known = self._feature_before(slots, roots)
        starts = roots + 1 - window if (window := self._window) and window < search.pages * PAGE_SIZE else None
        context = self._coverage.context(slots, starts, roots, search.pages)
        batches = NodeBatches(search, context.pages, context.lengths, roots, context.loose, self._first_scratch_slot)

        def expand(level: int, tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal features
            batch = batches.next(level, tokens, parents)
            features = model.forward(batch, features if parents is None else model.next_features(features[parents]))
            return model.logits(features)

        inputs = {**inputs, "depths": inputs["depths"] * is_known}
        return grow(search, inputs, self._ranker, expand(0, inputs["roots"], None), expand)

    def _feature_before(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """And whether it is known. It is not at the start of a text, or after a step that the drafter did not see."""
        page = self._first_page + self._pages.pages(slots, (positions - 1).clamp(min=0))
        places = torch.where(self._precedes[slots] == positions, slots, page)
        return self._features[places], self._precedes[places] == positions

    def _around_gaps(self, batch: Batch, inputs: Tensors, width: int) -> Batch:
        """The same tokens, each attending to the entries up to its own."""
        rows, ends = inputs["rows"], inputs["row_lengths"]
        context = self._coverage.context(inputs["row_slots"], None, ends, width)
        loose, is_later = context.loose[rows], context.loose_positions[rows] > batch.positions[:, None]
        later_in_pages = ends[rows] - 1 - batch.positions - ((loose >= 0) & is_later).sum(dim=1).int()
        lengths = torch.where(batch.prefix_lengths > 0, context.lengths[rows] - later_in_pages, 0)
        changes = {"page_table": context.pages, "prefix_lengths": lengths, "paths": loose.masked_fill(is_later, -1)}
        return replace(batch, **changes, causal_rows=())
