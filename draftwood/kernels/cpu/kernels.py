"""The `Kernels` interface on the C library. Activations are float32 between its operations."""

from collections.abc import Sequence
from ctypes import addressof
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.kernels.cpu import delta_net, library
from draftwood.kernels.cpu.library import FORMATS
from draftwood.kernels.cpu.panels import IntegerMatrix, PackedMatrix, Packer, takes_integers
from draftwood.kernels.interface import (
    DeltaRule,
    DeltaStates,
    DenseLayer,
    Draw,
    Experts,
    Filters,
    FusedLayers,
    KeyValues,
    Matrix,
    Norm,
    Penalties,
    QuantizedMatrix,
    SharedExpert,
    TokenMasks,
)
from draftwood.kernels.layout import Batch
from draftwood.kernels.quantize import GROUP, REACHES
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding, Stack


@dataclass(frozen=True, slots=True)
class _IntegerExperts:
    gate_up: IntegerMatrix
    down: IntegerMatrix
    shared: SharedExpert | None


@dataclass(frozen=True, slots=True)
class _PackedCache(KeyValues):
    struct: library.CacheStruct


@dataclass(frozen=True, slots=True)
class _KeptStack(Stack):
    struct: library.StackStruct | None = None


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.dtype is dtype and tensor.is_contiguous()
    return tensor.data_ptr()


