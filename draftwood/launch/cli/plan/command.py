"""Print placement, memory for each GPU, the cache's capacity and an estimate of the speed, from configs alone."""

import argparse

from draftwood.launch.cli.flags import amount, engine_settings, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", type=positive, metavar="N", help="Default: this machine's, and at least --tp-size.")
    add(
        "--gpu-memory", type=amount, metavar="GiB", help="Of each. Default: this machine's, else an RTX PRO 6000's, 95."
    )


def run(arguments: argparse.Namespace) -> int:
    from draftwood.launch.cli.plan.report import report  # It brings in torch.

    report(engine_settings(arguments), arguments.gpus, arguments.gpu_memory)
    return 0
