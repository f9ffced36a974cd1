"""NVFP4 experts on SM120's block-scaled tensor cores, as accurate as in 16 bits.

Those cores need both operands in NVFP4, and rounding an activation to it costs a tenth of its value. So an activation
is split into NVFP4 terms, each of which rounds what the earlier ones left. The weights enter as they are stored, but
for the signs of their scales, which NVFP4 does not use. Only gate and up run this way: a rank's down is so shallow that
it is bound by writing its outputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch
from draftwood.kernels.cuda.products import group, multiply
from draftwood.kernels.driver import is_sm120
from draftwood.kernels.interface import Experts
from draftwood.kernels.stacks import Coding

_TERMS = 3  # An expert's output is off by 15% with one, 1.4% with two and 0.27% with three. In bfloat16 it is 0.24%.
_HEIGHT, _WIDTH, _DEPTH = 64, 128, 128  # A tile's products, rows and columns. One binary serves any number of tokens.


@triton.jit
def _round(values):
    """NVFP4 for blocks [blocks, 16] within 6 * 448 of zero: E2M1 codes, E4M3 scales, and the values they stand for."""
    # A scale is rounded up to a normal E4M3 number, so that nothing is clipped.
    bits = (tl.maximum(tl.max(tl.abs(values), 1) / 6, 2.0**-6).to(tl.int32, bitcast=True) + 0xFFFFF) >> 20
    scales = (bits << 20).to(tl.float32, bitcast=True)[:, None]
    sizes = tl.abs(values) * (1 / scales)
    # E2M1 counts in halves up to 2, in ones up to 4, and in twos up to 6.
    codes = tl.floor(tl.minimum(tl.minimum(2 * sizes, sizes + 2), sizes / 2 + 4) + 0.5)
    rounded = tl.maximum(tl.maximum(codes / 2, codes - 2), 2 * codes - 8) * scales
    is_negative = values < 0
    codes = codes.to(tl.int32) | tl.where(is_negative, 8, 0)
    return codes, bits - ((127 - 7) << 3), tl.where(is_negative, -rounded, rounded)


@triton.jit
def _split(codes, scales, units, x, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, TERMS: tl.constexpr):
    """Each token has a unit of its own, so that no result depends on the batch."""
    token, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    is_real = blocks < COLUMNS // 16
    at = token * COLUMNS + blocks[:, None] * 16 + tl.arange(0, 16)[None, :]
    rest = tl.load(x + at, mask=is_real[:, None], other=0).to(tl.float32)
    unit = tl.maximum(tl.max(tl.abs(rest)) / 2048, 2.0**-100)
    tl.store(units + token, unit + 0 * tl.sum(rest))  # No code stands for a NaN, so the unit carries it.
    rest *= 1 / unit
    for term in tl.static_range(TERMS):
        nibbles, factors, rounded = _round(rest)
        low, high = tl.split(tl.reshape(nibbles, BLOCKS, 8, 2))
        places = (token * TERMS + term) * (COLUMNS // 16) + blocks
        tl.store(codes + places[:, None] * 8 + tl.arange(0, 8)[None, :], low | high << 4, mask=is_real[:, None])
        tl.store(scales + places, factors, mask=is_real)
        rest -= rounded


@triton.jit
def _tile(codes, scales, rows, step, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Codes [rows, DEPTH / 2] and scales [rows, DEPTH / 16] from the column `step * DEPTH` on."""
    codes += rows[:, None] * (COLUMNS // 2) + step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
    scales += rows[:, None] * (COLUMNS // 16) + step * (DEPTH // 16) + tl.arange(0, DEPTH // 16)[None, :]
    return tl.load(codes), tl.load(scales)


@triton.jit
def _gate_terms(
    out, codes, scales, units, gate_codes, gate_scales, gate_multipliers, up_codes, up_scales, up_multipliers, order,
    tiles, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, place = tiles + 4 * (1 + tl.program_id(0)), tl.arange(0, HEIGHT)
    size = tl.load(tile + 2)
    if size == 0:
        return
    expert = tl.load(tile).to(tl.int64)
    product = tl.load(order + tl.load(tile + 1) + tl.minimum(place, size - 1)).to(tl.int64)
    token, wanted = product // PER_TOKEN, tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    rows = expert * ROWS + tl.minimum(wanted, ROWS - 1)
    gates, ups = tl.zeros([WIDTH, HEIGHT], tl.float32), tl.zeros([WIDTH, HEIGHT], tl.float32)
    for step in range(COLUMNS // DEPTH):
        gate, gate_scale = _tile(gate_codes, gate_scales, rows, step, COLUMNS, DEPTH)
        up, up_scale = _tile(up_codes, up_scales, rows, step, COLUMNS, DEPTH)
        for term in tl.static_range(TERMS):
            x, x_scale = _tile(codes, scales, token * TERMS + term, step, COLUMNS, DEPTH)
            gates = tl.dot_scaled(gate, gate_scale, "e2m1", tl.trans(x), x_scale, "e2m1", gates)
            ups = tl.dot_scaled(up, up_scale, "e2m1", tl.trans(x), x_scale, "e2m1", ups)
    unit = tl.load(units + token)[None, :]
    gates *= unit * tl.load(gate_multipliers + expert)
    ups *= unit * tl.load(up_multipliers + expert)
    is_kept = (wanted < ROWS)[:, None] & (place < size)[None, :]
    tl.store(out + product[None, :] * ROWS + wanted[:, None], gates * tl.sigmoid(gates) * ups, mask=is_kept)


def may_take(experts: Experts, device: torch.device) -> bool:
    """The meta device stands for an SM120 card."""
    fits = experts.gate.columns % _DEPTH == 0 and all(
        stack.coding is Coding.NVFP4 and stack.block == (1, 16) and stack.multipliers is not None
        and stack.scales is not None and stack.scales.dtype is torch.float8_e4m3fn
        for stack in (experts.gate, experts.up)
    )  # fmt: skip
    return fits and (device.type == "meta" or is_sm120(device))


def outputs_of(x: Tensor, experts: Experts, choices: Tensor) -> Tensor:
    """The outputs [tokens * per_token, hidden] of the chosen experts, in the order of `choices.flatten()`."""
    (tokens, columns), rows = x.shape, experts.gate.rows
    codes, scales = (x.new_empty(tokens, _TERMS, columns // per_byte, dtype=torch.uint8) for per_byte in (2, 16))
    units = x.new_empty(tokens, dtype=torch.float32)
    launch(
        _split, (tokens,), codes, scales, units, x.contiguous(),
        COLUMNS=columns, BLOCKS=block_for(columns // 16), TERMS=_TERMS, num_warps=8,
    )  # fmt: skip
    groups, inner = group(choices.flatten(), len(experts.gate.codes), _HEIGHT), x.new_empty(choices.numel(), rows)
    launch(
        _gate_terms, (len(groups.tiles) - 1, blocks_in(rows, _WIDTH)), inner, codes, scales.view(torch.float8_e4m3fn),
        units, *experts.gate.tensors, *experts.up.tensors, groups.order, groups.tiles,
        PER_TOKEN=choices.shape[1], ROWS=rows, COLUMNS=columns, TERMS=_TERMS, HEIGHT=_HEIGHT, WIDTH=_WIDTH,
        DEPTH=_DEPTH, num_warps=8, num_stages=3,
    )  # fmt: skip
    return multiply(inner, experts.down, groups)
