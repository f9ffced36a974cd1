"""What the rest of the engine knows about a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from draftwood.kernels.layout import Batch
from draftwood.kernels.reference import Norm
from draftwood.models.caches import LayerCache
from draftwood.models.layers import Loader, VocabularyTable
from draftwood.models.weights import Weights


class Model(Protocol):
    head: VocabularyTable
    caches: Sequence[LayerCache]

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> tuple[Tensor, Tensor | None]:
        """This rank's logits for `batch.outputs`, and hidden states [tokens, taps, width] if any are asked for.

        Tap j is the residual stream entering layer j; one past the last layer, it is the stream before the final norm.
        """


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's dimensions, read from its config. Each family extends it with its own."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    max_positions: int
    max_tp_size: int
    tied: bool  # The embedding is also the head.

    def build(self, loader: Loader) -> Model:
        raise NotImplementedError

    # What drafters borrow, as stored.

    def read_embedding(self, weights: Weights) -> Tensor:
        raise NotImplementedError

    def read_head(self, weights: Weights) -> Tensor:
        raise NotImplementedError

    def read_final_norm(self, weights: Weights) -> Norm:
        raise NotImplementedError
