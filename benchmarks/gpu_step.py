"""What the two large models ask of RTX PRO 6000 cards at TP=8, counted without one: python -m benchmarks.gpu_step

Launches, bytes and programs are counts. Every time and speed is an estimate of `draftwood.workers.cost_model`.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from draftwood.cluster.resolve import resolve
from draftwood.core.config import EngineConfig
from draftwood.workers.cost_model.estimate import CONTEXT, PROMPT, CostModel
from draftwood.workers.cost_model.hardware import Hardware
from draftwood.workers.cost_model.work import WIDE
from tests.support.models.full_size import KIMI, KIMI_DRAFTER, QWEN

TP_SIZE = 8
MODELS = {"Qwen3.5": (QWEN, None), "Kimi": (KIMI, KIMI_DRAFTER)}  # Qwen3.5 drafts with its MTP head.


def cost_model_of(name, hardware, context=CONTEXT):
    with tempfile.TemporaryDirectory() as folder:
        paths = {"model": Path(folder, "target.json"), "speculative_draft_model_path": Path(folder, "drafter.json")}
        settings = {}
        for (setting, path), config in zip(paths.items(), MODELS[name], strict=True):
            if config:
                path.write_text(json.dumps(config))
                settings[setting] = str(path)
        config = EngineConfig(**settings, tp_size=TP_SIZE, speculative_num_draft_tokens=16)
        return CostModel(resolve(config, TP_SIZE, hollow=True), hardware, context)


def estimates_of(model):
    found = {"plain": model.plain(1), **{f"tree of {nodes}": model.tree(nodes) for nodes in model.tree_sizes}}
    return found | {"64 requests": model.plain(64), f"prefill of {PROMPT:,}": model.prefill(PROMPT)}


def figures_of(model, found):
    plain, tree, drafter = found["plain"].target.total, found["tree of 16"], model.drafter
    yield "Launches of a plain step's two graphs", f"{plain.launches:,.0f}"
    yield "Launches of the three graphs for a tree of 16", f"{tree.target.total.launches:,.0f}"
    yield "Collectives, which are not among the launches", f"{plain.collectives:.0f}"
    yield "GB that the drafter moves in each pass", " ".join(f"{each.bytes / 1e9:.2f}" for each in drafter.passes)
    yield "Launches of the drafter", f"{tree.drafting.total.launches:,.0f}"
    yield "GiB of the drafter's weights", f"{drafter.weight_bytes / 2**30:.1f}"
    yield f"Weight bytes in launches of {WIDE} programs or more", f"{plain.wide_share:.1%}"
    yield "The same for a tree of 16", f"{tree.target.total.wide_share:.1%}"
    yield "Estimated ms of a plain step", f"{plain.seconds * 1e3:.2f}"
    yield "Estimated ms with a tree of 16, drafting included", f"{tree.seconds * 1e3:.2f}"
    yield "Of which drafting and the host", f"{tree.drafting.total.seconds * 1e3:.2f}"
    for case, estimate in found.items():
        yield f"Estimated tokens/s, {case}", f"{estimate.rate:,.0f}"


def print_table(heading, rows):
    for cells in heading, ["---"] * len(heading), *rows:
        print("|", " | ".join(cells), "|")
    print(flush=True)


def print_kernels(title, work):
    rows = [
        [
            name,
            f"{cost.launches or cost.collectives:,.0f}",
            f"{cost.programs / (cost.launches or 1):,.0f}",
            f"{(cost.bytes + cost.sent_bytes) / 1e6:,.1f}",
            f"{cost.wide_share:.0%}" if cost.weight_bytes else "",
            f"{cost.seconds * 1e3:.3f}",
        ]
        for name, cost in sorted(work.items(), key=lambda each: -each[1].seconds)
    ]
    print_table([title, "Launches", "Programs each", "MB", "Wide", "Estimated ms"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--context", type=int, default=CONTEXT, help="Tokens that each request has in the cache.")
    parser.add_argument("--nccl-only", action="store_true", help="As on a machine where no all-reduce is one-shot.")
    parser.add_argument(
        "--multiprocessors", type=int, default=Hardware.multiprocessors, help="With 1, no launch is too narrow."
    )
    parser.add_argument("--kernels", nargs="+", default=[], metavar="CASE", help="Break down: plain, 16, 64, prefill.")
    arguments, columns = parser.parse_args(), []
    hardware = Hardware(multiprocessors=arguments.multiprocessors)
    hardware = replace(hardware, one_shot_bytes=0) if arguments.nccl_only else hardware
    for name in arguments.models:
        found = estimates_of(model := cost_model_of(name, hardware, arguments.context))
        columns.append(dict(figures_of(model, found)))
        for case, estimate in found.items():
            if {*case.split()} & {*arguments.kernels}:
                print_kernels(f"{name}, {case}", estimate.target)
                if estimate.drafting:
                    print_kernels(f"{name}, drafting a {case}", estimate.drafting)
    rows = [[figure, *(column[figure] for column in columns)] for figure in columns[0]]
    print_table([f"At a context of {arguments.context:,}", *arguments.models], rows)


if __name__ == "__main__":
    main()
