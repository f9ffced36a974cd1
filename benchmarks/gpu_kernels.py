"""Compiles each Triton kernel at the two large models' TP=8 shapes, without a GPU: python -m benchmarks.gpu_kernels

It prints each kernel's worst case on each target, and fails if one takes more shared memory than SM120 has, or
spills registers.
"""

import argparse
import ast
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import torch

from draftwood.core.messages.step import Sampling
from draftwood.kernels.cuda.collectives.one_shot import OneShot
from draftwood.kernels.cuda.experts import fp4
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.group import LoneRank
from draftwood.kernels.interface import Filters, QuantizedMatrix
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.quantize import quantize
from draftwood.kernels.sampling.penalties import PenaltyState
from draftwood.kernels.stacks import Coding, Stack
from tests.support import launches
from tests.support.latent import traced_split
from tests.support.sampling import build_draw

META = torch.device("meta")


def trace(every_size: bool) -> launches.Trace:
    """One token, trees of 16 and 32 nodes, and a prompt. With `every_size`, more sizes and an FP8 cache."""
    cases = [(False, (1, 2, 4, 8, 16, 32, 64, 512)), (True, (32,))] if every_size else [(False, (1, 16, 32))]
    with launches.Trace() as traced:
        for name in launches.BIG:
            spec, group = launches.full_size(name, 4), LoneRank(0, 8)
            for fp8, sizes in cases:
                shape = {"rows": 64, "tree_size": 32, "pages": 1024, "fp8": fp8, "sizes": sizes}
                _, model = launches.graph_runner(spec, META, group, **shape)
            prompt = RowInput(range(512), 0, [0] * 8192, state=1 if spec.architecture.is_recurrent else None)
            model.forward(build_batch([prompt], [8191], META))
        kernels = TritonKernels(META, torch.bfloat16)
        kernels.top_scores(torch.empty(8, 248320, device=META), build_draw([Sampling()] * 8, range(8), META), 0, 4)
        nodes = torch.empty(8, dtype=torch.int32, device=META)
        penalties = PenaltyState(kernels, 64, 248320, np.arange(31040))
        penalties.apply(torch.empty(8, 31040, device=META), nodes, nodes[:, None].repeat(1, 6), nodes)
        codes, scales = torch.empty(1, 1024, 4096, dtype=torch.uint8, device=META), torch.empty(1, 8, 32, device=META)
        x = torch.empty(32, 4096, dtype=torch.bfloat16, device=META)
        kernels.multiply(x, Stack(Coding.FP8, 4096, codes, scales, None, (128, 128)))
        kernels.linear(
            x[:4], QuantizedMatrix((quantize(Stack.plain(x.new_empty(36096, 4096)), Coding.INT8, META),), None, False)
        )
        logits = torch.empty(8, 248320, device=META)
        kernels.truncate(logits, Filters(logits[:, 0], nodes, logits[:, 0], logits[:, 0]))
        OneShot(0, [0] * 8, META, polls=1).all_reduce(x)
    for count in 1, 64:
        traced.calls += traced_split([RowInput(range(128), 1000, [0] * count)]).calls
    return traced


def targets_of(kernel) -> tuple[int, ...]:
    return (120,) if kernel.fn.__module__ == fp4.__name__ else launches.TARGETS


def one_parse_at_a_time():
    """Triton parses each kernel as it compiles it, and some releases of Python 3.11 fail if two threads do at once."""
    lock, parse = threading.Lock(), ast.parse

    def locked(*arguments, **keywords):
        with lock:
            return parse(*arguments, **keywords)

    return mock.patch.object(ast, "parse", locked)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-size", action="store_true", help=trace.__doc__)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    variants = launches.specializations(trace(arguments.every_size))
    jobs = [(to, *each) for each in variants for to in targets_of(each[0])]
    usage = defaultdict(list)
    with one_parse_at_a_time(), ThreadPoolExecutor(arguments.threads) as pool:
        for (target, kernel, *_), found in zip(
            jobs, pool.map(lambda job: launches.compile_for(*job), jobs), strict=True
        ):
            usage[launches.name_of(kernel), target].append(found)
    print("kernel target variants shared_bytes registers spilled_bytes")
    for (name, target), found in usage.items():
        print(name, f"sm_{target}", len(found), *map(max, zip(*found, strict=True)))
    return any(
        shared > launches.SM120_SHARED_BYTES or spilled for found in usage.values() for shared, _, spilled in found
    )


if __name__ == "__main__":
    sys.exit(main())
