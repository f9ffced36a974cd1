"""Default settings against an engine that has no drafter: python -m benchmarks.cpu.never_slower

A second engine without a drafter is the control. Whatever it differs by is noise, or comes of the order of starting.
"""

import argparse
import contextlib
import statistics
import time

import psutil

import draftwood
from benchmarks.common import WIDTHS, add_prompt_flags, alternate, tasks_of
from draftwood.launch.cli.bench.contenders import Ours
from draftwood.launch.cli.bench.workload import load_tasks

ALGORITHMS = {"none": "NONE", "control": "NONE", "default": "auto"}  # In the order of starting.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_prompt_flags(parser)
    parser.add_argument("--quantization", choices=WIDTHS, default="auto")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    settings = {"quantization": arguments.quantization, "disable_radix_cache": True, "log_level": "warning"}
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(draftwood.Engine(speculative_algorithm=algorithm, **settings))
            for name, algorithm in ALGORITHMS.items()
        }
        contenders = {name: Ours(engine, {}, {}) for name, engine in engines.items()}
        ranks = [psutil.Process(engine.stats()["processes"][1]["pid"]) for engine in engines.values()]
        alternate(contenders, load_tasks(None, None, 1), 4, [0])
        for concurrency in arguments.concurrency:
            began, used = time.perf_counter(), sum(sum(rank.cpu_times()[:2]) for rank in ranks)
            rounds = alternate(contenders, tasks_of(arguments), concurrency, range(arguments.rounds))
            cores = (sum(sum(rank.cpu_times()[:2]) for rank in ranks) - used) / (time.perf_counter() - began)
            base, *others = ([each["throughput"] for each in rounds[name]] for name in ALGORITHMS)
            print(f"At {concurrency}: {statistics.median(base):.0f} tokens/s without; a rank uses {cores:.2f} cores.")
            for name, speeds in zip([*ALGORITHMS][1:], others, strict=True):
                ratios = [speed / plain for speed, plain in zip(speeds, base, strict=True)]
                print(f"  {name}: {statistics.median(ratios):.3f}x, rounds {[round(r, 2) for r in ratios]}", flush=True)


if __name__ == "__main__":
    main()
