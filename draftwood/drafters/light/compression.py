"""How far a draft model is cut down."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels
from draftwood.kernels.stacks import Coding
from draftwood.models.layers.linear import Loader
from draftwood.models.layers.rounding import open_loader
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.rounded import Rounding
from draftwood.models.loading.weights import Weights

_ROW_MULTIPLE = 32  # Keeps each row of logits aligned.
# Eight bits are integers, not FP8: three bits of mantissa move a head's logits about four times as far. `fc` reads the
# target's raw hidden states, whose few huge channels meet weights that integers would round to zero.
ROUNDING = Rounding(linear=Coding.INT8, experts=Coding.INT4, head=Coding.INT8, spared=("fc",), shrinks_experts=True)


@dataclass(frozen=True, kw_only=True)
class Compression:
    quantizes: bool | None = None  # By default, wherever that is faster.
    common_tokens: int = 32_000  # The lowest ids, since BPE numbers its merges from the most frequent down.
    added_tokens: tuple[int, ...] = ()  # Such as the end of a turn, whose ids say nothing of their frequency.
    text_tokens: int = 4096  # Rows of the head for the other tokens that the requests use.

    def quantizes_on(self, kernels: Kernels) -> bool:
        return kernels.gains_by_quantizing if self.quantizes is None else self.quantizes

    def head_tokens(self, vocab_size: int) -> tuple[NDArray, NDArray] | None:
        """The tokens that a head always has, and those that its other rows start with. `None` leaves it whole."""
        is_fixed = np.arange(vocab_size) < self.common_tokens
        is_fixed[[token for token in self.added_tokens if token < vocab_size]] = True
        fixed, others = is_fixed.nonzero()[0], (~is_fixed).nonzero()[0]
        spare = self.text_tokens + -(len(fixed) + self.text_tokens) % _ROW_MULTIPLE
        return (fixed, others[:spare]) if spare < len(others) else None


def light_loader(weights: Weights, kernels: Kernels, compression: Compression | None) -> Loader:
    return open_loader(
        weights, kernels, Group(), ROUNDING if compression and compression.quantizes_on(kernels) else None
    )


def read_added_tokens(tokenizer: Checkpoint) -> tuple[int, ...]:
    """A tokenizer lists them in either file, or in both."""
    config, whole = (
        tokenizer.read_json(file) if file in tokenizer.files else {}
        for file in ("tokenizer_config.json", "tokenizer.json")
    )
    listed = [*(config.get("added_tokens_decoder") or ()), *(each["id"] for each in whole.get("added_tokens") or ())]
    return tuple(sorted({*map(int, listed)}))
