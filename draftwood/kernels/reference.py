"""The plain torch version of each operation. It defines the interface, and tuned back ends subclass it.

No operation reads a tensor's value on the host, so all of them run on meta tensors.
"""

import mmap
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.config import PAGE_SIZE
from draftwood.kernels.layout import Batch
from draftwood.kernels.noise import gumbel

_MAX_SCORES = 2**25  # Attention scores held at once, so that a long prompt cannot exhaust the device.


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's weights, in the layout of the back end that packed them.

    A gated matrix holds a gate and an up projection, and yields silu(gate) * up.
    """

    weight: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    gated: bool


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm, which kernels fuse into the operation that follows it."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class KeyValues:
    """One layer's cache, in the layout of the back end that made it."""

    keys: Tensor
    values: Tensor
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class Draw:
    """Turns each node's logits into scores: logits * scale + noise(key, token) * noise_scale."""

    scales: Tensor  # [nodes] float32
    noise_scales: Tensor  # [nodes] float32
    keys: Tensor  # [nodes] int64
    noisy: bool  # False if every noise scale is zero.


@dataclass(frozen=True, slots=True)
class Filters:
    """Top-k, then top-p over what is left, then min-p. Equal logits rank by token id."""

    scales: Tensor  # [nodes] float32, 1 / temperature
    top_k: Tensor  # [nodes] int32, at least 1
    top_p: Tensor  # [nodes] float32
    min_p: Tensor  # [nodes] float32


@dataclass(frozen=True, slots=True)
class TokenMasks:
    table: Tensor  # [masks, bytes] uint8, a bit for each token of the whole vocabulary, the lowest first
    choices: Tensor  # [nodes] int32, a row of the table, or -1 for none