class CpuKernels(ReferenceKernels):
    multiplies_integers = gains_by_quantizing = True

    def __init__(self, target: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = target
        self.library = library.load(target)
        self.library.set_threads(threads)
        # Keys and values are small enough for float16, which keeps three more bits of them than bfloat16.
        self.cache_dtype = torch.float32 if dtype is torch.float32 else torch.float16
        self._packer = Packer(target)
        self._described: tuple[Batch, library.BatchStruct] | None = None
        self._delta_net = delta_net.DeltaNet(self.library)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._packer.floats(weight.to(self.dtype), None if bias is None else self.vector(bias), gated)

    def quantize(self, stack: Stack, coding: Coding, home: torch.device | None = None) -> Stack:
        if coding is Coding.FP8:
            return super().quantize(stack, coding, home)
        (count, rows), columns = stack.codes.shape[:2], stack.columns
        codes = torch.empty(count, rows, -(-columns // coding.per_item), dtype=torch.uint8)
        scales = torch.empty(count, rows, -(-columns // GROUP), dtype=torch.bfloat16)
        reaches = torch.tensor(REACHES, dtype=torch.float32)
        for number in range(count):  # One at a time, since a quantized matrix is unpacked to float32 first.
            matrix = stack.map(itemgetter(slice(number, number + 1)))
            values = (matrix.codes if matrix.coding is Coding.PLAIN else matrix.unpack()).contiguous()
            outputs, source = (codes[number].data_ptr(), scales[number].data_ptr()), (values.data_ptr(), rows, columns)
            self.library.quantize(*outputs, *source, FORMATS[values.dtype], coding, _address(reaches), len(reaches))
        return Stack(coding, columns, codes, scales, None, (1, GROUP))

    def pack_integers(self, parts: Sequence[Stack], bias: Tensor | None, *, gated: bool = False) -> Matrix | None:
        if not all(map(takes_integers, parts)):
            return None
        return self._packer.integers(parts, None if bias is None else self.vector(bias), gated)

    def pack_integer_experts(self, experts: Experts) -> Any:
        if not all(map(takes_integers, (experts.gate, experts.up, experts.down))):
            return None
        gate_up = self._packer.integers([experts.gate, experts.up], None, gated=True)
        return _IntegerExperts(gate_up, self._packer.integers([experts.down], None, gated=False), experts.shared)

    def write_rows(self, matrix: Matrix | QuantizedMatrix, rows: NDArray, stack: Stack) -> None:
        if isinstance(matrix, IntegerMatrix):
            matrix.write_rows(torch.from_numpy(rows), stack)
        else:
            super().write_rows(matrix, rows, stack)

    def embed(self, tokens: Tensor, table: Matrix, first_token: int) -> Tensor:
        out = torch.empty(tokens.shape[0], table.in_features, dtype=torch.float32)
        struct = addressof(cast(PackedMatrix, table).struct)
        self.library.embed(struct, out.data_ptr(), _address(tokens, torch.int32), tokens.shape[0], first_token)
        return out

    def linear(
        self, x: Tensor, matrix: Matrix | QuantizedMatrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = x.contiguous()
        if isinstance(matrix, QuantizedMatrix):
            return super().linear(x, matrix, norm, residual)
        rows, width = x.shape
        assert width == matrix.in_features
        out = torch.empty(rows, matrix.out_features, dtype=torch.float32)
        self.library.linear(
            addressof(cast(PackedMatrix, matrix).struct),
            out.data_ptr(),
            _address(x),
            rows,
            norm.weight.data_ptr() if norm else None,
            norm.eps if norm else 0.0,
            None if residual is None else _address(residual),
        )
        return out

    def keep(self, stack: Stack) -> Stack:
        kept = super().keep(stack)
        tensors = kept.codes, kept.scales, kept.multipliers
        formats = [0 if tensor is None else FORMATS[tensor.dtype] for tensor in tensors[:2]]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        struct = library.StackStruct(
            *addresses, *kept.codes.shape[:2], kept.columns, kept.coding, *formats, *kept.block
        )
        return _KeptStack(kept.coding, kept.columns, *tensors, kept.block, struct)

    def multiply(self, x: Tensor, stack: Stack, choices: Tensor | None = None) -> Tensor:
        assert isinstance(stack, _KeptStack) and stack.struct and x.shape[1] == stack.columns
        out = torch.empty(len(x if choices is None else choices), stack.rows, dtype=torch.float32)
        if len(x):
            chosen, repeats = None if choices is None else _address(choices, torch.int32), len(out) // len(x)
            self.library.multiply_stack(addressof(stack.struct), out.data_ptr(), _address(x), chosen, len(out), repeats)
        return out

    def gate(self, gates: Tensor, values: Tensor) -> Tensor:
        """Torch rounds the last few of a tensor's values in another way, which would depend on the batch."""
        gates, values, out = gates.contiguous(), values.contiguous(), torch.empty(gates.shape, dtype=torch.float32)
        self.library.gate_values(out.data_ptr(), _address(gates), _address(values), out.numel())
        return out

    def run_experts(self, x: Tensor, experts: Any, choices: Tensor) -> Tensor:
        if not isinstance(experts, _IntegerExperts):
            return super().run_experts(x, experts, choices)
        for matrix in experts.gate_up, experts.down:
            out, repeats = torch.empty(len(choices), matrix.out_features, dtype=torch.float32), len(choices) // len(x)
            chosen = _address(choices, torch.int32), len(choices), repeats
            self.library.multiply_integers(addressof(matrix.struct), out.data_ptr(), _address(x), *chosen)
            x = out
        return x

    def cache_bytes_per_token(self, heads: int, head_dim: int, fp8: bool = False) -> int:
        return heads * (head_dim + _padded(head_dim)) * (1 if fp8 else self.cache_dtype.itemsize)

    def new_cache(
        self, num_pages: int, heads: int, head_dim: int, fp8_scales: tuple[float, float] | None = None
    ) -> KeyValues:
        dtype, scales = torch.float8_e4m3fn if fp8_scales else self.cache_dtype, fp8_scales or (1, 1)
        entries = self.zeros((num_pages, heads, PAGE_SIZE * (head_dim + _padded(head_dim))), dtype)
        keys, values = entries.tensor_split([PAGE_SIZE * head_dim], dim=2)
        struct = library.CacheStruct(keys.data_ptr(), values.data_ptr(), heads, head_dim, FORMATS[dtype], *scales)
        return _PackedCache(keys, values, heads, head_dim, scales, struct)

    def store(self, kv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, k_norm: Norm | None) -> None:
        self.attend(kv, cache, batch, rotary, (k_norm, k_norm) if k_norm else None)  # Without any query heads.

    def attend(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        tokens, width = qkv.shape
        query_heads = width // cache.head_dim - 2 * cache.heads
        out = torch.empty(tokens, query_heads * cache.head_dim, dtype=torch.float32)
        self.library.attend(
            addressof(cast(_PackedCache, cache).struct),
            addressof(self._describe(batch)),
            out.data_ptr(),
            _address(qkv),
            query_heads,
            _address(rotary),
            rotary.shape[1],
            qk_norms[0].weight.data_ptr() if qk_norms else None,
            qk_norms[1].weight.data_ptr() if qk_norms else None,
            qk_norms[0].eps if qk_norms else 0.0,
        )
        return out

    def fuse_layers(self, layers: Sequence[DenseLayer]) -> FusedLayers | None:
        structs = (library.LayerStruct * len(layers))()
        for index, layer in enumerate(layers):
            parts: list[Any] = [layer.qkv, layer.out, layer.gate_up, layer.down, layer.cache]
            if any(isinstance(part, QuantizedMatrix) for part in parts):
                return None
            norms = layer.attention_norm, *(layer.qk_norms or (None, None)), layer.mlp_norm
            gains = (norm and norm.weight.data_ptr() for norm in norms)
            structs[index] = library.LayerStruct(
                *(addressof(part.struct) for part in parts), *gains, layer.mlp_norm.eps
            )

        def run(numbers: range, x: Tensor, batch: Batch, rotary: Tensor) -> Tensor:
            out, first = torch.empty_like(x), addressof(structs[numbers.start])
            inputs = _address(x), _address(rotary), rotary.shape[1]
            self.library.run_layers(first, len(numbers), addressof(self._describe(batch)), out.data_ptr(), *inputs)
            return out

        return run

    def move(self, cache: KeyValues, sources: Tensor, destinations: Tensor) -> None:
        struct = addressof(cast(_PackedCache, cache).struct)
        self.library.move(struct, _address(sources, torch.int32), _address(destinations, torch.int32), sources.shape[0])

    def attend_gated(
        self, qkv: Tensor, cache: KeyValues, batch: Batch, rotary: Tensor, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        (tokens, width), dim = qkv.shape, cache.head_dim
        heads = width // (2 * dim) - cache.heads
        ungated = torch.empty(tokens, width - heads * dim, dtype=torch.float32)
        self.library.drop_gates(ungated.data_ptr(), _address(qkv), tokens, width, heads, dim)
        out = self.attend(ungated, cache, batch, rotary, qk_norms)
        self.library.apply_gates(out.data_ptr(), qkv.data_ptr(), tokens, width, heads, dim)
        return out

    def settle_states(self, states: DeltaStates, rule: DeltaRule) -> DeltaStates:
        return delta_net.settle(states, rule)

    def delta_net(self, x: Tensor, rule: DeltaRule, states: DeltaStates, batch: Batch) -> Tensor:
        return self._delta_net.verify(x, rule, states, batch)

    def advance_states(self, states: DeltaStates, sources: Tensor, destinations: Tensor, paths: Tensor) -> None:
        self._delta_net.commit(states, sources, destinations, paths)

    def normalize_gated(self, x: Tensor, gates: Tensor, norm: Norm) -> Tensor:
        assert gates.dtype is torch.float32 and gates.stride(1) == 1
        out = torch.empty(gates.shape, dtype=torch.float32)
        self.library.normalize_gated(
            out.data_ptr(), _address(x), *x.shape, gates.data_ptr(), gates.stride(0), _address(norm.weight), norm.eps
        )
        return out

    def mask(self, logits: Tensor, masks: TokenMasks, first_token: int) -> None:
        table, choices = _address(masks.table, torch.uint8), _address(masks.choices, torch.int32)
        assert first_token + logits.shape[1] <= 8 * masks.table.shape[1]
        self.library.mask_logits(_address(logits), *logits.shape, table, masks.table.shape[1], choices, first_token)

    def penalize(self, logits: Tensor, penalties: Penalties, slots: Tensor, branches: Tensor, short: Tensor) -> Tensor:
        assert penalties.history.shape[1] == logits.shape[1] + 1
        tables = _address(penalties.history, torch.int32), _address(penalties.bias), _address(penalties.terms)
        nodes = _address(slots, torch.int32), _address(branches, torch.int32), branches.shape[1]
        self.library.penalize(_address(logits), *logits.shape, *tables, *nodes, _address(short, torch.int32))
        return logits

    def choose(self, logits: Tensor, draw: Draw, masks: TokenMasks | None, first_token: int) -> tuple[Tensor, Tensor]:
        assert draw.token_ids is None
        if masks:
            self.mask(logits, masks, first_token)
        rows, width = logits.shape
        best, tokens = torch.empty(rows, 1, dtype=torch.float32), torch.empty(rows, 1, dtype=torch.int32)
        terms = _address(draw.scales), _address(draw.noise_scales), _address(draw.keys, torch.int64)
        self.library.choose_tokens(
            best.data_ptr(), tokens.data_ptr(), _address(logits), rows, width, *terms, first_token
        )
        return best, tokens

    def top_scores(self, logits: Tensor, draw: Draw, first_token: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, width = logits.shape
        k = min(k, width)
        best, log_totals = torch.empty(rows, k, dtype=torch.float32), torch.empty(rows, dtype=torch.float32)
        tokens = torch.empty(rows, k, dtype=torch.int32)
        self.library.top_scores(
            best.data_ptr(),
            tokens.data_ptr(),
            log_totals.data_ptr(),
            _address(logits),
            rows,
            width,
            _address(draw.scales),
            _address(draw.noise_scales),
            _address(draw.keys, torch.int64),
            None if draw.token_ids is None else _address(draw.token_ids, torch.int32),
            first_token,
            k,
        )
        return best, tokens, log_totals

    def truncate(self, logits: Tensor, filters: Filters) -> Tensor:
        self.library.truncate_logits(
            _address(logits),
            *logits.shape,
            _address(filters.scales),
            _address(filters.top_k, torch.int32),
            _address(filters.top_p),
            _address(filters.min_p),
        )
        return logits

    def _describe(self, batch: Batch) -> library.BatchStruct:
        """The batch for C, built once for all the layers of a pass."""
        if self._described is None or self._described[0] is not batch:
            tensors = (batch.slots, batch.prefix_lengths, batch.paths, batch.row_starts, batch.page_table)
            (tokens, depth), (rows, pages) = batch.paths.shape, batch.page_table.shape
            struct = library.BatchStruct(*(_address(t, torch.int32) for t in tensors), tokens, rows, depth, pages)
            self._described = (batch, struct)
        return self._described[1]


def _padded(head_dim: int) -> int:
    return -(-head_dim // PAGE_SIZE) * PAGE_SIZE
