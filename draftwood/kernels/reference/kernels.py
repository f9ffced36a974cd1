"""The reference back end. The tuned ones subclass it, so that what they lack still runs."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels import stacks
from draftwood.kernels.interface import (
    IN_PROMPT,
    IS_END,
    ONE_USE,
    DeltaRule,
    DeltaStates,
    DenseLayer,
    Draw,
    Experts,
    Filters,
    FusedLayers,
    Kernels,
    KeyValues,
    LatentRule,
    Matrix,
    Norm,
    Penalties,
    QuantizedMatrix,
    Routing,
    TokenMasks,
)
from draftwood.kernels.layout import Batch, upload
from draftwood.kernels.moments import CudaMoment, Moment
from draftwood.kernels.quantize import quantize
from draftwood.kernels.reference import attention, delta_net, latent, routing
from draftwood.kernels.sampling.noise import gumbel
from draftwood.kernels.stacks import Coding, Stack

MAX_SORTED = 2**23  # Logits in one sort. Top-p holds about 42 bytes for each.


def row_slices(rows: int, width: int) -> list[slice]:
    """Runs of rows with at most `MAX_SORTED` entries, so that memory does not grow with nodes * vocabulary."""
    step = max(MAX_SORTED // width, 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.notes, self.fallbacks = device, dtype, [], []
        # 16-bit arithmetic is slow on most CPUs, so there the weights are only rounded to `dtype`.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self.cache_dtype = self.activation_dtype
        self.is_asynchronous = device.type == "cuda"

    def now(self) -> Moment:
        return CudaMoment() if self.device.type == "cuda" else Moment()

    def end_tuning(self) -> None:
        pass

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype).to(self.device, self.activation_dtype, copy=True).contiguous()

    def keep(self, stack: Stack) -> Stack:
        dtype = self.dtype if stack.coding is Coding.PLAIN else None
        return stack.map(lambda tensor: tensor.to(self.device, dtype).contiguous())

    def quantize(self, stack: Stack, coding: Coding, home: torch.device | None = None) -> Stack:
        return quantize(stack, coding, self.device, home)

    def pack_integers(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | None:
        return None

    def pack_integer_experts(self, experts: Experts) -> Any:
        return None

    def write_rows(self, matrix: Matrix | QuantizedMatrix, rows: NDArray, stack: Stack) -> None:
        assert isinstance(matrix, QuantizedMatrix)
        places = upload(rows, np.int64, self.device)
        for own, new in zip(matrix.parts[0].tensors, stack.tensors, strict=True):
            new = new.pin_memory() if self.device.type == "cuda" else new
            own.index_copy_(1, places, new.to(self.device, non_blocking=True))

    def settle_experts(self, experts: Experts, per_token: int) -> Any:
        return experts

    def cache_bytes_per_token(self, heads: int, head_dim: int, fp8: bool = False) -> int:
        return 2 * heads * head_dim * (1 if fp8 else self.cache_dtype.itemsize)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # Fresh mappings read as zeros and take memory only where written, so an idle cache costs nothing.
        memory = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        out_features = len(weight) // 2 if gated else len(weight)
        bias = None if bias is None else self.vector(bias)
        return Matrix(self.vector(weight), bias, out_features, weight.shape[1], gated)

    def embed(self, tokens: Tensor, table: Matrix, first_token: int) -> Tensor:
        rows = tokens - first_token
        inside = (rows >= 0) & (rows < table.out_features)
        return F.embedding(rows * inside, table.weight) * inside[:, None]

    def linear(
        self, x: Tensor, matrix: Matrix | QuantizedMatrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = _rms_norm(x, norm) if norm else x
        if isinstance(matrix, Matrix):
            y = F.linear(x, matrix.weight, matrix.bias)
        else:
            y = torch.cat([self.multiply(x, part) for part in matrix.parts], dim=1)
            y = y if matrix.bias is None else y + matrix.bias
        y = self.gate(*y.chunk(2, dim=-1)) if matrix.gated else y
        return y if residual is None else y + residual

    def gate(self, gates: Tensor, values: Tensor) -> Tensor:
        return F.silu(gates) * values

    def multiply(self, x: Tensor, stack: Stack, choices: Tensor | None = None) -> Tensor:
        return stacks.multiply(x, stack, choices)

    def route(
        self, residual: Tensor, router: Matrix, rule: Routing, bias: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = self.normalize(residual, norm)
        logits = self.linear(x, router) if x.dtype is torch.float32 else F.linear(x.float(), router.weight.float())
        choices, weights = routing.route(logits[:, : rule.experts], rule, bias)
        if router.out_features > rule.experts:
            weights = torch.cat([weights, logits[:, rule.experts :].sigmoid()], dim=1)
        return x, choices, weights

    def mix_experts(
        self, x: Tensor, experts: Any, choices: Tensor, weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        per_token, outputs = (
            choices.shape[1],
            self.run_experts(x, experts, choices.flatten()).unflatten(0, choices.shape),
        )
        y = (outputs * weights[:, :per_token, None]).sum(dim=1)
        if experts.shared:
            shared = self.linear(self.linear(x, experts.shared.gate_up), experts.shared.down)
            y += shared * weights[:, per_token:] if weights.shape[1] > per_token else shared
        return (y if residual is None else y + residual).to(x.dtype)

    def run_experts(self, x: Tensor, experts: Any, choices: Tensor) -> Tensor:
        """The output of each of the flat choices."""
        inner = self.gate(self.multiply(x, experts.gate, choices), self.multiply(x, experts.up, choices))
        return self.multiply(inner, experts.down, choices)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if x.dtype is not norm.weight.dtype:
            return _rms_norm(x, norm)
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def normalize_gated(self, x: Tensor, gates: Tensor, norm: Norm) -> Tensor:
        return self.normalize(x.to(gates.dtype), norm).flatten(1).contiguous() * F.silu(gates)

    def new_cache(
        self, num_pages: int, heads: int, head_dim: int, fp8_scales: tuple[float, float] | None = None
    ) -> KeyValues:
        shape, dtype = (num_pages * PAGE_SIZE, heads, head_dim), torch.float8_e4m3fn if fp8_scales else self.cache_dtype
        return KeyValues(self.zeros(shape, dtype), self.zeros(shape, dtype), heads, head_dim, fp8_scales or (1, 1))

    def store(self, kv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, k_norm: Norm | None) -> None:
        k, v = kv.unflatten(1, (2, cache.heads, cache.head_dim)).unbind(1)
        k = attention.rotate(_rms_norm(k, k_norm) if k_norm else k, rotary)
        attention.write(cache.keys, batch.slots, k / cache.scales[0])
        attention.write(cache.values, batch.slots, v.float() / cache.scales[1])

    def attend(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        kv_width = 2 * cache.heads * cache.head_dim
        self.store(qkv[:, -kv_width:], cache, batch, rotary, qk_norms and qk_norms[1])
        q = qkv[:, :-kv_width].unflatten(1, (-1, cache.head_dim))
        q = attention.rotate(_rms_norm(q, qk_norms[0]) if qk_norms else q, rotary)
        q = q.unflatten(1, (cache.heads, -1)) * (cache.head_dim**-0.5 * cache.scales[0])
        return (attention.attend(q, cache.keys, cache.values, batch) * cache.scales[1]).flatten(1).to(qkv.dtype)

    def attend_gated(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        q, gates, kv = attention.split_gates(qkv, cache)
        mixed = self.attend(torch.cat([q.flatten(1), kv], dim=1), cache, batch, rotary, qk_norms)
        return mixed * gates.flatten(1).sigmoid()

    def fuse_layers(self, layers: Sequence[DenseLayer]) -> FusedLayers | None:
        return None

    def store_latents(self, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor) -> None:
        latents, keys = entries.tensor_split([rule.rank], dim=1)
        latent.store(self.normalize(latents, rule.norm), keys, rule, cache, batch, rotary)

    def attend_latents(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        self.store_latents(entries, rule, cache, batch, rotary)
        return latent.attend(queries, rule, cache, batch, rotary)

    def absorb_queries(
        self, queries: Tensor, entries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch, rotary: Tensor
    ) -> Tensor:
        self.store_latents(entries, rule, cache, batch, rotary)
        return latent.absorb(queries, rule, rotary).to(queries.dtype)

    def attend_partial(self, queries: Tensor, rule: LatentRule, cache: Tensor, batch: Batch) -> Tensor:
        return latent.attend_partial(queries, rule, cache, batch)

    def merge_partials(self, partials: Tensor, rule: LatentRule) -> Tensor:
        return latent.merge_partials(partials, rule)

    def settle_states(self, states: DeltaStates, rule: DeltaRule) -> DeltaStates:
        return states

    def delta_net(self, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
        return delta_net.verify(x, rule, states, batch)

    def advance_states(self, states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
        delta_net.commit(states, sources, destinations, paths)

    def move(self, cache: KeyValues, sources: Tensor, destinations: Tensor) -> None:
        for entries in cache.keys, cache.values:
            ReferenceKernels.move_latents(self, entries, sources, destinations)

    def move_latents(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        # No move is that of the last slot onto itself. If there are moves at all, that is a scratch slot.
        cache[destinations] = cache[torch.where(destinations < 0, destinations, sources)]

    def penalize(self, logits: Tensor, penalties: Penalties, slots: Tensor, branches: Tensor, short: Tensor) -> Tensor:
        for nodes in row_slices(*logits.shape):
            own, values, drafts = slots[nodes], logits[nodes], branches[nodes]
            history = penalties.history[own].scatter_add_(1, drafts.long(), torch.full_like(drafts, ONE_USE))[:, :-1]
            is_active, repetition, frequency, presence = penalties.terms[own, :, None].unbind(1)
            # As in transformers and OpenAI's API: repetition looks at the prompt too, frequency and presence do not.
            factors, uses = torch.where(history >= IN_PROMPT, repetition, 1), history // ONE_USE
            shifts = penalties.bias[own, :-1] - frequency * uses - presence * (uses > 0)
            shifts.masked_fill_((history & IS_END) * short[nodes, None] > 0, -torch.inf)
            penalized = torch.where(values > 0, values / factors, values * factors) + shifts
            values.copy_(torch.where(is_active > 0, penalized, values))
        return logits

    def choose(self, logits: Tensor, draw: Draw, masks: TokenMasks | None, first_token: int) -> tuple[Tensor, Tensor]:
        if masks:
            self.mask(logits, masks, first_token)
        return self.top_scores(logits, draw, first_token, 1)[:2]

    def mask(self, logits: Tensor, masks: TokenMasks, first_token: int) -> None:
        token_ids = torch.arange(first_token, first_token + logits.shape[1], device=logits.device)
        forbidden = (masks.table[:, token_ids >> 3] >> (token_ids & 7).byte()) & 1 == 0  # [masks, tokens]
        logits.masked_fill_(forbidden[masks.choices] & (masks.choices >= 0)[:, None], -torch.inf)

    def top_scores(self, logits: Tensor, draw: Draw, first_token: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        scores = logits * draw.scales[:, None]
        if draw.noisy:
            token_ids = torch.arange(first_token, first_token + logits.shape[1], device=logits.device)
            token_ids = token_ids if draw.token_ids is None else draw.token_ids.long()
            scores = scores + gumbel(draw.keys, token_ids) * draw.noise_scales[:, None]
        best, columns = scores.max(1, keepdim=True) if k == 1 else scores.sort(dim=1, descending=True, stable=True)
        return best[:, :k], (columns[:, :k] + first_token).int(), scores.logsumexp(dim=1)

    def truncate(self, logits: Tensor, filters: Filters) -> Tensor:
        for nodes in row_slices(*logits.shape):
            _truncate(logits[nodes], filters[nodes])
        return logits


def _truncate(logits: Tensor, filters: Filters) -> None:
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    keep = ranks < filters.top_k[:, None]
    weights = ((ranked - ranked[:, :1]) * filters.scales[:, None]).double().exp() * keep
    running = weights.cumsum(dim=1)
    top_p = filters.top_p[:, None]
    keep &= (running - weights < top_p * running[:, -1:]) | (top_p >= 1) | (ranks == 0)
    keep &= weights >= filters.min_p[:, None]
    logits.scatter_(1, order, ranked.masked_fill(~keep, -torch.inf))


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight).to(x.dtype)
