"""A draft model's head, which is most of what it reads unless it is cut down."""

from collections.abc import Callable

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

_Matrices = list[Matrix | QuantizedMatrix]
_Write = Callable[[NDArray, NDArray], None]  # Gives some of a cut matrix's text rows those of these tokens.


class Head:
    token_ids: NDArray  # The target's id for each of its logits.
    text_rows: TextRows | None = None

    def __init__(
        self,
        loader: Loader,
        compression: Compression | None,
        weight: Tensor,
        norm: Norm,
        *,
        token_ids: NDArray | None = None,
        tied: Matrix | None = None,
        bias: Tensor | None = None,
    ) -> None:
        """With `token_ids` it was trained on a reduced vocabulary, which stays. `tied` holds the weight already.

        `bias` is a second matrix with a row for each token, which is cut down alike.
        """
        self._kernels, self._norm, weights = loader.kernels, norm, [weight] if bias is None else [weight, bias]
        if compression and token_ids is None and (tokens := compression.head_tokens(len(weight))):
            cuts = [_cut(loader, each, *tokens) for each in weights]

            def write(rows: NDArray, tokens: NDArray) -> None:
                for _, write_one in cuts:
                    write_one(rows, tokens)

            self.token_ids, self._matrices = np.concatenate(tokens), [matrices for matrices, _ in cuts]
            self.text_rows = TextRows(self.token_ids, len(tokens[0]), len(weight), write)
        else:
            self.token_ids = np.arange(len(weight)) if token_ids is None else token_ids
            self._matrices = [[tied if tied and not isinstance(loader, RoundingLoader) else loader.head(weight)]]
            self._matrices += [[loader.head(each)] for each in weights[1:]]

    def logits(self, x: Tensor) -> Tensor:
        """Float32 [rows, `token_ids`], from the stream before the final norm."""
        return self._multiply(x, self._matrices[0], self._norm)

    def bias(self, x: Tensor) -> Tensor:
        """The same for the second matrix, without a norm."""
        return self._multiply(x, self._matrices[1], None)

    def _multiply(self, x: Tensor, matrices: _Matrices, norm: Norm | None) -> Tensor:
        parts = [self._kernels.linear(x, matrix, norm) for matrix in matrices]
        return (torch.cat(parts, dim=1) if parts[1:] else parts[0]).float()


def _cut(loader: Loader, weight: Tensor, fixed: NDArray, others: NDArray) -> tuple[_Matrices, _Write]:
    """The whole matrix stays on the host, where it takes none of a GPU's memory."""
    kernels = loader.kernels
    home = kernels.device if kernels.device.type == "meta" else HOST
    if isinstance(loader, RoundingLoader):
        whole = kernels.quantize(Stack.plain(weight), loader.rounding.head, home)
        matrices, first = [loader.linear([whole.take(np.concatenate([fixed, others]))], None)], len(fixed)
    else:  # A packed matrix is the fastest in 16 bits, but its rows cannot be replaced.
        whole = Stack.plain(weight.to(home, kernels.dtype, copy=True))
        rest = QuantizedMatrix((loader.keep(whole.take(others)),), None, False)
        matrices, first = [loader.linear([whole.take(fixed)], None), rest], 0

    def write(rows: NDArray, tokens: NDArray) -> None:
        if not whole.codes.is_meta:  # A hollow head has no values to copy.
            kernels.write_rows(matrices[-1], first + rows, whole.take(tokens))

    loader.loaded_bytes += whole.nbytes * (kernels.device == HOST)
    return matrices, write
