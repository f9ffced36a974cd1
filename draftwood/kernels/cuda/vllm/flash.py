"""The first pass of attention, and latent attention's expanded prompts, through vllm-flash-attn."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.cuda.vllm import internals
from draftwood.kernels.interface import LatentRule
from draftwood.kernels.layout import Batch

if TYPE_CHECKING:
    from draftwood.kernels.cuda.latent.plan import Piece


@dataclass(frozen=True, slots=True)
class _Run:
    """Neighbouring rows that one call serves."""

    rows: slice
    tokens: slice
    starts: Tensor  # [rows + 1], from 0
    longest_row: int
    causal: bool


def import_flash_attention() -> Callable[..., Any]:
    """The version that this GPU runs best. FA2 is the only one that SM120 has."""
    version = 3 if internals.is_fa_version_supported(3) else 2
    return functools.partial(internals.flash_attn_varlen_func, fa_version=version)


class FlashPrefix:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._latest: tuple[Batch, list[_Run]] | None = None

    def takes(self, q: Tensor, keys: Tensor, batch: Batch) -> bool:
        dim = q.shape[2]
        return q.itemsize == 2 and keys.dtype is q.dtype and dim % 8 == 0 and dim <= 256 and bool(self._runs(batch))

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, scale: float) -> tuple[Tensor, Tensor]:
        """As `attend_prefix`, with one split."""
        out, log_totals = torch.empty_like(q), []
        for run in self._runs(batch):
            _, log_total = self._function(
                q=q[run.tokens],
                k=keys.unflatten(0, (-1, PAGE_SIZE)),
                v=values.unflatten(0, (-1, PAGE_SIZE)),
                out=out[run.tokens],
                cu_seqlens_q=run.starts,
                max_seqlen_q=run.longest_row,
                seqused_k=batch.row_lengths[run.rows],
                max_seqlen_k=batch.page_table.shape[1] * PAGE_SIZE,
                block_table=batch.page_table[run.rows],
                softmax_scale=scale,
                causal=run.causal,
                return_softmax_lse=True,
            )
            log_totals.append(log_total)
        return out[None], (torch.cat(log_totals, dim=1) if log_totals[1:] else log_totals[0].contiguous())[None]

    def takes_pieces(self, q: Tensor, value_dim: int) -> bool:
        dim = q.shape[2]
        return q.itemsize == 2 and dim % 8 == 0 and value_dim % 8 == 0 and value_dim <= dim <= 256

    def attend_piece(
        self, q: Tensor, expanded: Tensor, rule: LatentRule, batch: Batch, piece: "Piece"
    ) -> tuple[Tensor, Tensor]:
        """An `AttendPiece`. FA2 needs values as wide as the keys, so the end of each key pads them, without a copy."""
        dim = q.shape[2]
        out, log_totals = self._function(
            q=q,
            k=expanded[..., :dim],
            v=expanded[..., -dim:],
            out=torch.empty_like(q),
            cu_seqlens_q=batch.row_starts,
            max_seqlen_q=batch.row_bound,
            cu_seqlens_k=piece.key_starts,
            max_seqlen_k=piece.longest,
            softmax_scale=rule.scale,
            causal=piece.causal,
            return_softmax_lse=True,
        )
        return out[..., -rule.value_up.shape[1] :], log_totals.contiguous()

    def _runs(self, batch: Batch) -> list[_Run]:
        """Worked out once for all the layers of a pass."""
        if self._latest is None or self._latest[0] is not batch:
            self._latest = batch, _find_runs(batch)
        return self._latest[1]


def _find_runs(batch: Batch) -> list[_Run]:
    """Empty unless each row is a tree, whose tokens see one prefix, or a prompt, whose tokens each see one more."""
    if batch.is_flat:  # Rows of one token take a path in FA2 that allows no empty ones, hence the 2.
        return [_Run(slice(None), slice(None), batch.row_starts, max(batch.row_bound, 2), False)]
    runs = []
    for causal, members in itertools.groupby(range(len(batch.causal_rows)), batch.causal_rows.__getitem__):
        rows = list(members)
        first, end = batch.extents[rows[0]][0], batch.extents[rows[-1]][1]
        longest = max(batch.extents[row][1] - batch.extents[row][0] for row in rows)
        starts = batch.row_starts[rows[0] : rows[-1] + 2] - first
        runs.append(_Run(slice(rows[0], rows[-1] + 1), slice(first, end), starts, max(longest, 2), causal))
    return runs
