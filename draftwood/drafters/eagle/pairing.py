"""MTP's input: one projection of a token's embedding and of the feature before it, each normalized."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.kernels.interface import Norm
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.layers.linear import Loader

_PIECE = 2**24  # Values of the embedding that are projected at once.


class PairWeights(NamedTuple):
    embedding: Tensor  # [vocabulary, width]
    projection: Tensor  # [width, 2 * width], the token's half first
    token_norm: Norm
    feature_norm: Norm


class Pairing:
    def __init__(self, loader: Loader, weights: PairWeights) -> None:
        self._kernels, self._token_norm, self._feature_norm = loader.kernels, weights.token_norm, weights.feature_norm
        self.embedding, self._projection = loader.table(weights.embedding), loader.pack(weights.projection)

    def __call__(self, tokens: Tensor, features: Tensor) -> Tensor:
        kernels = self._kernels
        embedded = kernels.normalize(kernels.embed(tokens, self.embedding, 0), self._token_norm)
        inputs = torch.cat([embedded, kernels.normalize(features, self._feature_norm)], dim=1)
        return kernels.linear(inputs, self._projection)


class FoldedPairing:
    """The token's half depends on the token alone, so a table of it replaces the embedding, and is no larger.

    A pass then reads half of the projection, in a few launches. For Qwen3.5-397B the table takes 8 TFLOP to make,
    which is too much for a CPU.
    """

    def __init__(self, loader: Loader, weights: PairWeights) -> None:
        kernels, norm, width = loader.kernels, weights.token_norm, len(weights.projection)
        self._kernels, self._norm = kernels, weights.feature_norm
        self._projection = loader.linear(
            [kernels.quantize(Stack.plain(weights.projection[:, width:]), Coding.INT8)], None
        )
        self._table = torch.empty(weights.embedding.shape, dtype=kernels.activation_dtype, device=kernels.device)
        loader.loaded_bytes += self._table.nbytes
        half, height = kernels.vector(weights.projection[:, :width]), _PIECE // width
        for first in range(0, len(self._table), height):
            rows = kernels.vector(weights.embedding[first : first + height]).float()
            normalized = F.rms_norm(rows, [width], norm.weight.float(), norm.eps)
            self._table[first : first + height] = F.linear(normalized.to(half.dtype), half)

    def __call__(self, tokens: Tensor, features: Tensor) -> Tensor:
        # Unlike `index_select`, indexing takes the token -1, which follows logits that were not numbers.
        return self._kernels.linear(features, self._projection, self._norm, self._table[tokens])
