"""The training loop. Its schedule runs on the clock, so that it ends well whatever the machine's speed."""

import io
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save

from draftwood.core.errors import ConfigError, EngineError
from draftwood.drafters.training.data import Batches, frequent_tokens, tap_scales
from draftwood.drafters.training.dflash import DFlashStudent
from draftwood.drafters.training.dspark import DSparkStudent
from draftwood.drafters.training.eagle3 import Eagle3Student
from draftwood.drafters.training.layers import Student
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recordings, write_whole
from draftwood.drafters.training.warm_start import SAMPLE_TOKENS, warm_start
from draftwood.models.loading.stored import unpickle
from draftwood.models.registry import ModelSpec

SAVING_SECONDS = 120.0

_FORMAT = 1
_STUDENTS: dict[str, type[Student]] = {"EAGLE3": Eagle3Student, "DFLASH": DFlashStudent, "DSPARK": DSparkStudent}
_WARM_UP_STEPS, _DECAY_SHARE = 20, 0.8


@dataclass(slots=True)
class Progress:
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    agreement: float = 0.0  # A running mean.


def read_state(path: Path, recipe: Recipe, model: str) -> dict | None:
    """What an earlier run left, if any."""
    if not path.exists():
        return None
    state = unpickle(path)
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise ConfigError(f"{path} is damaged or from a later Draftwood; delete it to train afresh.")
    for name, value in ({"model": model} | asdict(recipe)).items():
        if state["settings"][name] != value:
            raise ConfigError(
                f"{path.parent} was trained with {name} {state['settings'][name]}, not {value}; "
                "repeat those settings, or choose another --output."
            )
    return state


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        target: ModelSpec,
        recordings: Recordings,
        paths: Sequence[Path],
        device: torch.device,
        state_path: Path,
    ) -> None:
        arch, state = target.architecture, read_state(state_path, recipe, recordings.model)
        self._settings, self._device, self._state_path = (
            {"model": recordings.model} | asdict(recipe),
            device,
            state_path,
        )
        self.progress = Progress(**state["progress"]) if state else Progress()
        torch.manual_seed(recipe.seed + self.progress.steps)
        if state:
            token_ids, scales = state["token_ids"].clone(), state["tap_scales"].clone()
        else:
            token_ids = frequent_tokens(recordings, paths, arch.vocab_size, recipe.draft_vocab_size)
            scales = tap_scales(recordings, paths, recipe.taps)
        self.student = _STUDENTS[recipe.algorithm](recipe, target, token_ids, scales).to(device)
        self._optimizer = torch.optim.AdamW(self.student.parameters(), betas=(0.9, 0.98), fused=True)
        taps = (*recipe.taps, arch.num_layers)
        self._batches = Batches(recordings, paths, taps, recipe.batch_tokens, recipe.seed)
        if state:
            self.student.load_state_dict(state["student"])
            self._optimizer.load_state_dict(state["optimizer"])
            self._batches.drawn = state["drawn"]
        else:
            warm_start(self.student, next(Batches(recordings, paths, taps, SAMPLE_TOKENS, -1).on(device)))

    def run(self, seconds: float) -> Iterator[Progress]:
        """Until it has had this many over all runs, and for at least one step."""
        progress, began, saved = self.progress, time.monotonic() - self.progress.seconds, self.progress.seconds
        packs = self._batches.on(self._device)
        while progress.seconds < seconds or not progress.steps:
            pack, left = next(packs), 1 - progress.seconds / seconds
            share = min((progress.steps + 1) / _WARM_UP_STEPS, 1, left / _DECAY_SHARE)
            self._optimizer.param_groups[0]["lr"] = self.student.recipe.learning_rate * share
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda"):
                loss, agreement = self.student.loss(pack)
            self._optimizer.zero_grad()
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0).isfinite():
                raise EngineError("Training has diverged; start again in a new --output, with a lower --learning-rate.")
            self._optimizer.step()
            progress.steps, progress.tokens = progress.steps + 1, progress.tokens + int(pack.is_answer.sum())
            progress.agreement += (float(agreement.nan_to_num()) - progress.agreement) / min(progress.steps, 20)
            progress.seconds = time.monotonic() - began
            if progress.seconds >= min(saved + SAVING_SECONDS, seconds):
                self._save()
                saved = progress.seconds
            yield progress

    def publish(self, folder: Path, *, compact: bool) -> None:
        """A compact drafter leaves out its rows of the target's head, which only Draftwood then finds."""
        student = self.student
        tensors = student.tensors()
        if "d2t" in tensors and not compact:
            tensors["lm_head.weight"] = student.head.to(torch.bfloat16)
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, {"format": "pt"})
        write_whole(folder / "model.safetensors", content)
        config = student.config() | ({"lm_head_from_target": True} if compact else {})
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _save(self) -> None:
        state = {
            "format": _FORMAT,
            "settings": self._settings,
            "progress": asdict(self.progress),
            "drawn": self._batches.drawn,
            "token_ids": self.student.token_ids,
            "tap_scales": self.student.tap_scales,
            "student": self.student.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }
        torch.save(state, content := io.BytesIO())
        write_whole(self._state_path, content.getvalue())
