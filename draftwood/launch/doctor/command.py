"""Report versions, kernels and the drafter. With --prompts, also how well the drafter agrees with the target."""

import argparse
import platform
from importlib import metadata

from draftwood import __version__
from draftwood.config import EngineConfig
from draftwood.launch.flags import add_prompt_flags, engine_settings, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_prompt_flags(parser, required=False, temperature=0)
    parser.add_argument("--num-prompts", type=positive, default=16, metavar="N", help="The first so many. Default: 16.")


def run(arguments: argparse.Namespace) -> int:
    from draftwood.launch.doctor.agreement import layer_ids, report_agreement  # These bring in torch.
    from draftwood.launch.offline import Offline
    from draftwood.launch.recorder import Prompts

    settings = engine_settings(arguments)
    prompts = Prompts.from_flags(arguments, arguments.num_prompts) if arguments.prompts else None
    offline = Offline(EngineConfig(**settings))
    drafter, (kernels, warning) = offline.drafter(), offline.kernels()
    if drafter:
        drafter.load(kernels)  # Which checks every tensor.
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    print(f"Draftwood {__version__} on Python {platform.python_version()}, {versions}")
    print(f"Device: {offline.device}, with the {kernels.name} kernels. {warning or ''}".rstrip())
    print(f"Target: {offline.config.model}")
    reads = f", reading the outputs of layers {layer_ids(drafter.taps)}" if drafter and drafter.taps else ""
    print(f"Drafter: {drafter.name if drafter else 'none'}{reads}", flush=True)
    if prompts:
        report_agreement(offline, prompts, settings)
    return 0
