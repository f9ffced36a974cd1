"""One rank of a large model at TP=8 on one GPU, with dummy weights: python -m benchmarks.gpu_rank Qwen3.5

It times whole steps and each kernel, against the time that the card's memory needs for their bytes. There are no other
ranks, so a step has no collectives.
"""

import argparse
import functools
import inspect
import json
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu_step import MODELS, TP_SIZE, print_table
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
from draftwood.kernels.interface import Kernels, Matrix, QuantizedMatrix, SharedExpert
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.models.layers.caches import total_costs
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.target import TargetCosts
from draftwood.workers.target.graph_runner import open_runner
from draftwood.workers.target.runner import StepRunner
from draftwood.workers.warm_up import warm_up_rank
from tests.support.trees import drafts_of

GPU, CONTEXT, PROMPT, REPEATS = torch.device("cuda"), 4096, 2048, 30
DRAFTER = DrafterSpec(name="none", tree_size=16, depth=6, width=4)
STEPS = (1, 1), (1, 16), (16, 1), (16, 4)  # Requests, and the nodes of each one's tree.
STEPS_BY_KERNEL = STEPS[:2]
LARGE_BYTES, TARGET = 16e6, 0.7  # A product that reads so much should reach that share of the bandwidth.
SPARE_BYTES = 12 << 30  # For the cache, the graphs and the warm-up's checks.


class Card:
    def __init__(self):
        facts = torch.cuda.get_device_properties(GPU)
        self.name, self.multiprocessors = facts.name, facts.multi_processor_count
        self._filler = torch.ones(max(facts.L2_cache_size, 1 << 20), device=GPU)  # Four times what L2 holds.
        self.read_rate = self._filler.nbytes / seconds_of([self._filler.sum] * 4, GPU)
        # The clock is in kHz, and each pin has two bits a cycle. An older torch does not tell, so the sum stands in.
        rated = 2e3 * getattr(facts, "memory_clock_rate", 0) * getattr(facts, "memory_bus_width", 0) / 8
        self.bandwidth = rated or self.read_rate

    def seconds_when_cold(self, calls):
        """Of them all, in a graph that first pushes their weights out of L2."""
        flush = self._filler.sum
        return max(seconds_of([flush, *calls], GPU) * (1 + len(calls)) - seconds_of([flush], GPU), 1e-9)


