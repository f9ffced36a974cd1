"""A draft model's head, which is most of what it reads unless it is cut down."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.drafters.light.compression import Compression
from draftwood.drafters.light.text_rows import TextRows
from draftwood.drafters.light.weights import pack_lightly
from draftwood.kernels.interface import Matrix, Norm, QuantizedMatrix
from draftwood.kernels.layout import HOST
from draftwood.kernels.quantize import quantize
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.layers.linear import Loader


class Head:
    token_ids: NDArray  # The target's id for each of its logits.
    text_rows: TextRows | None = None
    _matrices: list[Matrix | QuantizedMatrix]

    def __init__(
        self,
        loader: Loader,
        compression: Compression | None,
        weight: Tensor,
        norm: Norm,
        *,
        token_ids: NDArray | None = None,
        tied: Matrix | None = None,
    ) -> None:
        """With `token_ids` it was trained on a reduced vocabulary, which stays. `tied` holds the weight already."""
        self._kernels, self._norm = loader.kernels, norm
        quantizes = bool(compression and compression.quantizes)
        if compression and token_ids is None and (tokens := compression.head_tokens(len(weight))):
            self._cut(loader, weight, *tokens, quantizes=quantizes)
        else:
            self.token_ids = np.arange(len(weight)) if token_ids is None else token_ids
            self._matrices = [tied if tied and not quantizes else pack_lightly(loader, compression, weight)]

    def logits(self, x: Tensor) -> Tensor:
        """Float32 [rows, `token_ids`], from the stream before the final norm."""
        parts = [self._kernels.linear(x, matrix, self._norm) for matrix in self._matrices]
        return (torch.cat(parts, dim=1) if parts[1:] else parts[0]).float()

    def _cut(self, loader: Loader, weight: Tensor, fixed: NDArray, others: NDArray, *, quantizes: bool) -> None:
        """The whole head stays on the host, where it takes none of a GPU's memory."""
        kernels = self._kernels
        home = kernels.device if kernels.device.type == "meta" else HOST
        self.token_ids = np.concatenate([fixed, others])
        if quantizes:
            whole = quantize(Stack.plain(weight), Coding.INT8, kernels.device, home)
        else:
            whole = Stack.plain(weight.to(home, kernels.dtype, copy=True))

        def rows_for(tokens: NDArray) -> Stack:
            return whole.map(lambda tensor: tensor[:, torch.from_numpy(tokens)])

        if quantizes:
            kept = loader.keep(rows_for(self.token_ids))
            self._matrices, rows = [QuantizedMatrix((kept,), None, False)], kept.map(lambda each: each[:, len(fixed) :])
        else:  # A packed matrix is the fastest in 16 bits, but only its back end knows where its rows are.
            rows = loader.keep(rows_for(others))
            self._matrices = [loader.linear([rows_for(fixed)], None), QuantizedMatrix((rows,), None, False)]
        self.text_rows = TextRows(whole, rows, self.token_ids)
        loader.loaded_bytes += whole.nbytes * (kernels.device == HOST)
