"""The `Kernels` interface on Triton. Its tensors are laid out as the reference's, so any operation can fall back."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.errors import first_line
from draftwood.kernels import driver
from draftwood.kernels.cuda import attention, delta_net, norms, pointwise, products, routing, sampling, split_k
from draftwood.kernels.cuda.autotune import Autotuner, Trial, random_tensor
from draftwood.kernels.cuda.dense import DenseKernels
from draftwood.kernels.cuda.experts import ExpertKernels
from draftwood.kernels.cuda.latent import LatentKernels, prepare, split
from draftwood.kernels.cuda.vllm.flash import FlashPrefix, import_flash_attention
from draftwood.kernels.interface import (
    DeltaRule,
    DeltaStates,
    Draw,
    Experts,
    Filters,
    KeyValues,
    LatentRule,
    Matrix,
    Norm,
    Penalties,
    QuantizedMatrix,
    Routing,
    TokenMasks,
)
from draftwood.kernels.layout import Batch, RowInput, build_batch
from draftwood.kernels.reference.attention import split_gates
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Stack

_TRIAL_TOKENS, _TRIAL_CONTEXT, _TRIAL_PROMPT = 16, 8192, 1024

_FirstPass = Callable[..., tuple[Tensor, Tensor]]


class TritonKernels(ReferenceKernels):
    name = "triton"
    graph_nodes = delta_net.MAX_NODES
    compiles_by_shape = gains_by_quantizing = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.autotuner = Autotuner(self)
        self._counters = split_k.new_counters(device)
        self.dense = DenseKernels(self.autotuner, self._counters)
        self.experts = ExpertKernels(self.autotuner, self.dense, self._counters, dtype)
        self.latent = LatentKernels(self.autotuner)
        self.flash: FlashPrefix | None = None

    def borrow_from_vllm(self, *, trusts_marlin: bool) -> None:
        """Let its kernels compete with ours. Marlin is reported to garble answers on SM120 (vllm#40923, #43730)."""
        if importlib.util.find_spec("vllm") is None:
            self.notes.append("vLLM is not installed, so its flash-attention and Marlin kernels are not tried")
        elif problem := driver.too_old_for_vllm(self.device):
            self.fallbacks.append(f"flash-attention and Marlin are not used. {problem}")
        else:
            self.experts.tries_marlin = trusts_marlin or not driver.is_sm120(self.device)
            try:
                self.flash = self.latent.flash = FlashPrefix(import_flash_attention())
            except Exception as error:  # A broken install fails in many ways.
                self.fallbacks.append(f"vLLM's flash-attention cannot be imported: {first_line(error)}")

    def end_tuning(self) -> None:
        self.autotuner.is_open = False

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return norms.normalize(x, norm)

    def normalize_gated(self, x: Tensor, gates: Tensor, norm: Norm) -> Tensor:
        return norms.normalize(x, norm, gates).flatten(1)

    def linear(
        self, x: Tensor, matrix: Matrix | QuantizedMatrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self.dense.linear(x, matrix, norm, residual)

    def multiply(self, x: Tensor, stack: Stack, choices: Tensor | None = None) -> Tensor:
        return products.multiply(x, stack, None if choices is None else products.group(choices, len(stack.codes)))

    def route(
        self, residual: Tensor, router: Matrix, rule: Routing, bias: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        return routing.route(residual, Stack.plain(router.weight), rule, bias, norm, self._counters)

    def settle_experts(self, experts: Experts, per_token: int) -> object:
        return self.experts.settle(experts, per_token)

    def mix_experts(
        self, x: Tensor, experts: Any, choices: Tensor, weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return self.experts.mix(x, experts, choices, weights, residual)

    def store(self, kv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, k_norm: Norm | None) -> None:
        pointwise.store(kv, cache, batch.slots, rotary, (k_norm, k_norm) if k_norm else None)

    def attend(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        q = pointwise.store(qkv, cache, batch.slots, rotary, qk_norms)
        return _attend(self._first_pass(q, cache, batch), q, cache, batch)

    def attend_gated(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        q = pointwise.store(qkv, cache, batch.slots, rotary, qk_norms, gated=True)
        return _attend(self._first_pass(q, cache, batch), q, cache, batch, split_gates(qkv, cache)[1])

    def store_latents(self, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
        self.latent.store(entries, rule, cache, batch, rotary)

    def attend_latents(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        return self.latent.attend(queries, entries, rule, cache, batch, rotary)

    def absorb_queries(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        return prepare.prepare(queries, entries, rule, cache, batch.slots, rotary, 0, absorbs=True)

    def attend_partial(self, queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> Tensor:
        return split.attend_partial(queries, rule, cache, batch)

    def merge_partials(self, partials: Tensor, rule: LatentRule) -> Tensor:
        return split.merge_partials(partials, rule)

    def move(self, cache: KeyValues, sources: Tensor, destinations: Tensor) -> None:
        pointwise.move(cache.keys, cache.values, sources, destinations)

    def move_latents(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        pointwise.move(cache, None, sources, destinations)

    def delta_net(self, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
        if batch.recurrence and batch.recurrence.node_bound > delta_net.MAX_NODES:
            return super().delta_net(x, rule, states, batch)
        return delta_net.verify(x, rule, states, batch, self.autotuner)

    def advance_states(self, states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
        delta_net.commit(states, sources, destinations, paths)

    def choose(self, logits: Tensor, draw: Draw, masks: TokenMasks | None, first_token: int) -> tuple[Tensor, Tensor]:
        return sampling.choose(logits, draw, masks, first_token)

    def top_scores(self, logits: Tensor, draw: Draw, first_token: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.top_scores(logits, draw, first_token, k)

    def truncate(self, logits: Tensor, filters: Filters) -> Tensor:
        return sampling.truncate(logits, filters)

    def penalize(self, logits: Tensor, penalties: Penalties, slots: Tensor, branches: Tensor, short: Tensor) -> Tensor:
        return sampling.penalize(logits, penalties, slots, branches, short)

    def _first_pass(self, q: Tensor, cache: KeyValues, batch: Batch) -> _FirstPass:
        return self.flash if self.flash and self._prefers_flash(q, cache, batch) else attention.attend_prefix

    def _prefers_flash(self, q: Tensor, cache: KeyValues, batch: Batch) -> bool:
        """FA2 does not split a long context for a tree, so prompts and trees are timed apart."""
        flash = self.flash
        assert flash
        is_prompt, (_, query_heads, dim) = batch.row_bound > _TRIAL_PROMPT // 8, q.shape
        pages, slots = range(_TRIAL_CONTEXT // PAGE_SIZE), range(_TRIAL_CONTEXT, _TRIAL_CONTEXT + _TRIAL_TOKENS)

        def inputs(seed: int, *rows: RowInput) -> tuple[Tensor, KeyValues, Batch]:
            keys, values = self._random(seed, 2, slots.stop, cache.heads, dim)
            batch = build_batch(rows, [], self.device)
            queries = self._random(seed + 1, len(batch.tokens), query_heads, dim)
            return queries, KeyValues(keys, values, cache.heads, dim, (1, 1)), batch

        def trial() -> Trial:
            tree = RowInput(pages, _TRIAL_CONTEXT - 1, [0], [0] * _TRIAL_TOKENS, [[slot] for slot in slots])
            timed = RowInput(pages, _TRIAL_CONTEXT - _TRIAL_PROMPT, [0] * _TRIAL_PROMPT) if is_prompt else tree
            passes: dict[str, _FirstPass] = {"Triton": attention.attend_prefix, "flash-attention": flash}
            versions = {label: functools.partial(_attend, first_pass) for label, first_pass in passes.items()}
            mixed = inputs(0, RowInput(pages, 0, [0] * 3), tree, RowInput(pages, 0, [0]))
            return Trial(versions, lambda seed: inputs(seed, timed), 2 * mixed[1].keys.nbytes, [mixed])

        name = f"attention of {'prompts' if is_prompt else 'trees'} on {query_heads}/{cache.heads} heads of {dim}"
        return flash.takes(q, cache.keys, batch) and self.autotuner.choose(name, "Triton", trial) != "Triton"

    def _random(self, seed: int, *shape: int) -> Tensor:
        return random_tensor(shape, seed, self.device, self.dtype)


def _attend(first_pass: _FirstPass, q: Tensor, cache: KeyValues, batch: Batch, gates: Tensor | None = None) -> Tensor:
    scale = cache.head_dim**-0.5 * cache.scales[0]
    prefix = first_pass(q, cache.keys, cache.values, batch, scale)
    mixed = attention.attend_paths(q, cache.keys, cache.values, batch, prefix, (scale, cache.scales[1]), gates)
    return mixed.flatten(1)
