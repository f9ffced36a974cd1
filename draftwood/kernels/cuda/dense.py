"""Linear layers. For few tokens, the norm, the product, the bias, the gate and the residual are one launch."""

from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda import norms, pointwise, products
from draftwood.kernels.cuda.autotune import Autotuner, Trial, random_tensor
from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.norms import inverse_rms
from draftwood.kernels.cuda.split_k import Split, add_splits
from draftwood.kernels.cuda.tiles import accumulate, can_pair, format_of, name_of, operands, stacks_of
from draftwood.kernels.interface import Matrix, Norm, QuantizedMatrix
from draftwood.kernels.stacks import Stack

MOST_TOKENS = 64  # With more, a product is bound by arithmetic.

AnyMatrix = Matrix | QuantizedMatrix


@triton.jit(do_not_specialize=["count"])
def _project(
    out, x, norm_weight, codes, scales, multipliers, up_codes, up_scales, up_multipliers, bias, residual, partials,
    counters, count, x_stride, out_stride, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CODING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, TOKENS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    block, split, token = tl.program_id(0), tl.program_id(1), tl.arange(0, HEIGHT)
    wanted, is_real = block * WIDTH + tl.arange(0, WIDTH), token < count
    scale = None if norm_weight is None else inverse_rms(x, x_stride, count, eps, COLUMNS, TOKENS, HEIGHT)
    sums, ups = accumulate(
        x + token * x_stride, is_real, scale, norm_weight, codes, scales, multipliers, up_codes, up_scales,
        up_multipliers, tl.zeros([], tl.int64), wanted, split * SPAN,
        tl.minimum((split + 1) * SPAN, (COLUMNS + DEPTH - 1) // DEPTH),
        ROWS, COLUMNS, CODING, BLOCK_ROWS, BLOCK_COLUMNS, HEIGHT, WIDTH, DEPTH,
    )  # fmt: skip
    sums, ups, is_real = add_splits(
        sums,
        ups,
        is_real,
        partials,
        block * count + token,
        counters + block,
        split,
        SPLITS,
        up_codes is not None,
        WIDTH,
    )
    if bias is not None:
        sums += tl.load(bias + wanted, mask=wanted < ROWS, other=0).to(tl.float32)[None, :]
        if up_codes is not None:
            ups += tl.load(bias + ROWS + wanted, mask=wanted < ROWS, other=0).to(tl.float32)[None, :]
    if up_codes is not None:
        sums *= tl.sigmoid(sums) * ups
    places, is_kept = token[:, None] * out_stride + wanted[None, :], is_real[:, None] & (wanted < ROWS)[None, :]
    if residual is not None:
        sums += tl.load(residual + places, mask=is_kept, other=0).to(tl.float32)
    tl.store(out + places, sums.to(out.dtype.element_ty), mask=is_kept)


def tiling(x: Tensor, stack: Stack) -> tuple[dict[str, int], int, Split]:
    """The constants of `accumulate` for all of x at once, the blocks of rows, and the split of the columns."""
    height = block_for(len(x))
    width, depth = max(height, 32), 32 if x.itemsize > 2 else 128 if height <= 32 else 64
    depth, blocks = min(depth, block_for(stack.columns, 32)), blocks_in(stack.rows, width)
    split = Split.of(blocks_in(stack.columns, depth), blocks)
    shape = {"ROWS": stack.rows, "COLUMNS": stack.columns, "HEIGHT": height, "WIDTH": width, "DEPTH": depth}
    return shape | {"SPLITS": split.count, "SPAN": split.span}, blocks, split


def project(
    out: Tensor,
    x: Tensor,
    stack: Stack,
    counters: Tensor,
    *,
    up: Stack | None = None,
    norm: Norm | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """For at most `MOST_TOKENS`. The residual has the strides of `out`."""
    constants, blocks, split = tiling(x, stack)
    partials = split.partials(x, blocks * len(x), constants["WIDTH"] * (2 if up else 1))
    launch(
        _project, (blocks, split.count), out, x, norm and norm.weight, *operands(stack), *operands(up), bias, residual,
        partials, counters[:blocks], len(x), x.stride(0), out.stride(0), norm.eps if norm else 0.0,
        **constants, **format_of(stack), TOKENS=block_for(len(x), 1) if norm else 0, num_stages=3,
        num_warps=8 if len(x) > 32 else 4,
    )  # fmt: skip
    return out


class DenseKernels:
    def __init__(self, autotuner: Autotuner, counters: Tensor) -> None:
        self._autotuner, self._counters = autotuner, counters
        self.versions = {"cuBLAS": _in_cublas, "plain Triton": _in_triton, "fused Triton": self._fused}

    def linear(self, x: Tensor, matrix: AnyMatrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        if not 0 < len(x) <= MOST_TOKENS or (matrix.gated and not can_pair(*stacks_of(matrix))):
            return (_in_cublas if isinstance(matrix, Matrix) else _in_triton)(x, matrix, norm, residual)
        return self.versions[self._choose(x, matrix, norm, residual)](x, matrix, norm, residual)

    def _fused(self, x: Tensor, matrix: AnyMatrix, norm: Norm | None, residual: Tensor | None) -> Tensor:
        (x, norm), parts = norms.fuse_or_apply(x if x.stride(1) == 1 else x.contiguous(), norm), stacks_of(matrix)
        residual = None if residual is None else residual.contiguous()
        if matrix.gated:
            (gate, up), out = parts, x.new_empty(len(x), parts[0].rows)
            return project(out, x, gate, self._counters, up=up, norm=norm, bias=matrix.bias, residual=residual)
        out, start = x.new_empty(len(x), sum(part.rows for part in parts)), 0
        for part in parts:
            rows, start = slice(start, start + part.rows), start + part.rows
            bias, own = (None if each is None else each[..., rows] for each in (matrix.bias, residual))
            project(out[:, rows], x, part, self._counters, norm=norm, bias=bias, residual=own)
        return out

    def _choose(self, x: Tensor, matrix: AnyMatrix, norm: Norm | None, residual: Tensor | None) -> str:
        """For each binary of the fused kernel."""
        tokens, parts = block_for(len(x), 1 if norm or len(x) == 1 else 16), stacks_of(matrix)

        def trial() -> Trial:
            inputs = random_tensor((tokens, x.shape[1]), 0, x.device, x.dtype)
            added = None if residual is None else residual.new_zeros(tokens, residual.shape[1])
            versions = {
                label: version
                for label, version in self.versions.items()
                if version is not _in_cublas or isinstance(matrix, Matrix)
            }
            return Trial(versions, lambda _: (inputs, _copy(matrix), norm, added), sum(part.nbytes for part in parts))

        shape = " and ".join(map(name_of, parts))
        extras = {"a norm": norm, "a bias": matrix.bias, "a gate": matrix.gated or None, "a residual": residual}
        name = ", ".join([shape, *(label for label, extra in extras.items() if extra is not None)])
        return self._autotuner.choose(f"{name}, at {tokens} tokens", "fused Triton", trial)


def _in_triton(x: Tensor, matrix: AnyMatrix, norm: Norm | None, residual: Tensor | None) -> Tensor:
    x, parts = norms.normalize(x, norm) if norm else x, stacks_of(matrix)
    y = x.new_empty(len(x), sum(widths := [part.rows for part in parts]))
    for part, out in zip(parts, y.split(widths, dim=1), strict=True):
        products.multiply(x, part, out=out)
    return _finish(y if matrix.bias is None else y.add_(matrix.bias), matrix, residual)


def _in_cublas(x: Tensor, matrix: AnyMatrix, norm: Norm | None, residual: Tensor | None) -> Tensor:
    assert isinstance(matrix, Matrix)
    return _finish(F.linear(norms.normalize(x, norm) if norm else x, matrix.weight, matrix.bias), matrix, residual)


def _finish(y: Tensor, matrix: AnyMatrix, residual: Tensor | None) -> Tensor:
    y = pointwise.gate(y) if matrix.gated else y
    return y if residual is None else y.add_(residual)


def _copy(matrix: AnyMatrix) -> AnyMatrix:
    if isinstance(matrix, Matrix):
        return replace(matrix, weight=matrix.weight.clone())
    return replace(matrix, parts=tuple(part.map(torch.clone) for part in matrix.parts))
