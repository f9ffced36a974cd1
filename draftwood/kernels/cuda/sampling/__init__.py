"""From logits to tokens."""

from draftwood.kernels.cuda.sampling.draws import choose, top_scores
from draftwood.kernels.cuda.sampling.filters import truncate
from draftwood.kernels.cuda.sampling.penalties import penalize

__all__ = ["choose", "penalize", "top_scores", "truncate"]
