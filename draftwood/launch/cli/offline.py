"""Drafters in the caller's process, without an engine."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.drafters.base import DrafterSpec
from draftwood.drafters.learning.choice import choose_learner
from draftwood.drafters.learning.drafter import LearningSpec
from draftwood.drafters.registry import choose_drafter
from draftwood.drafters.training.recordings import Recordings
from draftwood.drafters.training.replay import Agreement, replay
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.interface import Kernels
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import ModelSpec
from draftwood.workers.host import usable_cores


class Offline:
    def __init__(self, config: EngineConfig) -> None:
        if config.device == "cuda" and not torch.cuda.is_available():
            raise ConfigError("--device cuda needs a GPU on this machine; run on a node with one, or use --device cpu.")
        self.config = config
        self.device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
        self.target = ModelSpec.read(Checkpoint.locate(config.model, config.revision), config.dtype, config.load_format)

    def kernels(self, *, graphs: bool = False) -> Kernels:
        config = self.config
        threads, graphs = config.cpu_threads or usable_cores(), graphs and not config.disable_cuda_graph
        return choose_kernels(self.device, self.target.dtype, threads, config.kernel_backend, graphs)

    def drafter(self, **changes: Any) -> DrafterSpec | None:
        """That of the settings with these changes, on its own."""
        config = replace(self.config, disable_ngram_merge=True, max_running_requests=1, **changes)
        given = config, self.target, self.device.type, self.target.architecture.max_positions
        if config.speculative_learn and "speculative_draft_model_path" not in changes:
            learner = choose_learner(*given)
            assert isinstance(learner, LearningSpec)
            return learner.model
        return choose_drafter(*given)

    def replay(self, spec: DrafterSpec, recordings: Recordings, paths: Sequence[Path]) -> Agreement:
        kernels = self.kernels()
        with torch.inference_mode():
            return replay(spec.load(kernels), spec, kernels, recordings.texts(paths, spec.taps))
