"""DFlash's training: a block at each position of the answers, all in one pass."""

from typing import Any

import torch
from torch import Tensor, nn

from draftwood.drafters.training.data import Pack
from draftwood.drafters.training.layers import Layer, Student
from draftwood.drafters.training.recipe import EPS, Recipe
from draftwood.models.registry import ModelSpec


class DFlashStudent(Student):
    def __init__(self, recipe: Recipe, target: ModelSpec, token_ids: Tensor, tap_scales: Tensor) -> None:
        super().__init__(recipe, target, token_ids, tap_scales)
        hidden = self.target.hidden_size
        self.hidden_norm = nn.RMSNorm(hidden, EPS)
        self.layers = nn.ModuleList(Layer(recipe, hidden, hidden, qk_norm=True) for _ in range(recipe.layers))
        self._mask_token = self.target.vocab_size - 1  # Padding, or else the rarest word.

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            **self.recipe.layer_config(self.target),
            "block_size": self.recipe.depth + 1,
            "dflash_config": {
                "mask_token_id": self._mask_token,
                "target_layer_ids": [tap - 1 for tap in self.recipe.taps],
            },
        }

    def tensors(self) -> dict[str, Tensor]:
        found = super().tensors()
        if self.recipe.draft_vocab_size == self.target.vocab_size:  # The original layout has no place for these.
            del found["d2t"], found["t2d"]
        return found

    def row_log_probs(self, x: Tensor, above: Tensor) -> Tensor:
        """For rows of blocks, given the token that came before each."""
        return self.log_probs(x)

    def loss(self, pack: Pack) -> tuple[Tensor, Tensor]:
        labels, label_rows = self.soft_labels(pack)
        anchors, rows = (label_rows >= 0).nonzero()[:, 0], torch.arange(self.recipe.depth + 1, device=labels.device)
        features, positions = self.hidden_norm(self.fuse(pack)), pack.positions[anchors, None] + rows
        x = self.embed(torch.where(rows == 0, pack.tokens[anchors, None], self._mask_token))  # [anchors, block, width]
        for layer in self.layers:
            assert isinstance(layer, Layer)
            attention, inputs = layer.self_attn, layer.input_layernorm(x)
            own, context = attention.key_values(inputs, positions), attention.key_values(features, pack.positions)
            if layer is self.layers[-1]:  # The anchor's row predicts nothing.
                x, inputs, positions = x[:, 1:], inputs[:, 1:], positions[:, 1:]
            x = layer.finish(x + attention(inputs, positions, own, context, pack, anchors, first=0))

        # Row j is drawn from the target's state at the position before its own.
        before = (anchors[:, None] + rows[:-1]).clamp(max=len(label_rows) - 1)
        wanted_rows = label_rows[before]
        counts = (rows[:-1] <= pack.remaining[anchors, None]) & (wanted_rows >= 0)
        log_probs, wanted = self.row_log_probs(x[counts], pack.tokens[before[counts]]), labels[wanted_rows[counts]]
        depths = rows[:-1].expand_as(counts)[counts]
        weights = torch.exp(-depths / (len(rows) / 2))
        agreement = (log_probs.argmax(-1) == wanted.argmax(-1))[depths == 0].float().mean()
        return -((wanted * log_probs).sum(-1) * weights).sum() / self.recipe.batch_tokens, agreement
