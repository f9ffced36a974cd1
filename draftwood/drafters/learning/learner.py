"""Rounds of training on the buffer. A round's weights serve only if they do better on the held-out answers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from draftwood.core.messages.learning import Learning, Update
from draftwood.drafters.learning.buffer import AnswerBuffer
from draftwood.drafters.learning.folder import LearningFolder
from draftwood.drafters.learning.gate import Gate
from draftwood.drafters.model_drafter import TappedDrafter
from draftwood.drafters.tapped import TappedSpec, read_token_ids
from draftwood.drafters.training.data import Batches
from draftwood.drafters.training.files import serialize
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recording
from draftwood.drafters.training.replay import replay
from draftwood.drafters.training.trainer import DivergedError, Trainer, make_student
from draftwood.drafters.training.warm_start import draw_sample, warm_start
from draftwood.kernels.interface import Kernels
from draftwood.models.loading.stored import HeldWeights

LEAST_STEPS, MOST_STEPS = 24, 64  # In a round.
LEAST_HELD_OUT, _MOST_HELD_OUT = 500, 2000  # Answer tokens.
_PASSES = 5  # That an answer is trained on, on average. More would learn it by heart.
_WARM_UP_STEPS = 3
TUNING_SHARE = 0.5  # Of the learning rate, for weights that are trained already.
_MOST_DIVERGED = 3
_LEAST_GAIN = 1.003
_MOST_LOSS = 0.9  # Below this share of the serving weights' accept length, training starts again from those.


@dataclass(eq=False)
class Learner:
    """It runs on a thread of its own, behind the gate."""

    spec: TappedSpec  # Of the serving weights.
    config: Mapping[str, Any]
    recipe: Recipe
    folder: LearningFolder
    kernels: Kernels
    serving: TappedDrafter
    buffer: AnswerBuffer
    gate: Gate
    on_adoption: Callable[[], None]
    learning: Learning
    _trainer: Trainer | None = None
    _spent: float = 0.0  # Of the tokens that the buffer has heard.
    _diverged: int = 0  # Rounds in a row.

    def run(self) -> None:
        while True:
            self.gate.await_work(lambda: self._is_behind() or self._steps_due() > 0)
            with self.gate.yielding():
                self._catch_up()
                if steps := self._steps_due():
                    self._round(steps)

    def give_up(self, problem: str) -> None:
        self._trainer, self.learning = None, msgspec.structs.replace(self.learning, problem=problem)

    def _steps_due(self) -> int:
        training, held_out = (sum(each.answer_tokens for each in part) for part in self.buffer.split())
        self._spent = max(self._spent, self.buffer.heard - training)  # What the buffer has dropped earns no steps.
        steps = int(_PASSES * (self.buffer.heard - self._spent) / self.recipe.batch_tokens)
        return min(steps, MOST_STEPS) if steps >= LEAST_STEPS and held_out >= LEAST_HELD_OUT else 0

    def _round(self, steps: int) -> None:
        clears, (training, held_out) = self.buffer.clears, self.buffer.split()
        if not (training and held_out):
            return
        trainer = self._trainer or self._begin(training)
        self._trainer = None  # Unless this round ends well, the next begins from the serving weights.
        packs = Batches(training, self.recipe.batch_tokens, trainer.student.context, self.learning.updates)
        rate, tokens = self.recipe.learning_rate * (1 if self.spec.is_untrained else TUNING_SHARE), 0
        for step, pack in enumerate(itertools.islice(packs.on(trainer.device), steps)):
            self._spent += (count := int(pack.is_answer.sum())) / _PASSES
            tokens += count
            try:
                trainer.step(pack, rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps))
            except DivergedError:
                self._diverged += 1
                if self._diverged < _MOST_DIVERGED:
                    return
                raise DivergedError(f"Training has diverged in {_MOST_DIVERGED} rounds in a row.") from None
            if self.buffer.clears != clears:  # Its answers are to be forgotten.
                return
        self._diverged = 0
        self._catch_up()
        tensors = {name: each.cpu() for name, each in trainer.student.tensors().items()}
        if self._offer(tensors, _newest(held_out), tokens):
            self._trainer = trainer

    def _is_behind(self) -> bool:
        return self.folder.learning().adopted != self.learning.adopted

    def _catch_up(self) -> None:
        """Takes over what another replica has put into the folder."""
        if (learning := self.folder.learning()).adopted != self.learning.adopted and (found := self.folder.drafter()):
            with torch.inference_mode():
                self._adopt(spec := replace(self.spec, checkpoint=found, held=None), self._load(spec).trainable)
            self._trainer = None
        self.learning = learning

    def _begin(self, training: Sequence[Recording]) -> Trainer:
        spec, device = self.spec, self.kernels.device
        weights, size = spec.open_weights(), spec.format.layers.vocab_size
        reduced = read_token_ids(weights, spec.format.draft_vocab_size, size, is_stored=True)
        token_ids = torch.arange(size) if reduced is None else torch.from_numpy(reduced)
        student = make_student(spec.format, spec.target, token_ids, spec.depth)
        if not spec.is_untrained:
            student.start_from(weights)
        student.to(device).measure_taps(sample := draw_sample(training, device))
        if spec.is_untrained:
            warm_start(student, self.recipe, sample)
        return Trainer(student)

    def _offer(self, tensors: dict[str, Tensor], held_out: list[Recording], tokens: int) -> bool:
        """Says whether training should go on from these weights."""
        spec, before = replace(self.spec, held=HeldWeights(tensors)), self.learning
        with torch.inference_mode():
            trial = self._load(spec)
            offered = [each.clone() for each in trial.trainable]
            new = replay(trial, spec, self.kernels, held_out, self.gate.alone).accept_length
            _overwrite(trial.trainable, self.serving.trainable)
            old = replay(trial, spec, self.kernels, held_out, self.gate.alone).accept_length
            weights = serialize(tensors) if new > _LEAST_GAIN * old else None
            update = Update(0, new, old, len(held_out), tokens, adopted=False)
            learning = self.folder.add(update, self.config, weights, before.adopted)
            if is_adopted := learning.latest[-1].adopted:
                self._adopt(spec, offered)
        if learning.adopted == before.adopted + is_adopted:  # Otherwise it has yet to catch up.
            self.learning = learning
        return new > _MOST_LOSS * old

    def _load(self, spec: TappedSpec) -> TappedDrafter:
        drafter = spec.load(self.kernels)
        assert isinstance(drafter, TappedDrafter)
        return drafter

    def _adopt(self, spec: TappedSpec, weights: Sequence[Tensor]) -> None:
        with self.gate.alone():
            _overwrite(self.serving.trainable, weights)
            self.on_adoption()
        self.spec = spec


def _newest(answers: list[Recording]) -> list[Recording]:
    totals = itertools.accumulate(each.answer_tokens for each in reversed(answers))
    return answers[-1 - sum(total < _MOST_HELD_OUT for total in totals) :]


def _overwrite(weights: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    """In place, so that graphs stay valid."""
    for own, other in zip(weights, others, strict=True):
        own.copy_(other)