class Rank:
    def __init__(self, resolved):
        """Loads and warms up as a worker does."""
        self.resolved, self.arch, self.group = resolved, resolved.target.architecture, LoneRank(0, TP_SIZE)
        self.kernels = kernels = choose_kernels(GPU, resolved.target.dtype, 1, "auto", graphs=True)
        began, settle = time.perf_counter(), kernels.settle_experts

        def measure_and_settle(experts, per_token):
            """Afterwards they may be in a library's form."""
            self._expert_bytes = (experts.gate.nbytes + experts.up.nbytes + experts.down.nbytes) / len(experts.up.codes)
            return settle(experts, per_token)

        kernels.settle_experts = measure_and_settle
        model, self.weight_bytes = resolved.target.load(kernels, self.group)
        self.guard, self.load_seconds = Guard(kernels), time.perf_counter() - began
        self.working_bytes = warm_up_rank(resolved, model, self.guard, self.group, ())
        self.warm_up_seconds = time.perf_counter() - began - self.load_seconds

        rows, self.cache_costs = resolved.config.max_running_requests, total_costs(model.caches)
        size = Allocate(rows * pages_for(CONTEXT + DRAFTER.tree_size), (rows + 1) * self.arch.is_recurrent)
        parts = model, kernels, self.group, resolved.request_table(size.num_pages), size
        self.eager, self.graphs = StepRunner(*parts, resolved.max_nodes, ()), open_runner(resolved, *parts, ())

    def step(self, requests, nodes, span=None):
        """A plan and its trees. Unless it has a span of a prompt, each request is at its newest token."""
        (start, end), length = span or (CONTEXT - 1, CONTEXT), CONTEXT + DRAFTER.tree_size
        rng, pages, vocabulary = random.Random(0), pages_for(length), range(self.arch.vocab_size)
        rows, admissions, trees = [], [], []
        for n in range(requests):
            tokens, states = tuple(rng.choices(vocabulary, k=end)), (0, n + 1) if self.arch.is_recurrent else None
            admissions.append(Admission(n, tokens, 1, length, Sampling(n, 1.0), start, states))
            rows.append(Row(n, 0, tuple(range(n * pages, (n + 1) * pages)), (start, end), DRAFTER.depth))
            drafts, parents = rng.sample(vocabulary, nodes - 1), [(node - 1) // 2 for node in range(nodes)]
            trees.append(TokenTree((tokens[-1], *drafts), tuple(parents), (Source.MODEL,) * nodes))
        return StepPlan(0, 0, tuple(rows), tuple(admissions)), drafts_of(trees)

    def calls_in(self, step):
        """By variant, the outermost operations of an eager step, and the bytes of weights that each has to read."""
        variants, active, kernels, before = defaultdict(list), [], self.kernels, dict(vars(self.kernels))

        def call(operation, own, *values):
            if not active:
                each = functools.partial(own, *values), self._weight_bytes(operation, values)
                variants[variant_of(operation, values)].append(each)
            active.append(operation)
            result = own(*values)
            active.pop()
            return result

        vars(kernels).update({name: functools.partial(call, name, getattr(kernels, name)) for name in OPERATIONS})
        self.eager.verify(*step)
        kernels.__dict__ = before
        return variants

    def _weight_bytes(self, operation, values):
        given = inspect.signature(getattr(Kernels, operation)).bind(self.kernels, *values).arguments
        if operation == "mix_experts":
            return len(given["choices"].unique()) * self._expert_bytes + _bytes_of(given["experts"].shared)
        return sum(map(_bytes_of, given.values()))


def _bytes_of(value):
    match value:
        case Matrix():
            return value.weight.nbytes
        case QuantizedMatrix():
            return sum(part.nbytes for part in value.parts)
        case SharedExpert():
            return _bytes_of(value.gate_up) + _bytes_of(value.down)
    return 0


def resolved_config_of(name, layers=None):
    config, _ = MODELS[name]
    text = config["text_config"] | ({"num_hidden_layers": layers} if layers else {})
    sizes = {"max_running_requests": max(STEPS)[0], "context_length": 2 * CONTEXT, "chunked_prefill_size": PROMPT}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"text_config": text}))
        settings = EngineConfig(
            model=folder, tp_size=TP_SIZE, load_format="dummy", speculative_algorithm="NONE", **sizes
        )
        return replace(resolve(settings, TP_SIZE), drafter=DRAFTER)


