"""Steps of gradient descent on a student, for `distill` and for learning while serving."""

import torch
from torch import Tensor

from draftwood.core.errors import EngineError
from draftwood.drafters.dflash.format import DFlashFormat
from draftwood.drafters.eagle.format import Eagle3Format
from draftwood.drafters.formats import DraftFormat
from draftwood.drafters.training.data import Pack
from draftwood.drafters.training.dflash import DFlashStudent
from draftwood.drafters.training.dspark import DSparkStudent
from draftwood.drafters.training.eagle3 import Eagle3Student
from draftwood.drafters.training.muon import muon_step
from draftwood.drafters.training.student import Student
from draftwood.models.registry import ModelSpec


class DivergedError(EngineError):
    pass


def make_student(form: DraftFormat, target: ModelSpec, token_ids: Tensor, depth: int) -> Student:
    """With random weights. `depth` is for EAGLE-3, since a block has its own."""
    if isinstance(form, Eagle3Format):
        return Eagle3Student(form, target, token_ids, depth)
    assert isinstance(form, DFlashFormat)
    return (DSparkStudent if form.transition else DFlashStudent)(form, target, token_ids)


class Trainer:
    """Matrices follow Muon, and norms and biases AdamW."""

    def __init__(self, student: Student, weight_decay: float = 0.0) -> None:
        """Only the matrices decay."""
        self._weight_decay = weight_decay
        self.student, self.device = student, student.token_ids.device
        self._matrices = {name: each for name, each in student.named_parameters() if each.ndim == 2}
        self.momenta = {name: torch.zeros_like(each) for name, each in self._matrices.items()}
        vectors = [each for name, each in student.named_parameters() if name not in self._matrices]
        self.adam = torch.optim.AdamW(vectors, betas=(0.9, 0.98), weight_decay=0, fused=True)
        is_fast = self.device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
        self._dtype = torch.bfloat16 if is_fast else torch.float32

    def step(self, pack: Pack, rate: float) -> float:
        """Gives how often the student's first draft was the target's likeliest token."""
        student = self.student
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype is torch.bfloat16):
            labels = student.label(pack)
            if not len(labels.probabilities):
                return 0.0
            loss, agreement = student.loss(pack, labels)
        (loss / pack.is_answer.sum()).backward()
        if not torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0).isfinite():
            raise DivergedError("Training has diverged; start again in a new --output, with a lower --learning-rate.")
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        for name, weight in self._matrices.items():
            if weight.grad is not None:
                weight.data.mul_(1 - rate * self._weight_decay)
                muon_step(weight, weight.grad, self.momenta[name], rate, self._dtype)
        student.zero_grad()
        return float(agreement)
