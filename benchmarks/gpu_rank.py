"""One rank of a large model at TP=8 on one GPU, with dummy weights: python -m benchmarks.gpu_rank Qwen3.5

It prints each kernel's error and time, and a step's time against the time that reading its bytes must take. There are
no other ranks, so a step has no collectives.
"""

import argparse
import functools
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from draftwood.cluster.resolve import resolve
from draftwood.core.config import EngineConfig, pages_for
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Admission, Row, Sampling, StepPlan
from draftwood.core.tree import Source, TokenTree
from draftwood.drafters.base import DrafterSpec
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.cuda.autotune import seconds_of
from draftwood.kernels.group import LoneRank
from draftwood.kernels.guard import OPERATIONS, Guard, variant_of
from draftwood.kernels.interface import Experts, Matrix, QuantizedMatrix
from draftwood.models.layers.caches import total_costs
from draftwood.workers.target.graph_runner import open_runner
from draftwood.workers.target.runner import StepRunner
from draftwood.workers.warm_up import warm_up_rank
from tests.support.launches import BIG
from tests.support.trees import drafts_of

GPU, TP_SIZE, CONTEXT, PROMPT = torch.device("cuda"), 8, 4096, 2048
DRAFTER = DrafterSpec(name="none", tree_size=16, depth=6, width=4)
STEPS = (1, 1), (1, 16), (16, 1), (16, 4)  # Requests, and the nodes of each one's tree.
TIMED_STEP = 1, 16


def resolved_config_of(name, layers):
    with tempfile.TemporaryDirectory() as folder:
        config = BIG[name] | {"text_config": BIG[name]["text_config"] | {"num_hidden_layers": layers}}
        Path(folder, "config.json").write_text(json.dumps(config))
        sizes = {"max_running_requests": 16, "context_length": 2 * CONTEXT, "chunked_prefill_size": PROMPT}
        settings = EngineConfig(
            model=folder, tp_size=TP_SIZE, load_format="dummy", speculative_algorithm="NONE", **sizes
        )
        return replace(resolve(settings, TP_SIZE), drafter=DRAFTER)


def bandwidth():
    """Bytes a second, in a sum over a tensor that no cache holds."""
    large = torch.ones(1 << 29, device=GPU)
    return large.nbytes / seconds_of(large.sum, GPU)