def layers_that_fit(spec, free_bytes):
    _, held = replace(spec, load_format="hollow").load(
        ReferenceKernels(torch.device("meta"), spec.dtype), LoneRank(0, TP_SIZE)
    )
    return min(spec.architecture.num_layers * (free_bytes - SPARE_BYTES) // held, spec.architecture.num_layers)


def seconds_of_step(runner, step, repeats):
    """With the host's work and the commit, but without the admissions."""
    (plan, drafts), times = step, []
    for _ in range(1 + repeats):
        rows = runner.follow(plan)
        torch.cuda.synchronize()
        began = time.perf_counter()
        runner.read(runner.sample(runner.forward(plan, rows, drafts), None))
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def print_steps(rank, card):
    hardware = Hardware(multiprocessors=card.multiprocessors, bandwidth=card.read_rate)
    costs, rows, few = TargetCosts(rank.resolved.target, TP_SIZE, hardware), [], 1 + REPEATS // 8
    for requests, nodes in STEPS:
        step = rank.step(requests, nodes)
        read = sum(size for calls in rank.calls_in(step).values() for _, size in calls)
        read += requests * (CONTEXT * rank.cache_costs.token + rank.cache_costs.state)
        eager, replayed = seconds_of_step(rank.eager, step, few), seconds_of_step(rank.graphs, step, REPEATS)
        estimated = costs.step(requests, nodes, CONTEXT, depth=DRAFTER.depth).of_launches.seconds
        figures = (f"{figure:.2f}" for figure in (eager * 1e3, replayed * 1e3, estimated * 1e3, read / 1e9))
        rows.append([str(requests), str(nodes), *figures, f"{read / card.bandwidth / replayed:.0%}"])
    print(f"Whole steps at a context of {CONTEXT:,}. The estimate is the cost model's, for this card.\n")
    print_table(["Requests", "Nodes each", "Eager, ms", "Graphs, ms", "Estimated ms", "GB read", "Bandwidth"], rows)
    seconds = seconds_of_step(rank.eager, rank.step(1, 1, (0, PROMPT)), few)
    estimated = costs.prefill(PROMPT, PROMPT).of_launches.seconds
    print(f"A prompt of {PROMPT:,} tokens takes {seconds * 1e3:.0f} ms, for an estimated {estimated * 1e3:.0f}.\n")


def print_kernels(rank, card, requests, nodes):
    rows, large = [], []
    for variant, calls in sorted(rank.calls_in(rank.step(requests, nodes)).items()):
        error, read = rank.guard.errors.get(variant), sum(size for _, size in calls)
        seconds = card.seconds_when_cold([call for call, _ in calls])
        weights = [f"{read / len(calls) / 1e6:.1f}", f"{read / card.bandwidth / seconds:.0%}"] if read else ["", ""]
        timing = [str(len(calls)), f"{seconds / len(calls) * 1e6:.1f}", *weights]
        rows.append([*variant, "" if error is None else f"{error:.1e}", *timing])
        large += [(read, seconds)] * (read >= LARGE_BYTES * len(calls))
    print(f"The kernels of a step of {requests} x {nodes} tokens, with L2 cold.\n")
    print_table(["Operation", "On", "Error", "Calls", "us a call", "MB of weights", "Bandwidth"], rows)
    read, seconds = map(sum, zip(*large, strict=True))
    share = read / card.bandwidth / seconds
    verdict = f"which {'meets' if share >= TARGET else 'misses'} the target of {TARGET:.0%}"
    print(f"Products of {LARGE_BYTES / 1e6:g} MB or more together reach {share:.1%} of the bandwidth, {verdict}.\n")


@torch.inference_mode()
def main(flags=None):
    """Its status is 1 if a kernel fell back. A missed target is only reported."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, help="Default: all, or as many as the GPU has room for.")
    arguments = parser.parse_args(flags)
    whole = resolved_config_of(arguments.model).target
    if arguments.layers is not None and not 0 < arguments.layers <= whole.architecture.num_layers:
        parser.error(f"--layers must be from 1 to {whole.architecture.num_layers}")
    if not torch.cuda.device_count():
        sys.exit("This needs an NVIDIA GPU, and torch finds none. `python -m benchmarks.gpu_step` counts without one.")
    card = Card()
    if (layers := arguments.layers or layers_that_fit(whole, torch.cuda.mem_get_info()[0])) < 1:
        sys.exit(f"The GPU has too little free memory: this needs {SPARE_BYTES >> 30} GiB beside the weights.")
    print(
        f"{card.name} has {card.multiprocessors} multiprocessors and a bandwidth of {card.bandwidth / 1e12:.2f} TB/s, "
        f"of which a plain sum reaches {card.read_rate / card.bandwidth:.0%}.",
        flush=True,
    )
    rank = Rank(resolved_config_of(arguments.model, layers))
    print(
        f"Rank 0 of {TP_SIZE}, with {layers} of {arguments.model}'s {whole.architecture.num_layers} layers, holds "
        f"{rank.weight_bytes / 1e9:.1f} GB and loads in {rank.load_seconds:.0f} s. Its warm-up takes "
        f"{rank.warm_up_seconds:.0f} s, and finds that it needs {rank.working_bytes / 1e9:.2f} GB to work in.\n"
    )
    print_steps(rank, card)
    for shape in STEPS_BY_KERNEL:
        print_kernels(rank, card, *shape)
    print(*(f"- {line}." for line in (*rank.kernels.notes, *rank.kernels.fallbacks)), sep="\n")
    return int(bool(rank.kernels.fallbacks))


if __name__ == "__main__":
    sys.exit(main())
