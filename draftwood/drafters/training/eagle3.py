"""EAGLE-3's training: several drafting steps, each fed the drafter's own feature and the true token."""

import torch
from torch import Tensor, nn

from draftwood.drafters.eagle.format import Eagle3Format
from draftwood.drafters.training.data import Pack
from draftwood.drafters.training.layers import GroupedAttention, Layer, Layers, Norm, for_products
from draftwood.drafters.training.student import Labels, Student
from draftwood.models.loading.weights import Weights
from draftwood.models.registry import ModelSpec

_LAYER = "midlayer."


class _PairingLayer(Layer):
    def __init__(self, arch: Layers) -> None:
        super().__init__(arch, 2 * arch.hidden_size)
        self.hidden_norm = Norm(arch.hidden_size, arch.eps)
        # A token reaches the residual only through attention. Queries that equal their keys make each look at itself.
        if isinstance(attention := self.self_attn, GroupedAttention):
            keys = attention.k_proj.weight.data.mul_(2).unflatten(0, (-1, 2 * len(attention.frequencies)))
            group = attention.q_proj.out_features // attention.k_proj.out_features
            attention.q_proj.weight.data = keys.repeat_interleave(group, 0).flatten(0, 1)


class Eagle3Student(Student):
    form: Eagle3Format

    def __init__(self, form: Eagle3Format, target: ModelSpec, token_ids: Tensor, depth: int) -> None:
        super().__init__(form, target, token_ids)
        self.midlayer, self._layer_name = _PairingLayer(form.layers), _LAYER
        self._depth, self.context = depth, form.window
        eps, count = form.layers.eps, len(form.taps)
        self.fc_norm = nn.ModuleList(Norm(form.target_hidden_size, eps) for _ in range(count * form.fc_norm))
        self.input_norm = Norm(self.fc.in_features, eps) if form.norm_before_fc else nn.Identity()

    def _published(self, weights: Weights) -> dict[str, Tensor]:
        self._layer_name = _LAYER if weights.has(f"{_LAYER}hidden_norm.weight") else "layers.0."
        return {name.replace(_LAYER, self._layer_name): each for name, each in self.named_parameters()}

    def tensors(self) -> dict[str, Tensor]:
        return {name.replace(_LAYER, self._layer_name): each for name, each in super().tensors().items()}

    def fc_inputs(self, taps: Tensor) -> Tensor:
        if len(self.fc_norm):
            parts = taps.chunk(len(self.fc_norm), dim=1)
            taps = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=1)
        return self.input_norm(taps)

    def loss(self, pack: Pack, labels: Labels) -> tuple[Tensor, Tensor]:
        layer, attention = self.midlayer, self.midlayer.self_attn
        # Each token with the feature before it. A text's first has none.
        inputs, x = self._pair(pack.tokens, self.fuse(pack).roll(1, 0))
        context = attention.key_values(inputs, pack.positions)

        anchors = (labels.rows >= 0).nonzero()[:, 0]
        x, inputs, own = x[anchors, None], inputs[anchors, None], [part[anchors, None] for part in context]
        total = agreement = x.new_zeros(())
        for step in range(self._depth):
            here = anchors + step
            positions = pack.positions[here, None]
            if step:
                inputs, x = self._pair(pack.tokens[here, None], x)
                own = [torch.cat(pair, 1) for pair in zip(own, attention.key_values(inputs, positions), strict=True)]
            starts = (pack.positions[anchors, None] + 1 - (self.context or len(pack.positions))).clamp(min=1)
            x = layer.finish(x + attention(inputs, positions, own, context, self.sight(pack, anchors, starts)))
            normalized = self.norm(x)
            losses, agrees, chances = labels.score(self.logits(normalized[:, 0], labels), here)
            total, agreement = total + losses.sum(), agreement if step else agrees.float().mean()

            # A chain goes on about as often as a tree would follow it, which spends the work on steps that occur.
            goes_on = (torch.rand_like(chances) < chances) & (pack.remaining[here] > 0)
            goes_on &= labels.rows.roll(-1)[here] >= 0
            if not goes_on.any():
                break
            x = (normalized if self.form.norm_output else x)[goes_on]
            anchors, own = anchors[goes_on], [part[goes_on] for part in own]
        return total, agreement

    def _pair(self, tokens: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's inputs, and its residual."""
        normalized = self.midlayer.hidden_norm(features)
        parts = [for_products(part) for part in (self.midlayer.input_layernorm(self.embed(tokens)), normalized)]
        return torch.cat(parts, dim=-1), normalized if self.form.norm_before_residual else features
