"""What all drafters in training share: frozen tables, the target's distributions as labels, and their tensors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftwood.drafters.formats import DraftFormat
from draftwood.drafters.training.data import Pack
from draftwood.drafters.training.layers import Norm, Sight, for_products, linear
from draftwood.models.loading.weights import Weights
from draftwood.models.registry import VOCABULARY_TENSORS, ModelSpec

ALWAYS_SCORED = 3072  # The lowest ids, which are the commonest.
_SAMPLED = 1536  # Of the others, in each batch.
_COLUMN_MULTIPLE = 256  # A CPU's matrix product is compiled for each shape.


class Labels(NamedTuple):
    """The target's distributions over some columns of the draft vocabulary."""

    columns: Tensor
    head: Tensor  # The student's rows for them.
    offsets: Tensor  # For their logits: a sampled column also stands for those that were left out.
    probabilities: Tensor  # [labelled positions, columns]
    rows: Tensor  # For each position. It is -1 in a prompt, and before a token that cannot be drafted.
    following: Tensor  # For each position, the column of the token that came next.

    def score(self, logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each of these: the cross-entropy, whether the favourites agree, and the chance that a tree goes on.

        A tree has room for several guesses, so that chance is above the probability of the token that came next.
        """
        log_probs, wanted = logits.log_softmax(-1), self.probabilities[self.rows[positions]]
        with torch.no_grad():
            agrees = wanted.gather(1, log_probs.argmax(-1, keepdim=True))[:, 0] == wanted.amax(-1)
            goes_on = (log_probs.gather(1, self.following[positions, None])[:, 0].float() / 2).exp()
        return -(wanted * log_probs).sum(-1).float(), agrees, goes_on


class Student(nn.Module):
    """A drafter in training. Its embedding and head stay frozen, and are the target's unless it brings its own."""

    embedding: Tensor
    head: Tensor
    teacher_head: Tensor
    teacher_gain: Tensor
    token_ids: Tensor
    draft_ids: Tensor  # For each of the target's tokens, or -1.
    tap_scales: Tensor  # Bring each input of `fc` to unit size. They differ a thousandfold.
    context: int | None  # The positions before an anchor that it can see.

    def __init__(self, form: DraftFormat, target: ModelSpec, token_ids: Tensor) -> None:
        super().__init__()
        self.form, self.target, weights = form, target.architecture, target.open_weights(tensors=VOCABULARY_TENSORS)
        final_norm, hidden = self.target.read_final_norm(weights), form.layers.hidden_size
        self._teacher_eps, inputs = final_norm.eps, len(form.taps) * form.target_hidden_size
        self._own_tables: list[str] = []
        head = self.target.read_head(weights)[token_ids]
        frozen = {
            "embedding": self.target.read_embedding(weights).clone(),
            "head": head,
            "teacher_head": head,
            "teacher_gain": final_norm.weight.float().clone(),
            "token_ids": token_ids,
            "draft_ids": torch.full((self.target.vocab_size,), -1).index_put(
                (token_ids,), torch.arange(len(token_ids))
            ),
            "tap_scales": torch.ones(inputs),
        }
        for name, tensor in frozen.items():
            self.register_buffer(name, tensor, persistent=False)
        self.fc, self.norm = linear(inputs, hidden, 0.3), Norm(hidden, form.layers.eps)
        if hidden == len(self.teacher_gain):
            self.norm.weight.data = self.teacher_gain.clone()

    def loss(self, pack: Pack, labels: Labels) -> tuple[Tensor, Tensor]:
        """The loss summed over the anchors, and how often the first draft is the target's likeliest token."""
        raise NotImplementedError

    @torch.no_grad()
    def start_from(self, weights: Weights) -> None:
        """Takes over a published drafter."""
        for name, parameter in self._published(weights).items():
            is_matrix, shape = parameter.ndim == 2, parameter.shape
            module = name.removesuffix(".weight")
            parameter.copy_(weights.unpacked(module, (shape[0], shape[1])) if is_matrix else weights.read(name, shape))
        for name, table in ("embed_tokens.weight", "embedding"), ("lm_head.weight", "head"):
            if weights.has(name):
                setattr(self, table, weights.read(name, [len(getattr(self, table)), self.fc.out_features]).clone())
                self._own_tables.append(name)

    def _published(self, weights: Weights) -> dict[str, Tensor]:
        """Its parameters that a published drafter has, by their names there."""
        return dict(self.named_parameters())

    @torch.no_grad()
    def measure_taps(self, sample: Pack) -> None:
        """Sets `tap_scales`, once. What it computes stays the same."""
        squares = self.fc_inputs(sample.taps[sample.is_answer].float()).square().mean(0)
        self.tap_scales = squares.clamp(min=1e-12).rsqrt()
        self.fc.weight /= self.tap_scales

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        """Everything of its own, as published."""
        tables = {"embed_tokens.weight": self.embedding, "lm_head.weight": self.head}
        found = self.state_dict() | {"fc.weight": self.fc.weight * self.tap_scales}
        found |= {name: tables[name] for name in self._own_tables}
        found = {name: tensor.to(torch.bfloat16) for name, tensor in found.items()}
        offsets = self.token_ids - torch.arange(len(self.token_ids), device=self.token_ids.device)
        return found | {"d2t": offsets, "t2d": self.draft_ids >= 0}

    def fc_inputs(self, taps: Tensor) -> Tensor:
        return taps

    def fuse(self, pack: Pack) -> Tensor:
        return self.fc(self.fc_inputs(pack.taps) * self.tap_scales).float()

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].float()

    def logits(self, normalized: Tensor, labels: Labels) -> Tensor:
        return F.linear(normalized, labels.head, labels.offsets)

    def sight(self, pack: Pack, anchors: Tensor, starts: Tensor, own: Tensor | None = None) -> Sight:
        counts = pack.texts[anchors].bincount(minlength=len(pack.lengths)).tolist()
        return Sight(pack.lengths, counts, starts, pack.positions[anchors], own)

    @torch.no_grad()
    def label(self, pack: Pack) -> Labels:
        """A head is much of a step's work, so it scores the common tokens, the batch's own, and a sample of others."""
        count, next_ids = len(self.token_ids), self.draft_ids[pack.next_tokens]
        is_sure = torch.arange(count, device=next_ids.device) < ALWAYS_SCORED
        is_sure[next_ids.clamp(min=0)] = True
        rest = (~is_sure).nonzero()[:, 0]
        size = _SAMPLED + (len(rest) - count) % _COLUMN_MULTIPLE
        sampled = rest[torch.randperm(len(rest), device=rest.device)[:size]]
        columns = torch.cat([is_sure.nonzero()[:, 0], sampled])
        offsets = ~is_sure[columns] * math.log(max(len(rest), 1) / max(len(sampled), 1))

        def rows_of(head: Tensor) -> Tensor:
            """Centred, which changes no probability and leaves the logits small enough for 16 bits."""
            rows = head[columns].float()
            return for_products(rows - rows.mean(0))

        teacher, usable = rows_of(self.teacher_head), pack.is_answer & (next_ids >= 0)
        final = F.rms_norm(pack.final[usable].float(), self.teacher_gain.shape, self.teacher_gain, self._teacher_eps)
        return Labels(
            columns=columns,
            head=rows_of(self.head) if "lm_head.weight" in self._own_tables else teacher,
            offsets=offsets,
            probabilities=F.linear(final, teacher, offsets).softmax(-1),
            rows=torch.where(usable, usable.cumsum(0) - 1, -1),
            following=(is_sure.cumsum(0) - 1)[next_ids.clamp(min=0)],
        )
