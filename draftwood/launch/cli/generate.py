"""Stream one chat answer, or run a batch file."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from draftwood.core.errors import ConfigError
from draftwood.core.requests.sampling import SamplingParams
from draftwood.core.setting_types import flag
from draftwood.launch.api.client import Client, open_engine
from draftwood.launch.batch.job import run_batch
from draftwood.launch.cli.flags import (
    add_connect_flag,
    add_constraint_flags,
    constraint_fields,
    engine_settings,
)
from draftwood.launch.cli.terminal import harmless

_SAMPLING_FLAGS = {"max_tokens": int, "temperature": float, "top_p": float, "top_k": int, "seed": int}
_COLOURS = {"model": "\033[32m", "ngram": "\033[36m", "prediction": "\033[35m", "forced": "\033[33m"}
_RESET = "\033[0m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="The user's message. Default: standard input.")
    parser.add_argument(
        "--show-drafts", action="store_true", help="Colour accepted drafts: model green, n-gram cyan, forced yellow."
    )
    parser.add_argument("--input", type=Path, metavar="IN.jsonl", help="A batch file, one request a line.")
    parser.add_argument("--output", type=Path, metavar="OUT.jsonl", help="Its results. A rerun keeps finished rows.")
    parser.add_argument("--overwrite", action="store_true", help="Start the output afresh.")
    add_connect_flag(parser)
    sampling = parser.add_argument_group("sampling", "For a batch file, the defaults of each line.")
    for name, kind in _SAMPLING_FLAGS.items():
        sampling.add_argument(flag(name), type=kind, metavar="N")
    add_constraint_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = engine_settings(arguments)
    fields = {name: value for name in _SAMPLING_FLAGS if (value := getattr(arguments, name)) is not None}
    fields |= constraint_fields(arguments)
    SamplingParams.from_fields(fields)  # Before any weights load.
    if arguments.input or arguments.output:
        if not (arguments.input and arguments.output) or arguments.prompt is not None:
            raise ConfigError("Give either a prompt, or both --input and --output.")
        return run_batch(
            arguments.input, arguments.output, arguments.connect, settings, fields, overwrite=arguments.overwrite
        )

    prompt = arguments.prompt
    if prompt is None and not sys.stdin.isatty():
        try:
            prompt = sys.stdin.read().strip()
        except UnicodeDecodeError as error:
            raise ConfigError(f"Standard input is not {error.encoding} text; convert it first.") from None
    if not prompt:
        raise ConfigError('There is no prompt; try `draftwood generate "Name three rivers."`, or --input and --output.')
    with open_engine(arguments.connect, settings) as engine:
        _stream(engine, prompt, fields, arguments.show_drafts)
    return 0


def _stream(engine: Client, prompt: str, fields: dict[str, Any], show_drafts: bool) -> None:
    times = [time.perf_counter()]
    for delta in engine.stream([{"role": "user", "content": prompt}], **fields):
        times.append(time.perf_counter())
        print(harmless(delta.reasoning, sys.stderr), end="", file=sys.stderr, flush=True)
        for piece, source in delta.pieces:
            text = harmless(piece, sys.stdout)
            sys.stdout.write(f"{_COLOURS[source]}{text}{_RESET}" if show_drafts and source in _COLOURS else text)
        sys.stdout.flush()
    print(flush=True)

    result = delta.result
    assert result
    report = f"{result.completion_tokens} tokens ({result.finish_reason}), first after {times[1] - times[0]:.2f} s"
    if (speculation := result.speculation).steps:
        report += (
            f", then {speculation.emitted / (times[-1] - times[1]):.1f} tokens/s; "
            f"accept length {speculation.accept_length:.2f} ({speculation.accepted} of {speculation.drafted} drafts"
            f"{f', {speculation.forced} of them forced' if speculation.forced else ''})"
        )
    print(report, file=sys.stderr)
