"""A draft model's head, which is most of what it reads unless it is cut down."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.drafters.light.compression import Compression
from draftwood.drafters.light.text_rows import TextRows
from draftwood.kernels.interface import Matrix, Norm, QuantizedMatrix
from draftwood.kernels.layout import HOST
from draftwood.kernels.stacks import Stack
from draftwood.models.layers.linear import Loader
from draftwood.models.layers.rounding import RoundingLoader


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
        if compression and token_ids is None and (tokens := compression.head_tokens(len(weight))):
            self._cut(loader, weight, *tokens)
        else:
            self.token_ids = np.arange(len(weight)) if token_ids is None else token_ids
            self._matrices = [tied if tied and not isinstance(loader, RoundingLoader) else loader.head(weight)]

    def logits(self, x: Tensor) -> Tensor:
        """Float32 [rows, `token_ids`], from the stream before the final norm."""
        parts = [self._kernels.linear(x, matrix, self._norm) for matrix in self._matrices]
        return (torch.cat(parts, dim=1) if parts[1:] else parts[0]).float()

    def _cut(self, loader: Loader, weight: Tensor, fixed: NDArray, others: NDArray) -> None:
        """The whole head stays on the host, where it takes none of a GPU's memory."""
        kernels = self._kernels
        home = kernels.device if kernels.device.type == "meta" else HOST
        self.token_ids = np.concatenate([fixed, others])
        if isinstance(loader, RoundingLoader):
            whole = kernels.quantize(Stack.plain(weight), loader.rounding.head, home)
            self._matrices, first = [loader.linear([whole.take(self.token_ids)], None)], len(fixed)
        else:  # A packed matrix is the fastest in 16 bits, but its rows cannot be replaced.
            whole = Stack.plain(weight.to(home, kernels.dtype, copy=True))
            rest = QuantizedMatrix((loader.keep(whole.take(others)),), None, False)
            self._matrices, first = [loader.linear([whole.take(fixed)], None), rest], 0

        def write(rows: NDArray, tokens: NDArray) -> None:
            if not whole.codes.is_meta:  # A hollow head has no values to copy.
                kernels.write_rows(self._matrices[-1], first + rows, whole.take(tokens))

        self.text_rows = TextRows(self.token_ids, len(fixed), whole.rows, write)
        loader.loaded_bytes += whole.nbytes * (kernels.device == HOST)
