"""Inputs for latent attention: small ones, and Kimi's at TP=8 without values.

`TRITON_INTERPRET=0 python -m tests.support.latent` compiles its kernels, and prints what each variant uses.
"""

import torch

from draftwood.kernels import check
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.cuda.latent.plan import Limits
from draftwood.kernels.interface import LatentRule, Norm
from draftwood.kernels.layout import RowInput, build_batch
from tests.support import launches

META = torch.device("meta")
SLOTS = 688
SMALL = Limits(least_tokens=4, least_queries=0, keys=2 * 50)

# A tree, two prompts that share a piece, one that needs three, and two rows that are too short to expand.
MIXED = [
    RowInput([4, 1], 16, [0], [1, 2, 3], [[640], [641], [640, 642]]),
    RowInput([9], 0, [0] * 5),
    RowInput([7, 2, 8], 3, [0] * 35),
    RowInput([20, 12, 19, 13, 18, 14, 17], 101, [0] * 9),
    RowInput([3], 5, [0] * 2),
    RowInput([5], 0, [0]),
]


def operands(kernels, count, *, heads=2, interleaved=True, rank=20, plain=10, value=14, cache_dtype=None):
    """The queries and the entries are views of one product."""
    given = check.Inputs(kernels)
    ups = (given.random(heads, dim, rank) / 4 for dim in (plain, value))
    rule = LatentRule(given.norm(rank), *ups, interleaved, 0.2)
    queries, entries = given.random(count, heads * (plain + 8) + rank + 8).tensor_split([-rank - 8], dim=1)
    cache = given.random(SLOTS, rank + 8).to(cache_dtype or kernels.activation_dtype)
    return queries.unflatten(1, (heads, -1)), entries, rule, cache, given.exact(count, 8) / 2


def attend(kernels, batch, **options):
    """The outputs, and the cache afterwards."""
    queries, entries, rule, cache, rotary = operands(kernels, len(batch.tokens), **options)
    return kernels.attend_latents(queries, entries, rule, cache, batch, rotary), cache


def _at_kimis_shapes(rows, cache_dtype):
    kernels, batch = TritonKernels(META, torch.bfloat16), build_batch(rows, [], META)
    count, empty = len(batch.tokens), lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device=META)
    rule = LatentRule(Norm(empty(512), 1e-6), empty(8, 128, 512), empty(8, 128, 512), True, 0.1)
    queries, entries, cache = empty(count, 8, 192), empty(count, 2112)[:, 1536:], empty(2**19, 576).to(cache_dtype)
    return kernels, (queries, entries, rule, cache, batch, empty(count, 64).float())


def traced_split(rows, cache_dtype=torch.bfloat16):
    """One of 8 ranks."""
    kernels, arguments = _at_kimis_shapes(rows, cache_dtype)
    with launches.Trace() as trace:
        queries = kernels.absorb_queries(*arguments)
        partials = kernels.attend_partial(queries.new_empty(8, *queries.shape), *arguments[2:5])
        kernels.merge_partials(partials, arguments[2])
    return trace


def traced(rows, operation="attend_latents", cache_dtype=torch.bfloat16):
    """After a first layer has planned the batch."""
    kernels, arguments = _at_kimis_shapes(rows, cache_dtype)
    kernels.attend_latents(*arguments)
    with launches.Trace() as trace:
        getattr(kernels, operation)(*arguments[operation == "store_latents" :])
    return trace


def main():
    whole = launches.Trace()
    for dtype in torch.bfloat16, torch.float8_e4m3fn:
        for operation, count in ("store_latents", 1), *(("attend_latents", count) for count in (1, 64, 1024)):
            whole.calls += traced([RowInput(range(128), 1000, [0] * count)], operation, dtype).calls
        for count in 1, 64:
            whole.calls += traced_split([RowInput(range(128), 1000, [0] * count)], dtype).calls
    print("kernel target shared_bytes registers spilled_bytes")
    for kernel, *rest in launches.specializations(whole):
        for target in 90, 120:
            print(kernel.__name__, f"sm_{target}", *launches.compile_for(target, kernel, *rest), flush=True)


if __name__ == "__main__":
    main()
