"""Train an EAGLE-3, DFlash or DSpark drafter on the target's own answers. A rerun goes on where it stopped."""

import argparse
from pathlib import Path

from draftwood.core.files import require_lasting
from draftwood.core.setting_types import flag
from draftwood.launch.cli.flags import add_prompt_flags, amount, positive

DIMENSIONS = {
    "layers": "Of DFlash or DSpark.",
    "mlp_width": "Of each layer.",
    "draft_vocab_size": "The commonest tokens, which alone are drafted.",
    "depth": "The tokens ahead that it learns to guess.",
    "sliding_window": "The latest positions, which alone it attends to. Default: all.",
    "batch_tokens": "Answer tokens in a step.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--algorithm",
        type=str.upper,
        choices=("EAGLE3", "DFLASH", "DSPARK"),
        required=True,
        help="DFLASH also serves DDTREE.",
    )
    add("--output", type=Path, required=True, metavar="DIR", help="For the drafter, and the state of its training.")
    add_prompt_flags(parser, required=True, temperature=0.5)
    add("--minutes", type=amount, default=60, metavar="N", help="For recording and training together. Default: 60.")
    add("--record-minutes", type=amount, metavar="N", help="The part of that for recording. Default: half.")
    add("--recordings", type=Path, metavar="DIR", help="Drafters can share them. Default: recordings in --output.")
    add("--compact", action="store_true", help="8 bits, and no rows of the target's head. Only Draftwood loads that.")
    add = parser.add_argument_group("drafter", "Defaults depend on the target, and are smaller on a CPU.").add_argument
    for name, text in DIMENSIONS.items():
        add(flag(name), type=positive, metavar="N", help=text)
    add("--learning-rate", type=amount, metavar="X")
    add("--seed", type=int, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    from draftwood.launch.cli.distill.job import distill  # It brings in torch.

    require_lasting(arguments.output, "--output")
    if arguments.recordings:
        require_lasting(arguments.recordings, "--recordings")
    distill(arguments, {name: getattr(arguments, name) for name in (*DIMENSIONS, "learning_rate", "seed")})
    return 0