def made_up_step(requests, nodes, vocab_size, is_recurrent, start=CONTEXT - 1, end=CONTEXT):
    rng, pages = random.Random(0), pages_for(CONTEXT + DRAFTER.tree_size)
    rows, admissions, trees = [], [], []
    for n in range(requests):
        tokens, states = tuple(rng.choices(range(vocab_size), k=end)), (0, n + 1) if is_recurrent else None
        admissions.append(Admission(n, tokens, 1, CONTEXT + DRAFTER.tree_size, Sampling(n, 1.0), start, states))
        rows.append(Row(n, 0, tuple(range(n * pages, (n + 1) * pages)), (start, end), DRAFTER.depth))
        drafts, parents = rng.sample(range(vocab_size), nodes - 1), [(node - 1) // 2 for node in range(nodes)]
        trees.append(TokenTree((tokens[-1], *drafts), tuple(parents), (Source.MODEL,) * nodes))
    return StepPlan(0, 0, tuple(rows), tuple(admissions)), drafts_of(trees)


def seconds_of_step(runner, step, repeats):
    """With the host's work and its wait for the tokens, but without the admissions."""
    (plan, drafts), times = step, []
    for _ in range(2 + repeats):
        rows = runner.follow(plan)
        torch.cuda.synchronize()
        began = time.perf_counter()
        runner.read(runner.sample(runner.forward(plan, rows, drafts), None))
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def calls_of(kernels, runner, step):
    """The outermost operations of an eager step, each with its arguments."""
    calls, active, before = [], [], dict(vars(kernels))

    def call(operation, own, *values):
        calls.extend([] if active else [(operation, own, values)])
        active.append(operation)
        result = own(*values)
        active.pop()
        return result

    vars(kernels).update({name: functools.partial(call, name, getattr(kernels, name)) for name in OPERATIONS})
    runner.verify(*step)
    kernels.__dict__ = before
    return calls


def weight_bytes(operation, values, expert_bytes):
    match values[1]:
        case Matrix() as matrix:
            return matrix.weight.nbytes
        case QuantizedMatrix() as matrix:
            return sum(tensor.nbytes for part in matrix.parts for tensor in part.tensors)
    return len(values[2].unique()) * expert_bytes if operation == "mix_experts" else 0


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_kernels(guard, calls):
    variants = defaultdict(list)
    for operation, own, values in calls:
        variants[variant_of(operation, values)].append(functools.partial(own, *values))
    print(f"Kernels, timed in a step of {TIMED_STEP[1]} nodes. One with few calls may find its weights in L2.\n")
    print("| Operation | On | Error | Calls | us a call |\n|---|---|---|---|---|")
    for variant in sorted(guard.errors.keys() | variants.keys()):
        error, each = guard.errors.get(variant), variants[variant]
        spent = f"{seconds_of(lambda each=each: [call() for call in each], GPU) / len(each) * 1e6:.1f}" if each else ""
        print_row(*variant, "" if error is None else f"{error:.1e}", len(each), spent)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=BIG)
    parser.add_argument("--layers", type=int, default=12)
    arguments, began = parser.parse_args(), time.perf_counter()
    resolved, group, sizes = resolved_config_of(arguments.model, arguments.layers), LoneRank(0, TP_SIZE), Counter()
    arch, kernels = resolved.target.architecture, choose_kernels(GPU, resolved.target.dtype, 1, "auto", graphs=True)
    settle = kernels.settle_experts

    def measure_and_settle(experts: Experts, per_token):
        tensors = [tensor for stack in (experts.gate, experts.up, experts.down) for tensor in stack.tensors]
        sizes["expert"] = sum(tensor.nbytes for tensor in tensors) / len(experts.gate.codes)
        return settle(experts, per_token)

    kernels.settle_experts = measure_and_settle
    model, held = resolved.target.load(kernels, group)
    loaded, working_bytes = time.perf_counter(), warm_up_rank(resolved, model, guard := Guard(kernels), group, ())
    print(f"Rank 0 of {TP_SIZE} with {arch.num_layers} layers holds {held / 1e9:.1f} GB, and loads in ", end="")
    print(f"{loaded - began:.0f} s. Its warm-up takes {time.perf_counter() - loaded:.0f} s, and finds that ", end="")
    print(f"it needs {working_bytes / 1e9:.2f} GB to work in.\n")

    size, costs = (
        Allocate(16 * pages_for(CONTEXT + DRAFTER.tree_size), 17 * arch.is_recurrent),
        total_costs(model.caches),
    )
    steps = {shape: made_up_step(*shape, arch.vocab_size, arch.is_recurrent) for shape in STEPS}
    parts = model, kernels, group, resolved.request_table(size.num_pages), size
    eager, graphs, speed = StepRunner(*parts, resolved.max_nodes, ()), open_runner(resolved, *parts, ()), bandwidth()
    print(f"Steps at a context of {CONTEXT} tokens. The GPU reads {speed / 1e12:.2f} TB/s.\n")
    print("| Requests | Nodes each | Eager, ms | Graphs, ms | GB read | Limit, ms | Share of the limit |")
    print("|---|---|---|---|---|---|---|")
    for (requests, nodes), step in steps.items():
        read = sum(weight_bytes(name, values, sizes["expert"]) for name, _, values in calls_of(kernels, eager, step))
        read += requests * (CONTEXT * costs.token + costs.state)
        slow, fast, limit = seconds_of_step(eager, step, 5), seconds_of_step(graphs, step, 30), read / speed
        figures = (f"{figure:.2f}" for figure in (slow * 1e3, fast * 1e3, read / 1e9, limit * 1e3))
        print_row(requests, nodes, *figures, f"{limit / fast:.0%}")
    seconds = seconds_of_step(eager, made_up_step(1, 1, arch.vocab_size, arch.is_recurrent, 0, PROMPT), 3)
    print(f"\nA prompt of {PROMPT} tokens takes {seconds * 1e3:.0f} ms.\n")
    print_kernels(guard, calls_of(kernels, eager, steps[TIMED_STEP]))
    print("", *(f"- {line}." for line in (*kernels.notes, *kernels.fallbacks)), sep="\n")
    sys.exit(bool(kernels.fallbacks))


if __name__ == "__main__":
    main()