class Kernels:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # 16-bit arithmetic is slow on most CPUs, so there the weights are only rounded to `dtype`.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self.cache_dtype = self.activation_dtype

    def vector(self, weight: Tensor) -> Tensor:
        """Take a norm's weight or a bias onto the device."""
        return weight.to(self.dtype).to(self.device, self.activation_dtype, copy=True).contiguous()

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take a weight [out, in] onto the device. If gated, the first half of its rows is the gate."""
        out_features = len(weight) // 2 if gated else len(weight)
        bias = None if bias is None else self.vector(bias)
        return Matrix(self.vector(weight), bias, out_features, weight.shape[1], gated)

    def embed(self, tokens: Tensor, table: Matrix, first_token: int) -> Tensor:
        """Rows [tokens, width] of a table that starts at `first_token`; zeros for tokens outside it."""
        rows = tokens - first_token
        inside = (rows >= 0) & (rows < table.out_features)
        return F.embedding(rows * inside, table.weight) * inside[:, None]

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """residual + matrix(norm(x)), for x [tokens, in]."""
        y = F.linear(_rms_norm(x, norm) if norm else x, matrix.weight, matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = F.silu(gate) * up
        return y if residual is None else y + residual

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """For a norm that no single operation follows."""
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def cache_bytes_per_token(self, heads: int, head_dim: int) -> int:
        return 2 * heads * head_dim * self.cache_dtype.itemsize

    def new_cache(self, num_pages: int, heads: int, head_dim: int) -> KeyValues:
        shape = (num_pages * PAGE_SIZE, heads, head_dim)
        return KeyValues(self._zeros(shape), self._zeros(shape), heads, head_dim)

    def store(self, kv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, k_norm: Norm | None) -> None:
        """The cache write of `attend` alone. kv is [tokens, 2 * KV heads * head_dim] and may be overwritten."""
        k, v = kv.unflatten(1, (2, cache.heads, cache.head_dim)).unbind(1)
        cache.keys[batch.slots] = _rotate(_rms_norm(k, k_norm) if k_norm else k, rotary).to(self.cache_dtype)
        cache.values[batch.slots] = v.to(self.cache_dtype)

    def attend(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Normalize and rotate queries and keys, write keys and values to their slots, and attend.

        qkv is [tokens, (query heads + 2 * KV heads) * head_dim] and may be overwritten. rotary is float32
        [tokens, head_dim]: cosines, then sines. Returns [tokens, query heads * head_dim].
        """
        kv_width = 2 * cache.heads * cache.head_dim
        self.store(qkv[:, -kv_width:], cache, batch, rotary, qk_norms and qk_norms[1])
        q = qkv[:, :-kv_width].unflatten(1, (-1, cache.head_dim))
        if qk_norms:
            q = _rms_norm(q, qk_norms[0])
        q = _rotate(q, rotary).unflatten(1, (cache.heads, -1)) * cache.head_dim**-0.5  # [tokens, heads, group, dim]

        outputs = []
        for row, (first, end, length) in enumerate(batch.extents):
            positions = torch.arange(length, device=self.device)
            prefix = batch.page_table[row, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            keys, values = cache.keys[prefix].float(), cache.values[prefix].float()
            step = max(1, _MAX_SCORES // (q.shape[1] * q.shape[2] * (length + batch.paths.shape[1])))
            for block in (slice(start, min(start + step, end)) for start in range(first, end, step)):
                paths = batch.paths[block]
                hidden = torch.cat([positions >= batch.prefix_lengths[block, None], paths < 0], dim=1)
                paths = torch.where(paths < 0, batch.slots[block, None], paths)  # Padding must read finite values.
                on_prefix = torch.einsum("thgd,phd->thgp", q[block], keys)
                on_path = torch.einsum("thgd,tphd->thgp", q[block], cache.keys[paths].float())
                scores = torch.cat([on_prefix, on_path], dim=-1).masked_fill(hidden[:, None, None], -torch.inf)
                on_prefix, on_path = scores.softmax(dim=-1).split([length, paths.shape[1]], dim=-1)
                outputs.append(
                    torch.einsum("thgp,phd->thgd", on_prefix, values)
                    + torch.einsum("thgp,tphd->thgd", on_path, cache.values[paths].float())
                )
        return torch.cat(outputs).flatten(1).to(qkv.dtype)

    def move(self, cache: KeyValues, sources: Tensor, destinations: Tensor) -> None:
        """Copy cache entries between int32 slots. No destination is another entry's source."""
        cache.keys[destinations] = cache.keys[sources]
        cache.values[destinations] = cache.values[sources]

    def mask(self, logits: Tensor, masks: TokenMasks, first_token: int) -> None:
        """Set to -inf what the masks forbid, in float32 logits [nodes, tokens] that start at `first_token`."""
        token_ids = torch.arange(first_token, first_token + logits.shape[1], device=logits.device)
        forbidden = (masks.table[:, token_ids >> 3] >> (token_ids & 7).byte()) & 1 == 0  # [masks, tokens]
        logits.masked_fill_(forbidden[masks.choices] & (masks.choices >= 0)[:, None], -torch.inf)

    def top_scores(self, logits: Tensor, draw: Draw, first_token: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The k best scores of float32 logits [nodes, tokens] that start at `first_token`.

        Returns scores [nodes, k], their int32 token ids (the lower on a tie), and log-sum-exp of all scores [nodes].
        """
        scores = logits * draw.scales[:, None]
        if draw.noisy:
            token_ids = torch.arange(first_token, first_token + logits.shape[1], device=logits.device)
            scores = scores + gumbel(draw.keys, token_ids) * draw.noise_scales[:, None]
        best, columns = scores.max(1, keepdim=True) if k == 1 else scores.sort(dim=1, descending=True, stable=True)
        return best[:, :k], (columns[:, :k] + first_token).int(), scores.logsumexp(dim=1)

    def truncate(self, logits: Tensor, filters: Filters) -> Tensor:
        """Set to -inf what the filters drop from float32 logits [nodes, vocabulary], which may be overwritten."""
        ranked, order = logits.sort(dim=1, descending=True, stable=True)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        keep = ranks < filters.top_k[:, None]
        weights = ((ranked - ranked[:, :1]) * filters.scales[:, None]).double().exp() * keep
        running = weights.cumsum(dim=1)
        top_p = filters.top_p[:, None]
        keep &= (running - weights < top_p * running[:, -1:]) | (top_p >= 1) | (ranks == 0)
        keep &= weights >= filters.min_p[:, None]
        return logits.scatter(1, order, ranked.masked_fill(~keep, -torch.inf))

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=self.cache_dtype, device=self.device)
        # Fresh mappings read as zeros and take memory only where written, so an idle cache costs nothing.
        memory = mmap.mmap(-1, torch.Size(shape).numel() * self.cache_dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=self.cache_dtype).view(shape)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Rotate the pairs (j, j + dim / 2) of x [tokens, heads, dim], giving float32."""
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
