"""The logprobs of prompts' tokens. The logits are made a slice of positions at a time, and stay on their ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.messages.step import PromptScores, Row
from draftwood.core.request_table import RequestTable, ragged
from draftwood.kernels.group import Group
from draftwood.kernels.layout import upload
from draftwood.kernels.reference.kernels import row_slices
from draftwood.models.base import Model
from draftwood.workers.target.layout import Layout


class Scored(NamedTuple):
    """The positions that a step scores, row after row."""

    numbers: NDArray  # [rows], in the plan.
    alternatives: NDArray  # [rows]
    bounds: NDArray  # [rows + 1], among the positions.
    places: NDArray  # [positions], among the pass's tokens.
    tokens: NDArray  # [positions]: the one that follows each.

    @staticmethod
    def of(plan_rows: Sequence[Row], layout: Layout, requests: RequestTable) -> "Scored":
        rows = layout.rows.scores.nonzero()[0]
        numbers = layout.rows.numbers[rows]
        starts, ends, alternatives = np.array([plan_rows[number].scored for number in numbers.tolist()]).T
        bounds, owners, offsets = ragged(ends - starts)
        rows, positions = rows[owners], starts[owners] + offsets
        places = layout.row_starts[rows] + positions - layout.starts[rows]
        return Scored(numbers, alternatives, bounds, places, requests.tokens[layout.rows.slots[rows], positions + 1])

    def by_row(self, tokens: NDArray, logprobs: NDArray, ranks: NDArray) -> tuple[PromptScores, ...]:
        """From what `score_prompts` gave."""
        found = []
        for row, (number, count) in enumerate(zip(self.numbers.tolist(), self.alternatives.tolist(), strict=True)):
            own = slice(self.bounds[row], self.bounds[row + 1])
            arrays = tokens[own, : 1 + count], logprobs[own, : 1 + count], ranks[own]
            found.append(PromptScores(number, *(array.tobytes() for array in arrays)))
        return tuple(found)


def score_prompts(model: Model, group: Group, final: Tensor, scored: Scored) -> list[Tensor]:
    """From the last residual stream [tokens, width]. All ranks must call it.

    Returns tokens and their logprobs, as [positions, 1 + alternatives] with the prompt's own first, and the own
    token's rank [positions].
    """
    places, tokens = upload([scored.places, scored.tokens], np.int64, final.device)
    count, first_token = min(int(scored.alternatives.max()), model.head.vocab_size), model.head.tokens.start
    # Made first, since small results left between the slices would keep a CPU's allocator from reusing their memory.
    named = places.new_empty(len(places), 1 + count, dtype=torch.int32)
    logprobs, ahead = torch.empty_like(named, dtype=torch.float32), torch.empty_like(places, dtype=torch.int32)
    for rows in row_slices(len(places), model.head.narrowest):  # A width by which all ranks cut the same slices.
        logits = model.logits(final.index_select(0, places[rows]))
        named[rows], logprobs[rows], ahead[rows] = _score(logits, tokens[rows, None], count, first_token, group)
    return [named, logprobs, 1 + group.all_gather(ahead).sum(dim=0, dtype=torch.int32)]


def _score(logits: Tensor, tokens: Tensor, count: int, first_token: int, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """For one slice. The last result counts this rank's tokens that are likelier than the prompt's."""
    width, columns = logits.shape[1], tokens - first_token
    own = logits.gather(1, columns.clamp(0, width - 1)).masked_fill_((columns < 0) | (columns >= width), -torch.inf)
    best, best_columns = logits.topk(min(count, width), dim=1)
    padding = 0, count - best.shape[1]
    best, best_tokens = F.pad(best, padding, value=-torch.inf), F.pad((best_columns + first_token).int(), padding)
    offer = torch.cat([logits.logsumexp(dim=1, keepdim=True), own, best, best_tokens.view(torch.float32)], dim=1)

    offers = group.all_gather(offer).transpose(0, 1)  # [positions, ranks, 2 + 2 * count]
    totals, owns, bests, bests_tokens = (part.flatten(1) for part in offers.split([1, 1, count, count], dim=2))
    own, (best, winners) = owns.amax(dim=1, keepdim=True), bests.topk(count, dim=1)
    named = torch.cat([tokens.int(), bests_tokens.view(torch.int32).gather(1, winners)], dim=1)
    logprobs = torch.cat([own, best], dim=1) - totals.logsumexp(dim=1, keepdim=True)
    return named, logprobs, (logits > own).sum(dim=1, dtype=torch.int32)
