"""Finds the passes that are faster with their all-reduces overlapped. It depends on the link, so it is timed."""

import torch

from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels
from draftwood.models.base import Model

LEAST_OVERLAPPED = 2048  # Tokens. Each half is then about as long as the longest graph.
_ROUNDS = 3


def choose_overlap(model: Model, kernels: Kernels, group: Group, longest: int) -> None:
    """Times one layer at `longest` tokens, and at half as many for as long as overlapping wins. All ranks must call."""
    tokens = longest
    while group.size > 1 and tokens >= LEAST_OVERLAPPED:
        apart, overlapped = group.slowest([_seconds(model, kernels, tokens, overlaps) for overlaps in (False, True)])
        kernels.notes.append(
            f"an MLP and two all-reduces, at {tokens} tokens: "
            f"in turn {apart * 1e3:.2f} ms, overlapped {overlapped * 1e3:.2f} ms"
        )
        if overlapped >= apart:
            return
        model.overlaps_from, tokens = tokens, tokens // 2


def _seconds(model: Model, kernels: Kernels, tokens: int, overlaps: bool) -> float:
    """The best round, since the first may compile."""
    times, generator = [], torch.Generator(kernels.device).manual_seed(0)
    term = torch.empty(tokens, model.hidden_size, dtype=kernels.activation_dtype, device=kernels.device)
    for _ in range(_ROUNDS):
        term.normal_(generator=generator)  # So that the tokens spread over the experts.
        began = kernels.now()
        model.finish_layer(-1, term, overlaps=overlaps)
        (ended := kernels.now()).wait()
        times.append(ended.since(began))
    return min(times)
