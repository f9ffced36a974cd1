"""The `Kernels` interface on Triton. Its tensors are laid out as the reference's, so any operation can fall back."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.errors import first_line
from draftwood.kernels import driver
from draftwood.kernels.cuda import attention, delta_net, pointwise, products, routing, sampling
from draftwood.kernels.cuda.autotune import Autotuner, Trial, random_tensor
from draftwood.kernels.cuda.latent import LatentKernels
from draftwood.kernels.cuda.vllm import marlin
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
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Stack

_FEW_ROWS = 32  # With more, a plain product is bound by arithmetic, and cuBLAS has it.
_TRIAL_TOKENS, _TRIAL_CONTEXT, _TRIAL_PROMPT = 16, 8192, 1024
_MARLIN_TOKENS = (1, 128, _TRIAL_PROMPT)  # It has other kernels for each.


@dataclass(frozen=True, slots=True)
class _Repacked:
    mix: marlin.Mixture


class TritonKernels(ReferenceKernels):
    name = "triton"
    graph_nodes = delta_net.MAX_NODES
    compiles_by_shape = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.autotuner = Autotuner(self)
        self.latent = LatentKernels(self.autotuner)
        self.flash: FlashPrefix | None = None
        self.tries_marlin = False

    def borrow_from_vllm(self, *, trusts_marlin: bool) -> None:
        """Let its kernels compete with ours. Marlin is reported to garble answers on SM120 (vllm#40923, #43730)."""
        if importlib.util.find_spec("vllm") is None:
            self.notes.append("vLLM is not installed, so its flash-attention and Marlin kernels are not tried")
        elif problem := driver.too_old_for_vllm(self.device):
            self.fallbacks.append(f"flash-attention and Marlin are not used. {problem}")
        else:
            self.tries_marlin = trusts_marlin or not driver.is_sm120(self.device)
            try:
                self.flash = self.latent.flash = FlashPrefix(import_flash_attention())
            except Exception as error:  # A broken install fails in many ways.
                self.fallbacks.append(f"vLLM's flash-attention cannot be imported: {first_line(error)}")

    def end_tuning(self) -> None:
        self.autotuner.is_open = False

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.normalize(x, norm)

    def linear(
        self, x: Tensor, matrix: Matrix | QuantizedMatrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = self.normalize(x, norm) if norm else x
        if isinstance(matrix, QuantizedMatrix):
            y, widths = x.new_empty(len(x), sum(p.rows for p in matrix.parts)), [part.rows for part in matrix.parts]
            for part, out in zip(matrix.parts, y.split(widths, dim=1), strict=True):
                products.multiply(x, part, out=out)
        elif len(x) <= _FEW_ROWS and not self._prefers_cublas(matrix.weight):
            y = products.multiply(x, Stack.plain(matrix.weight))
        else:
            y = F.linear(x, matrix.weight)
        y = y if matrix.bias is None else y.add_(matrix.bias)
        y = pointwise.gate(y) if matrix.gated else y
        return y if residual is None else y.add_(residual)

    def multiply(self, x: Tensor, stack: Stack, choices: Tensor | None = None) -> Tensor:
        return products.multiply(x, stack, None if choices is None else products.group(choices, len(stack.codes)))

    def route(self, x: Tensor, router: Matrix, rule: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = x.new_empty((len(x), rule.experts), dtype=torch.float32)
        return routing.route(products.multiply(x, Stack.plain(router.weight), out=logits), rule, bias)

    def settle_experts(self, experts: Experts, per_token: int) -> object:
        if not (self.tries_marlin and marlin.may_take(experts)):
            return experts
        count, rows, columns = len(experts.gate.codes), experts.gate.rows, experts.gate.columns

        def inputs(seed: int, tokens: int = _TRIAL_TOKENS) -> tuple[Tensor, ...]:
            choices = self._random(seed, tokens, count).topk(per_token).indices.int()
            weights = torch.full_like(choices, 1 / per_token, dtype=torch.float32)
            return self._random(seed, tokens, columns), choices, weights

        def trial() -> Trial:
            versions = {
                "Triton": lambda x, *routed: self.mix_experts(x, experts, *routed),
                "Marlin": marlin.repack(experts, self.dtype),
            }
            read = 3 * experts.gate.nbytes // count * per_token
            return Trial(versions, inputs, read, (inputs(0, tokens) for tokens in _MARLIN_TOKENS))

        name = f"{count} {experts.gate.coding.name} experts of {rows} x {columns}"
        is_faster = self.autotuner.choose(name, "Triton", trial) == "Marlin"
        return _Repacked(marlin.repack(experts, self.dtype)) if is_faster else experts

    def mix_experts(self, x: Tensor, experts: object, choices: Tensor, weights: Tensor) -> Tensor:
        if isinstance(experts, _Repacked):
            return experts.mix(x, choices, weights)
        assert isinstance(experts, Experts)
        groups = products.group(choices.flatten(), len(experts.gate.codes))
        if products.can_pair(experts.gate, experts.up):
            inner = products.multiply(x, experts.gate, groups, up=experts.up)
        else:
            inner = F.silu(products.multiply(x, experts.gate, groups)) * products.multiply(x, experts.up, groups)
        return products.multiply(inner, experts.down, groups, factors=weights).unflatten(0, choices.shape).sum(dim=1)

    def store(self, kv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, k_norm: Norm | None) -> None:
        pointwise.store(kv, cache, batch.slots, rotary, (k_norm, k_norm) if k_norm else None)

    def attend(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        q = pointwise.store(qkv, cache, batch.slots, rotary, qk_norms)
        first_pass = self.flash if self.flash and self._prefers_flash(q, cache, batch) else attention.attend_prefix
        return _attend(first_pass, q, cache, batch)

    def store_latents(self, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
        self.latent.store(entries, rule, cache, batch, rotary)

    def attend_latents(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        return self.latent.attend(queries, entries, rule, cache, batch, rotary)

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
        """Only drafts are ranked here, so a tie may go either way."""
        scores = sampling.score(logits.contiguous(), draw, first_token)
        best, columns = scores.topk(min(k, scores.shape[1]))
        return best, (columns + first_token).int(), scores.logsumexp(dim=1)

    def truncate(self, logits: Tensor, filters: Filters) -> Tensor:
        return sampling.truncate(logits, filters)

    def penalize(self, logits: Tensor, penalties: Penalties, slots: Tensor, branches: Tensor, short: Tensor) -> Tensor:
        return sampling.penalize(logits, penalties, slots, branches, short)

    def _prefers_cublas(self, weight: Tensor) -> bool:
        def trial() -> Trial:
            versions = {"Triton": lambda x, weight: products.multiply(x, Stack.plain(weight)), "cuBLAS": F.linear}
            x = self._random(0, _TRIAL_TOKENS, weight.shape[1])
            return Trial(versions, lambda _: (x, weight.clone()), weight.nbytes)

        return self.autotuner.choose(f"{len(weight)} x {weight.shape[1]}", "Triton", trial) == "cuBLAS"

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
            passes = {"Triton": attention.attend_prefix, "flash-attention": flash}
            versions = {label: functools.partial(_attend, first_pass) for label, first_pass in passes.items()}
            mixed = inputs(0, RowInput(pages, 0, [0] * 3), tree, RowInput(pages, 0, [0]))
            return Trial(versions, lambda seed: inputs(seed, timed), 2 * mixed[1].keys.nbytes, [mixed])

        name = f"attention of {'prompts' if is_prompt else 'trees'} on {query_heads}/{cache.heads} heads of {dim}"
        return flash.takes(q, cache.keys, batch) and self.autotuner.choose(name, "Triton", trial) != "Triton"

    def _random(self, seed: int, *shape: int) -> Tensor:
        return random_tensor(shape, seed, self.device, self.dtype)


def _attend(first_pass: Callable[..., tuple[Tensor, Tensor]], q: Tensor, cache: KeyValues, batch: Batch) -> Tensor:
    scale = cache.head_dim**-0.5 * cache.scales[0]
    prefix = first_pass(q, cache.keys, cache.values, batch, scale)
    return attention.attend_paths(q, cache.keys, cache.values, batch, prefix, (scale, cache.scales[1])).flatten(1)
