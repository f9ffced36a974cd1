"""Runs every operation of a back end on small seeded inputs, to compare it with the reference at start-up."""

import torch
from torch import Tensor

from draftwood.kernels.layout import Query, RowInput, build_batch, build_queries
from draftwood.kernels.reference import Draw, Filters, Kernels, Norm, TokenMasks
from draftwood.kernels.stacks import Coding, Stack

_TOLERANCE = 5e-3  # Of the largest value. A float16 cache accounts for a tenth of that.


def disagreements(kernels: Kernels) -> list[str]:
    """The operations whose results differ from the reference's."""
    expected, found = _exercise(Kernels(kernels.device, kernels.dtype)), _exercise(kernels)
    return [
        name
        for name, value in expected.items()
        if not (found[name] - value).abs().max() <= _TOLERANCE * value.abs().max()
    ]


def _exercise(kernels: Kernels) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(kernels.device)

    def tensor(*values: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=kernels.device)

    results = {}
    norm = Norm(kernels.vector(random(72)), 1e-5)
    plain, gated = kernels.pack(random(70, 72), random(70)), kernels.pack(random(100, 72), gated=True)
    results["embed"] = kernels.embed(tensor(3, 45, 79, 80, dtype=torch.int32), plain, 10)
    heights = [*range(1, 13), 29]  # Each tile height is code of its own.
    results["linear"] = torch.cat([kernels.linear(random(n, 72), plain, None, random(n, 70)) for n in heights])
    results["gated linear"] = kernels.linear(random(5, 72), gated, norm)

    cache, head_norm = kernels.new_cache(5, 2, 32), Norm(kernels.vector(random(32)), 1e-5)
    first = [RowInput([2, 0], 0, [0] * 19, [0] * 3, [[64], [65], [64, 66]]), RowInput([1], 0, [0])]
    for name, rows in {"attend": first, "move": [RowInput([2, 0], 21, [0])]}.items():
        batch = build_batch(rows, [], kernels.device)
        count = len(batch.tokens)
        results[name] = kernels.attend(random(count, 10 * 32), cache, batch, random(count, 32), (head_norm, head_norm))
        kernels.move(cache, tensor(64, 66, dtype=torch.int32), tensor(3, 4, dtype=torch.int32))

    context = build_batch([RowInput([3], 0, [0] * 5)], [], kernels.device)
    kernels.store(random(5, 4 * 32), cache, context, random(5, 32), head_norm)
    batch = build_queries([([3], [Query(0, 5, 64, 0, [49, 64, 65]), Query(0, 6, 65, 4, [64])])], [], kernels.device)
    results["store"] = kernels.attend(random(2, 10 * 32), cache, batch, random(2, 32), None)

    small = kernels.new_cache(3, 2, 32, (0.5, 2.0))
    qkv = random(19, 10 * 32).to(torch.float8_e4m3fn).float()  # Which both round alike, if nothing is turned.
    batch = build_batch([RowInput([2, 0], 0, [0] * 19)], [], kernels.device)
    results["FP8 cache"] = kernels.attend(qkv, small, batch, tensor(1, 1, 0, 0).repeat(19, 1), None)

    for coding in Coding:
        codes = (random(3, 10, 88 // coding.per_item) * 1e4).int().byte() & (0xBF if coding is Coding.FP8 else 0xFF)
        stack = (
            Stack(coding, 88, codes, random(3, 5, 3), random(3), (2, 32)) if coding else Stack.plain(random(3, 10, 88))
        )
        choices = tensor(2, 0, 2, 2, dtype=torch.int32)
        results[f"{coding.name} experts"] = kernels.multiply(random(2, 88), kernels.keep(stack), choices)

    logits = random(3, 333)
    kernels.mask(logits, TokenMasks((random(2, 43) * 1e4).int().byte(), tensor(1, -1, 0, dtype=torch.int32)), 7)
    results["mask"] = logits.isfinite().float()

    draw = Draw(tensor(1, 0.5), tensor(0, 1), tensor(5, 2**60 + 9, dtype=torch.int64), noisy=True)
    scores, tokens, log_totals = kernels.top_scores(random(2, 333), draw, 7, 3)
    results |= {"noise": scores, "top scores": tokens.float(), "log-sum-exp": log_totals}
    filters = Filters(tensor(1, 2), tensor(40, 333, dtype=torch.int32), tensor(0.8, 1), tensor(0, 0.1))
    results["truncate"] = kernels.truncate(random(2, 333), filters).isfinite().float()
    return results
