"""The training in `distill`. Its schedule runs on the clock, so that it ends well whatever the machine's speed."""

import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from draftwood.core.errors import ConfigError
from draftwood.drafters.compact import shrink
from draftwood.drafters.published import read_format
from draftwood.drafters.training.data import Batches, frequent_tokens
from draftwood.drafters.training.files import publish, serialize, write_whole
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recordings
from draftwood.drafters.training.trainer import Trainer, make_student
from draftwood.drafters.training.warm_start import draw_sample, warm_start
from draftwood.models.loading.stored import unpickle
from draftwood.models.registry import ModelSpec

SAVING_SECONDS = 120.0

State = dict[str, Any]

_FORMAT = 2
_WARM_UP_STEPS, _DECAY_SHARE = 20, 0.8
_WEIGHT_DECAY = 0.3  # High, since the recordings are seen several times.


@dataclass(slots=True)
class Progress:
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    agreement: float = 0.0  # A running mean.


def read_state(path: Path) -> State | None:
    """What an earlier run left, if any."""
    if not path.exists():
        return None
    state = unpickle(path)
    if not isinstance(state, dict) or state.get("format") not in (1, _FORMAT):
        raise ConfigError(f"{path} is damaged or from a later Draftwood; delete it to train afresh.")
    return _upgraded(state) if state["format"] == 1 else state


def _upgraded(state: State) -> State:
    """In format 1, AdamW trained the matrices too. Its first moment is what Muon keeps."""
    moments, (group,) = state["optimizer"]["state"], state["optimizer"]["param_groups"]
    numbered = [(name, weight.ndim == 2, moments[n]) for n, (name, weight) in enumerate(state["student"].items())]
    vectors = dict(enumerate(own for _, is_matrix, own in numbered if not is_matrix))
    return state | {
        "settings": state["settings"] | {"sliding_window": None},
        "momenta": {name: own["exp_avg"] for name, is_matrix, own in numbered if is_matrix},
        "optimizer": {"state": vectors, "param_groups": [group | {"params": [*vectors]}]},
    }


class Distillation:
    def __init__(
        self,
        recipe: Recipe,
        target: ModelSpec,
        recordings: Recordings,
        paths: Sequence[Path],
        device: torch.device,
        state_path: Path,
    ) -> None:
        arch, state = target.architecture, read_state(state_path)
        self._recipe, self._config, self._state_path = recipe, recipe.config(arch), state_path
        self._settings = {"model": recordings.model} | asdict(recipe)
        self.progress = Progress(**state["progress"]) if state else Progress()
        torch.manual_seed(recipe.seed + self.progress.steps)
        if state:
            token_ids = state["token_ids"].clone()
        else:
            token_ids = frequent_tokens(recordings.texts(paths, ()), arch.vocab_size, recipe.draft_vocab_size)
        form, texts = read_format(self._config, arch), recordings.texts(paths, (*recipe.taps, arch.num_layers))
        assert form
        self.student = student = make_student(form, target, token_ids, recipe.depth).to(device)
        self._trainer = trainer = Trainer(student, _WEIGHT_DECAY)
        self._batches = Batches(texts, recipe.batch_tokens, student.context, recipe.seed)
        if state:
            student.load_state_dict(state["student"])
            student.tap_scales.copy_(state["tap_scales"])
            trainer.adam.load_state_dict(state["optimizer"])
            trainer.momenta = {name: each.to(device, copy=True) for name, each in state["momenta"].items()}
            self._batches.drawn = state["drawn"]
        else:
            student.measure_taps(sample := draw_sample(texts, device))
            warm_start(student, recipe, sample)

    def run(self, seconds: float) -> Iterator[Progress]:
        """Until it has had this many over all runs, and for at least one step."""
        progress, began, saved = self.progress, time.monotonic() - self.progress.seconds, self.progress.seconds
        packs = self._batches.on(self._trainer.device)
        while progress.seconds < seconds or not progress.steps:
            pack, left = next(packs), 1 - progress.seconds / seconds
            share = min((progress.steps + 1) / _WARM_UP_STEPS, 1, left / _DECAY_SHARE)
            agreement = self._trainer.step(pack, self._recipe.learning_rate * share)
            progress.steps, progress.tokens = progress.steps + 1, progress.tokens + int(pack.is_answer.sum())
            progress.agreement += (agreement - progress.agreement) / min(progress.steps, 20)
            progress.seconds = time.monotonic() - began
            if progress.seconds >= min(saved + SAVING_SECONDS, seconds):
                self._save()
                saved = progress.seconds
            yield progress

    def publish(self, folder: Path, *, compact: bool) -> None:
        """A compact drafter has 8 bits, and leaves out its rows of the target's head. Only Draftwood reads that."""
        tensors = self.student.tensors()
        if compact:
            publish(folder, self._config | {"lm_head_from_target": True}, serialize(shrink(tensors)))
        else:
            head = {"lm_head.weight": self.student.head.to(torch.bfloat16)} if "d2t" in tensors else {}
            publish(folder, self._config, serialize(tensors | head))

    def _save(self) -> None:
        state = {
            "format": _FORMAT,
            "settings": self._settings,
            "progress": asdict(self.progress),
            "drawn": self._batches.drawn,
            "token_ids": self.student.token_ids,
            "tap_scales": self.student.tap_scales,
            "student": self.student.state_dict(),
            "momenta": self._trainer.momenta,
            "optimizer": self._trainer.adam.state_dict(),
        }
        torch.save(state, content := io.BytesIO())
        write_whole(self._state_path, content.getvalue())
