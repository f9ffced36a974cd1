"""Each token's experts. For few tokens, the norm, the router and the choice are one launch.

Nothing here is autotuned, since all ranks have to choose the same experts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda import dense, norms, products
from draftwood.kernels.cuda.launching import block_for, launch
from draftwood.kernels.cuda.norms import inverse_rms, normalized
from draftwood.kernels.cuda.split_k import add_splits, arrives_last
from draftwood.kernels.cuda.tiles import accumulate
from draftwood.kernels.interface import Norm, Routing
from draftwood.kernels.stacks import Stack

_MOST_FUSED = 16  # Tokens. One program chooses for them all.


@triton.jit
def _choose(
    logits, bias, choices, weights, token, count, scale, ROWS: tl.constexpr, EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr, NORMALIZES: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
):  # fmt: skip
    """For tokens [tokens, 1]. A logit past the experts' is the shared expert's."""
    expert, never, is_real = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :], float("-inf"), token < count
    logits += tl.minimum(token, count - 1) * ROWS
    scores = tl.load(logits + expert, mask=expert < EXPERTS, other=never, cache_modifier=".cg")
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranked = scores
    if bias is not None:
        ranked += tl.load(bias + expert, mask=expert < EXPERTS, other=0)
    # Even NaN has to choose distinct experts that exist.
    ranked = tl.where(expert < EXPERTS, tl.where(ranked == ranked, ranked, 0), never)
    if GROUPS_PER_TOKEN < GROUPS:
        SIZE: tl.constexpr = EXPERTS // GROUPS
        merits = tl.full(ranked.shape, never, tl.float32)  # Each expert has its group's.
        for group in range(GROUPS):
            members = tl.where(expert // SIZE == group, ranked, never)
            merit = tl.max(members, 1, keep_dims=True)
            if SIZE > 1:
                merit += tl.max(tl.where(expert == tl.argmax(members, 1)[:, None], never, members), 1, keep_dims=True)
            merits = tl.where(expert // SIZE == group, merit, merits)
        admitted = tl.full(ranked.shape, never, tl.float32)
        for _ in range(GROUPS_PER_TOKEN):
            is_member = expert // SIZE == tl.argmax(merits, 1)[:, None] // SIZE
            admitted, merits = tl.where(is_member, ranked, admitted), tl.where(is_member, never, merits)
        ranked = admitted
    place = tl.arange(0, triton.next_power_of_2(PER_TOKEN))[None, :]
    chosen, shares = (token * 0 + place).to(tl.int32), (token * place * 0).to(tl.float32)
    for number in range(PER_TOKEN):
        winner = tl.argmax(ranked, 1)[:, None]
        chosen = tl.where(place == number, winner, chosen)
        shares = tl.where(place == number, tl.sum(tl.where(expert == winner, scores, 0), 1, keep_dims=True), shares)
        ranked = tl.where(expert == winner, never, ranked)
    if NORMALIZES:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    weights += token * (PER_TOKEN + ROWS - EXPERTS)
    tl.store(choices + token * PER_TOKEN + place, chosen, mask=is_real & (place < PER_TOKEN))
    tl.store(weights + place, shares * scale, mask=is_real & (place < PER_TOKEN))
    if ROWS > EXPERTS:
        tl.store(weights + PER_TOKEN, tl.sigmoid(tl.load(logits + EXPERTS, cache_modifier=".cg")), mask=is_real)


@triton.jit(do_not_specialize=["count"])
def _route(
    logits, bias, choices, weights, count, scale, ROWS: tl.constexpr, EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr,
    NORMALIZES: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, GROUPS_PER_TOKEN: tl.constexpr,
):  # fmt: skip
    _choose(
        logits, bias, choices, weights, tl.program_id(0) + tl.zeros([1, 1], tl.int64), count, scale,
        ROWS, EXPERTS, PER_TOKEN, NORMALIZES, SIGMOID, GROUPS, GROUPS_PER_TOKEN,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _score_and_route(
    logits, bias, choices, weights, count, scale, x, norm_weight, eps, normalized_x, router, partials, counters,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr, NORMALIZES: tl.constexpr, SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr, GROUPS_PER_TOKEN: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Programs for the tiles of the router, and then one for each token that has to be normalized for the experts."""
    BLOCKS: tl.constexpr = (ROWS + WIDTH - 1) // WIDTH
    number = tl.program_id(0)
    if number < BLOCKS * SPLITS:
        block, split, token = number % BLOCKS, number // BLOCKS, tl.arange(0, HEIGHT)
        wanted, is_real = block * WIDTH + tl.arange(0, WIDTH), token < count
        factors = None if norm_weight is None else inverse_rms(x, COLUMNS, count, eps, COLUMNS, TOKENS, HEIGHT)
        sums, ups = accumulate(
            x + token * COLUMNS, is_real, factors, norm_weight, router, None, None, None, None, None, 0, wanted,
            split * SPAN, tl.minimum((split + 1) * SPAN, (COLUMNS + DEPTH - 1) // DEPTH),
            ROWS, COLUMNS, 0, 1, 1, HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
        sums, ups, is_real = add_splits(
            sums, ups, is_real, partials, block * count + token, counters + block, split, SPLITS, False, WIDTH
        )
        tl.store(logits + token[:, None] * ROWS + wanted[None, :], sums, is_real[:, None] & (wanted < ROWS)[None, :])
        if arrives_last(counters + BLOCKS, BLOCKS * SPLITS):
            _choose(
                logits, bias, choices, weights, tl.arange(0, TOKENS)[:, None], count, scale,
                ROWS, EXPERTS, PER_TOKEN, NORMALIZES, SIGMOID, GROUPS, GROUPS_PER_TOKEN,
            )  # fmt: skip
    elif norm_weight is not None:
        BLOCK: tl.constexpr = triton.next_power_of_2(COLUMNS)
        start, at = (number - BLOCKS * SPLITS) * COLUMNS, tl.arange(0, BLOCK)
        values = normalized(x + start, norm_weight, eps, COLUMNS, BLOCK)
        tl.store(normalized_x + start + at, values.to(normalized_x.dtype.element_ty), mask=at < COLUMNS)


def route(
    residual: Tensor, router: Stack, rule: Routing, bias: Tensor | None, norm: Norm, counters: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(residual)
    logits = residual.new_empty(count, router.rows, dtype=torch.float32)
    choices = logits.new_empty(count, rule.per_token, dtype=torch.int32)
    weights = logits.new_empty(count, rule.per_token + router.rows - rule.experts)
    common = logits, bias, choices, weights, count, float(rule.scale)
    settings = {
        "EXPERTS": rule.experts, "PER_TOKEN": rule.per_token, "NORMALIZES": rule.normalizes, "SIGMOID": rule.sigmoid,
        "GROUPS": rule.groups, "GROUPS_PER_TOKEN": rule.groups_per_token,
    }  # fmt: skip
    if count > _MOST_FUSED:
        x = norms.normalize(residual, norm)
        if count > dense.MOST_TOKENS:
            products.multiply(x, router, out=logits)
        else:
            dense.project(logits, x, router, counters)
        launch(_route, (count,), *common, ROWS=router.rows, **settings, num_warps=1)
        return x, choices, weights
    inputs, fused = norms.fuse_or_apply(residual.contiguous(), norm)
    x, (constants, blocks, split) = torch.empty_like(inputs) if fused else inputs, dense.tiling(inputs, router)
    launch(
        _score_and_route, (blocks * split.count + count * bool(fused),), *common, inputs, fused and fused.weight,
        norm.eps, x, router.codes, split.partials(x, blocks * count, constants["WIDTH"]), counters[: blocks + 1],
        **settings, **constants, TOKENS=block_for(count, 1), num_warps=8 if count > 4 else 4, num_stages=3,
        maxnreg=255,  # Left to itself, ptxas spills to fit more programs, of which there are too few to matter.
    )  # fmt: skip
    return x, choices, weights
