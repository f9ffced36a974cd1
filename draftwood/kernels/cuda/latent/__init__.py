"""Latent attention, between the query projection and the output projection: plan a batch once, then attend."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for
from draftwood.kernels.cuda.autotune import Autotuner, Trial, random_tensor
from draftwood.kernels.cuda.latent import absorbed, expanded, prepare
from draftwood.kernels.cuda.latent.plan import Limits, Run, plan
from draftwood.kernels.cuda.vllm.flash import FlashPrefix
from draftwood.kernels.interface import LatentRule
from draftwood.kernels.layout import Batch, RowInput, build_batch

Form = expanded.AttendPiece | None  # How prompts run. With None they stay absorbed.

_DEFAULT = "expanded in Triton"


class LatentKernels:
    """One for all the layers of a model."""

    def __init__(self, autotuner: Autotuner) -> None:
        self.flash: FlashPrefix | None = None
        self.limits = Limits()
        self._autotuner, self._forms = autotuner, dict[str, Form]()
        self._latest: tuple[Batch, list[Run]] | None = None

    def store(self, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
        prepare.store(entries, rule, cache, batch.slots, rotary)

    def attend(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        runs = self._plan(batch, len(rule.key_up))
        form = self._form(queries, rule, cache, batch) if any(run.pieces for run in runs) else None
        return _attend(form, queries, entries, rule, cache, batch, rotary, runs)

    def _plan(self, batch: Batch, heads: int) -> list[Run]:
        """Worked out once for all the layers of a pass."""
        if self._latest is None or self._latest[0] is not batch:
            self._latest = batch, plan(batch, heads, self.limits)
        return self._latest[1]

    def _form(self, queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> Form:
        """Chosen at the size of the first prompt that can be expanded, which is the warm-up's longest."""
        (_, heads, key_dim), value_dim = queries.shape, rule.value_up.shape[1]
        shape = f"{heads} heads of {key_dim} and {value_dim} from {cache.shape[1]} in {cache.dtype}"
        if shape not in self._forms:
            forms: dict[str, Form] = {"absorbed": None, _DEFAULT: expanded.attend_piece}
            if self.flash and self.flash.takes_pieces(queries, value_dim):
                forms["expanded in flash-attention"] = self.flash.attend_piece
            trial = functools.partial(_trial, forms, batch.row_bound, rule, cache, self.limits)
            name = f"latent attention of {batch.row_bound} prompt tokens on {shape}"
            self._forms[shape] = forms[self._autotuner.choose(name, _DEFAULT, trial)]
        return self._forms[shape]


def _attend(
    form: Form, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor,
    runs: Sequence[Run],
) -> Tensor:  # fmt: skip
    """No row reads what another writes in the same pass, so each run stores its own entries."""
    out = queries.new_empty(len(queries), rule.value_up.shape[0] * rule.value_up.shape[1])
    for run in runs if form else [Run(0, batch)]:
        q = prepare.prepare(queries, entries, rule, cache, run.batch.slots, rotary, run.first, absorbs=not run.pieces)
        if form and run.pieces:
            expanded.attend(out, q, rule, cache, run, form)
        else:
            absorbed.attend(out, q, rule, cache, run)
    return out


def _trial(forms: dict[str, Form], tokens: int, rule: LatentRule, cache: Tensor, limits: Limits) -> Trial:
    """It times the second chunk of a prompt, and also checks a batch with every kind of run."""
    (heads, plain, rank), width, device = rule.key_up.shape, cache.shape[1], cache.device

    def inputs(seed: int, rows: Sequence[RowInput], limits: Limits) -> tuple[Any, ...]:
        batch, slots = build_batch(rows, [], device), PAGE_SIZE * (1 + max(row.pages[-1] for row in rows))
        count, dtype, rope = len(batch.tokens), rule.key_up.dtype, width - rank
        queries = random_tensor((count, heads, plain + rope), 4 * seed, device, dtype)
        entries = random_tensor((count, width), 4 * seed + 1, device, dtype)
        own_cache = random_tensor((slots, width), 4 * seed + 2, device, cache.dtype)
        rotary = random_tensor((count, rope), 4 * seed + 3, device, torch.float32) / 2
        return queries, entries, rule, own_cache, batch, rotary, plan(batch, heads, limits)

    timed = [RowInput(range(pages_for(2 * tokens)), tokens, [0] * tokens)]
    spans = (0, 70), (21, 19), (30, 1), (150, 40)  # Two prompts share a piece, and the last needs two.
    mixed = [RowInput(range(12 * n, 12 * n + 12), start, [0] * count) for n, (start, count) in enumerate(spans)]
    small = replace(limits, least_tokens=2, least_queries=0, keys=128 * heads)
    return Trial(
        {label: functools.partial(_attend, form) for label, form in forms.items()},
        lambda seed: inputs(seed, timed, limits),
        tokens * (2 * width * cache.itemsize + heads * (plain + width - rank) * rule.key_up.itemsize),
        [inputs(0, mixed, small)],
    )
