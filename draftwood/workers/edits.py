"""Penalties, bias and `min_tokens`, as sparse edits of each node's logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.drafters.base import RequestView
from draftwood.kernels.layout import upload
from draftwood.tree import TokenTree


@dataclass(frozen=True, slots=True)
class Edits:
    """All are [edits], and no place occurs twice."""

    places: Tensor  # int64, into the flattened logits [nodes, this rank's tokens]
    factors: Tensor  # The repetition penalty: divides a positive logit, multiplies a negative one.
    shifts: Tensor

    def apply(self, logits: Tensor) -> None:
        flat = logits.view(-1)
        values = flat[self.places]
        flat[self.places] = torch.where(values > 0, values / self.factors, values * self.factors) + self.shifts


def build_edits(rows: Sequence[tuple[RequestView, TokenTree]], shard: slice, device: torch.device) -> Edits | None:
    """The edits that fall in this rank's part of the vocabulary, for the nodes of all trees in order."""
    places, factors, shifts = [], [], []
    first_node = 0
    for request, tree in rows:
        if _is_edited(request):
            tokens, row_factors, row_shifts = _tree_edits(request, tree)
            mine = (tokens >= shard.start) & (tokens < shard.stop)
            nodes = np.arange(first_node, first_node + len(tree))
            places.append((nodes[:, None] * (shard.stop - shard.start) + tokens[mine] - shard.start).ravel())
            factors.append(row_factors[:, mine].ravel())
            shifts.append(row_shifts[:, mine].ravel())
        first_node += len(tree)
    if not places:
        return None
    return Edits(
        upload(np.concatenate(places), np.int64, device),
        upload(np.concatenate(factors), np.float32, device),
        upload(np.concatenate(shifts), np.float32, device),
    )


def _is_edited(request: RequestView) -> bool:
    s = request.sampling
    too_short = len(request.tokens) - request.num_prompt_tokens < s.min_tokens
    return bool(too_short or s.logit_bias or s.frequency_penalty or s.presence_penalty or s.repetition_penalty != 1)


def _tree_edits(request: RequestView, tree: TokenTree) -> tuple[NDArray[np.int64], NDArray, NDArray]:
    """The tokens that any node edits, with factors and shifts [nodes, those tokens]."""
    s = request.sampling
    output = request.tokens[request.num_prompt_tokens :]
    # As in transformers and OpenAI's API: repetition looks at the prompt too, frequency and presence do not.
    prompt = request.tokens[: request.num_prompt_tokens] if s.repetition_penalty != 1 else []
    biased = [token for token, _ in s.logit_bias]
    tokens = np.unique(np.array([*prompt, *output, *tree.tokens, *biased, *s.end_tokens], np.int64))

    counts = np.zeros((len(tree), len(tokens)))
    counts[0] = np.bincount(tokens.searchsorted(output), minlength=len(tokens))
    columns = tokens.searchsorted(tree.tokens)
    for node in range(1, len(tree)):  # A node counts its ancestors and itself, never its siblings.
        counts[node] = counts[tree.parents[node]]
        counts[node, columns[node]] += 1

    seen = counts > 0
    shifts = -s.frequency_penalty * counts - s.presence_penalty * seen
    shifts[:, tokens.searchsorted(biased)] += [bias for _, bias in s.logit_bias]
    too_short = np.flatnonzero([len(output) + len(path) < s.min_tokens for path in tree.paths()])
    shifts[np.ix_(too_short, tokens.searchsorted(s.end_tokens))] = -np.inf
    seen[:, tokens.searchsorted(prompt)] = True
    return tokens, np.where(seen, s.repetition_penalty, 1.0), shifts
