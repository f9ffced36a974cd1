"""Rounds of training on the buffer. A round's weights serve only if they do better on the held-out answers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from draftwood.core.messages.learning import Learning, Update
from draftwood.drafters.learning.buffer import AnswerBuffer
from draftwood.drafters.learning.folder import LearningFolder
from draftwood.drafters.learning.gate import Gate
from draftwood.drafters.model_drafter import TappedDrafter
from draftwood.drafters.tapped import TappedSpec, read_token_ids
from draftwood.drafters.training.data import Batches
from draftwood.drafters.training.files import publish
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recording
from draftwood.drafters.training.replay import replay
from draftwood.drafters.training.trainer import DivergedError, Trainer, make_student
from draftwood.drafters.training.warm_start import draw_sample, warm_start
from draftwood.kernels.interface import Kernels
from draftwood.models.loading.stored import HeldWeights

ROUND_STEPS = 40
LEAST_HELD_OUT, _MOST_HELD_OUT = 500, 3000  # Answer tokens.
_PASSES = 5  # That an answer is trained on, on average. More would learn it by heart.
_WARM_UP_STEPS = 3
_TUNING_SHARE = 0.5  # Of the learning rate, for weights that are trained already.
_LEAST_GAIN = 1.003
_MOST_LOSS = 0.9  # Below this share of the serving weights' accept length, training starts again from those.
_REPORTED = 100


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

    def run(self) -> None:
        while True:
            self.gate.await_work(self._is_due)
            with self.gate.yielding():
                self._round(*self.buffer.split())

    def _is_due(self) -> bool:
        training, held_out = (sum(each.answer_tokens for each in part) for part in self.buffer.split())
        self._spent = max(
            self._spent, self.buffer.heard - training
        )  # What the buffer has dropped is no reason to train.
        wanted = min(ROUND_STEPS * self.recipe.batch_tokens / _PASSES, training)
        return held_out >= LEAST_HELD_OUT and self.buffer.heard - self._spent >= wanted > LEAST_HELD_OUT

    def _round(self, training: list[Recording], held_out: list[Recording]) -> None:
        trainer = self._trainer = self._trainer or self._begin(training)
        packs = Batches(training, self.recipe.batch_tokens, trainer.student.context, self.learning.updates)
        rate, tokens = self.recipe.learning_rate * (1 if self.spec.is_untrained else _TUNING_SHARE), 0
        try:
            for step, pack in enumerate(itertools.islice(packs.on(trainer.device), ROUND_STEPS)):
                self._spent += (count := int(pack.is_answer.sum())) / _PASSES
                tokens += count
                trainer.step(pack, rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / ROUND_STEPS))
        except DivergedError:
            self._trainer = None
            return
        self._offer({name: each.cpu() for name, each in trainer.student.tensors().items()}, _newest(held_out), tokens)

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

    def _offer(self, tensors: dict[str, Tensor], held_out: list[Recording], tokens: int) -> None:
        spec = replace(self.spec, held=HeldWeights(tensors))
        with torch.inference_mode():
            trial = spec.load(self.kernels)
            assert isinstance(trial, TappedDrafter)
            offered = [each.clone() for each in trial.trainable]
            new = replay(trial, spec, self.kernels, held_out, self.gate.alone).accept_length
            _overwrite(trial.trainable, self.serving.trainable)
            old = replay(trial, spec, self.kernels, held_out, self.gate.alone).accept_length
            if is_better := new > _LEAST_GAIN * old:
                publish(self.folder.path, self.config, tensors)
                with self.gate.alone():
                    _overwrite(self.serving.trainable, offered)
                    self.on_adoption()
                self.spec = spec
            elif new < _MOST_LOSS * old:
                self._trainer = None
        before = self.learning
        update = Update(before.updates + 1, new, old, len(held_out), tokens, is_better)
        self.learning = Learning(update.number, before.adopted + is_better, (*before.latest, update)[-_REPORTED:])
        self.folder.note(self.learning)


def _newest(answers: list[Recording]) -> list[Recording]:
    totals = itertools.accumulate(each.answer_tokens for each in reversed(answers))
    return answers[-1 - sum(total < _MOST_HELD_OUT for total in totals) :]


def _overwrite(weights: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    """In place, so that graphs stay valid."""
    for own, other in zip(weights, others, strict=True):
        own.copy_(other)
