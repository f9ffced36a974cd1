"""The three stages. Whatever can be refused is refused before the first."""

import argparse
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError, EngineError
from draftwood.drafters.formats import require_taps
from draftwood.drafters.training.data import split
from draftwood.drafters.training.distillation import Distillation, read_state
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recordings
from draftwood.launch.cli.distill.recording import Prompts, record
from draftwood.launch.cli.flags import engine_settings
from draftwood.launch.cli.offline import Offline
from draftwood.workers.host import usable_cores

logger = logging.getLogger("draftwood")

_STATE, _REPORT = "training.pt", "report.json"
_TREE_SIZE = 16


def distill(arguments: argparse.Namespace, choices: Mapping[str, Any]) -> None:
    settings, output = engine_settings(arguments), arguments.output.expanduser().resolve()
    config = EngineConfig(**settings)
    logger.setLevel(config.log_level.upper())
    recording_minutes = arguments.minutes / 2 if arguments.record_minutes is None else arguments.record_minutes
    if recording_minutes >= arguments.minutes:
        raise ConfigError("No time is left for training; give --minutes above 0, and above --record-minutes.")
    prompts = Prompts.from_flags(arguments)
    offline = Offline(config)
    target, state = offline.target, read_state(output / _STATE)
    recipe = _recipe(arguments.algorithm, choices, offline, state["settings"] if state else {})
    model, arch = target.checkpoint.identity(), target.architecture
    for name, value in ({"model": model} | asdict(recipe)).items():
        if state and state["settings"][name] != value:
            raise ConfigError(
                f"{output} was trained with {name} {state['settings'][name]}, not {value}; "
                "repeat those settings, or choose another --output."
            )
    try:
        if not state and (output / "config.json").exists():
            raise ConfigError(f"{output} already holds a model; choose another --output.")
        output.mkdir(parents=True, exist_ok=True)
        folder = (arguments.recordings or output / "recordings").expanduser().resolve()
        both = [tap for kind in ("EAGLE3", "DFLASH") for tap in Recipe.default(kind, arch, on_gpu=False).taps]
        recordings = Recordings.open(folder, model, (*recipe.taps, arch.num_layers), () if config.taps else both)
        record(prompts, recordings, arch.hidden_size, settings, 60 * recording_minutes)
        if arguments.record_minutes is None:  # Training gets what a short file leaves over.
            recording_minutes = min(recording_minutes, recordings.seconds / 60)
        training, held_out = split(recordings)
        if not training:
            raise ConfigError("One answer is too few to train on and to score; give more prompts, or more time.")

        torch.set_num_threads(config.cpu_threads or usable_cores())
        run = Distillation(recipe, target, recordings, training, offline.device, output / _STATE)
        _train(run, 60 * (arguments.minutes - recording_minutes))
        run.publish(output, compact=arguments.compact)
        report: dict[str, Any] = {"model": model, "recipe": asdict(recipe), "training": asdict(run.progress)}
        report |= {"answers": len(training), "held_out": _score(output, recipe, offline, recordings, held_out)}
        (output / _REPORT).write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise EngineError(f"Cannot write the results ({error}). Once that is mended, a rerun goes on.") from None
    print(f"Use it with --speculative-draft-model-path {arguments.output}", file=sys.stderr)


def _recipe(algorithm: str, choices: Mapping[str, Any], offline: Offline, earlier: Mapping[str, Any]) -> Recipe:
    """What is not given stays as in the earlier run, whatever the defaults are today."""
    target = offline.target.architecture
    given: dict[str, Any] = {**choices, "taps": offline.config.taps}
    chosen = {name: value for name, value in earlier.items() if name not in ("model", "algorithm")}
    chosen |= {name: value for name, value in given.items() if value is not None}
    recipe = replace(Recipe.default(algorithm, target, offline.device.type == "cuda"), **chosen)
    require_taps(recipe.taps, target)
    if offline.target.load_format == "dummy":
        raise ConfigError("A drafter learns nothing from random weights; drop --load-format dummy.")
    if (
        algorithm == "EAGLE3"
        and earlier.get("algorithm", algorithm) == algorithm
        and (recipe.layers, len(recipe.taps)) != (1, 3)
    ):
        raise ConfigError("EAGLE-3 has one layer and reads three; check --layers and --speculative-target-layer-ids.")
    return replace(recipe, draft_vocab_size=min(recipe.draft_vocab_size, target.vocab_size))


def _train(run: Distillation, seconds: float) -> None:
    layout = "{l_bar}{bar}| {remaining} left{postfix}"
    interval, done = 1 if sys.stderr.isatty() else 30, min(run.progress.seconds, seconds)
    with tqdm(desc="Training", total=seconds, initial=done, bar_format=layout, mininterval=interval) as bar:
        for progress in run.run(seconds):
            bar.set_postfix(tokens=str(progress.tokens), agreement=f"{progress.agreement:.3f}", refresh=False)
            bar.update(min(progress.seconds, seconds) - bar.n)


def _score(
    folder: Path, recipe: Recipe, offline: Offline, recordings: Recordings, paths: Sequence[Path]
) -> dict[str, Any]:
    """What was published, through the drafters that serve."""
    scores = {}
    for algorithm in ("DDTREE", "DFLASH") if recipe.algorithm == "DFLASH" else (recipe.algorithm,):
        spec = offline.drafter(
            speculative_algorithm=algorithm,
            speculative_draft_model_path=str(folder),
            speculative_num_draft_tokens=_TREE_SIZE,
        )
        assert spec
        found = offline.replay(spec, recordings, paths)
        scores[algorithm] = {"answers": found.answers, "tree_size": _TREE_SIZE, "accept_length": found.accept_length}
        print(
            f"{algorithm}: accept length {found.accept_length:.2f} on {found.answers} held-out answers, "
            f"with at most {_TREE_SIZE} nodes and no n-grams."
        )
    return scores
