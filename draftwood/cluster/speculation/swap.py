"""Chooses a drafter for an engine that is serving, within what its ranks were started for."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.messages.lifecycle import Allocate
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.eagle.mtp import MtpSpec
from draftwood.drafters.learning.choice import choose_learner
from draftwood.drafters.learning.drafter import LearningSpec
from draftwood.drafters.lookup.merged import MergedSpec
from draftwood.drafters.registry import choose_drafter
from draftwood.drafters.standalone import StandaloneSpec
from draftwood.drafters.tapped import TappedSpec
from draftwood.drafters.training.recordings import layer_ids
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.workers.resolved_config import ResolvedConfig

_META = torch.device("meta")
_RESTART = "start the engine again with it"
_SLACK = 1.02  # Of the memory that the first drafter took, which the engine's own margin covers.


class Swap(NamedTuple):
    path: str | None
    algorithm: str = "auto"
    is_trusted: bool = True  # Otherwise it may name only the folders that the operator has allowed.


def choose_replacement(started: ResolvedConfig, swap: Swap, size: Allocate, shares_gpu: bool) -> DrafterSpec:
    if (first := started.drafter) is None:
        raise ConfigError("This engine was started without a drafter, so it has none to replace; start it with NGRAM.")
    config = replace(
        started.config,
        speculative_algorithm=swap.algorithm,
        speculative_draft_model_path=swap.path if swap.is_trusted else _allowed(swap.path, started.config),
        speculative_target_layer_ids=None,
        speculative_num_draft_tokens=first.tree_size,
    )
    path = config.speculative_draft_model_path
    learns = path and str(Path(path).expanduser().resolve()) == config.speculative_learn
    choose = choose_learner if learns else choose_drafter
    if learns:  # The folder may hold no drafter yet.
        config = replace(started.config, speculative_num_draft_tokens=first.tree_size)
    if (spec := choose(config, started.target, started.device, started.prefill_size)) is None:
        raise ConfigError("NONE is no drafter; to stop drafting, set enabled to false.")
    if started.device == "cuda":
        _require_fit_on_gpu(first, spec)
        if shares_gpu and _bytes(spec, started, size) > _SLACK * _bytes(first, started, size):
            raise ConfigError(f"It needs more of its GPU's memory than the first drafter left; {_RESTART}.")
    _require_whole(_model_of(spec))
    return replace(spec, depth=min(spec.depth, first.deepest), run_depth=first.run_depth)


def _allowed(path: str | None, config: EngineConfig) -> str | None:
    """The answer is the same whether a folder elsewhere exists or not."""
    if not (roots := config.speculative_allowed_dirs):
        raise ConfigError("This server swaps no drafters; start it with --speculative-allowed-dirs.")
    if path is None:
        return None
    try:
        folder = Path(path).resolve()
        if any(folder.is_relative_to(root) for root in roots) and folder.is_dir():
            return str(folder)
    except (OSError, RuntimeError, ValueError):  # A name that is too long, a loop of links, or a null character.
        pass
    raise ConfigError("draft_model_path must be a folder inside one that --speculative-allowed-dirs names.")


def _require_fit_on_gpu(first: DrafterSpec, spec: DrafterSpec) -> None:
    if spec.dtype and not first.dtype:
        raise ConfigError(f"The first drafter had no model, so no GPU was set aside for one; {_RESTART}.")
    kept = _model_of(first).taps  # Learning adds one, which another drafter ignores.
    if spec.taps and _model_of(spec).taps != kept:
        have = f"those of layers {layer_ids(kept)}" if kept else "none"
        raise ConfigError(
            f"It reads the outputs of layers {layer_ids(spec.taps)}, and the GPUs keep {have}; {_RESTART}."
        )


def _require_whole(spec: DrafterSpec) -> None:
    """Checks every tensor's name and shape while the old drafter still runs, since its folder may be this one."""
    if spec.dtype and not isinstance(spec, MtpSpec):  # That is in the target's files, and large.
        replace(spec, compression=None).load(ReferenceKernels(_META, spec.dtype))


def _bytes(spec: DrafterSpec, started: ResolvedConfig, size: Allocate) -> int:
    """Of a drafter's weights and caches, without reading its files."""
    match spec := _model_of(spec):
        case StandaloneSpec():
            spec = replace(spec, model=replace(spec.model, load_format="hollow"))
        case TappedSpec() | MtpSpec():
            spec = replace(spec, target=replace(spec.target, load_format="hollow"))
    if spec.dtype is None:
        return 0
    kernels = ReferenceKernels(_META, spec.dtype)
    kernels.gains_by_quantizing = started.config.kernel_backend != "reference"
    drafter = spec.load(kernels)
    pages = size.draft_pages or size.num_pages
    caches = drafter.cache_costs.token * pages * PAGE_SIZE + drafter.cache_costs.node * started.max_nodes
    return drafter.weight_bytes + drafter.state_bytes(started.config.max_running_requests) + caches


def _model_of(spec: DrafterSpec) -> DrafterSpec:
    return spec.model if isinstance(spec, MergedSpec | LearningSpec) else spec
