"""DFlash's training: a block at each position of the answers, all in one pass."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftwood.drafters.dflash.format import DFlashFormat
from draftwood.drafters.training.data import Pack
from draftwood.drafters.training.layers import Layer, Norm, for_products
from draftwood.drafters.training.student import Labels, Student
from draftwood.models.registry import ModelSpec


class DFlashStudent(Student):
    form: DFlashFormat

    def __init__(self, form: DFlashFormat, target: ModelSpec, token_ids: Tensor) -> None:
        super().__init__(form, target, token_ids)
        arch, windows = form.layers, [mask.window or 0 for mask in form.masks]
        self.hidden_norm = Norm(arch.hidden_size, arch.eps)
        self.layers = nn.ModuleList(Layer(arch, arch.hidden_size) for _ in range(arch.num_layers))
        self.context = max(windows) if all(windows) else None

    def tensors(self) -> dict[str, Tensor]:
        found = super().tensors()
        if len(self.token_ids) == self.target.vocab_size:  # The original layout has no place for these.
            del found["d2t"], found["t2d"]
        return found

    def row_logits(self, normalized: Tensor, above: Tensor, labels: Labels) -> Tensor:
        """For rows of blocks, given the token that came before each."""
        return self.logits(normalized, labels)

    def loss(self, pack: Pack, labels: Labels) -> tuple[Tensor, Tensor]:
        anchors = (labels.rows >= 0).nonzero()[:, 0]
        x, depths = self._blocks(pack, anchors), torch.arange(self.form.depth, device=anchors.device)
        # The draft at each depth is drawn from the target's state at the position before its own.
        before = (anchors[:, None] + depths).clamp(max=len(labels.rows) - 1)
        counts = ((depths <= pack.remaining[anchors, None]) & (labels.rows[before] >= 0)).cummin(1).values
        logits = self.row_logits(self.norm(x[counts]), pack.tokens[before[counts]], labels)
        losses, agrees, goes_on = labels.score(logits, before[counts])
        # Each depth counts as often as a tree would reach it.
        reached = F.pad(goes_on.new_zeros(counts.shape).masked_scatter(counts, goes_on).cumprod(1), (1, -1), value=1)
        return (losses * reached[counts]).sum(), agrees[depths.expand_as(counts)[counts] == 0].float().mean()

    def _blocks(self, pack: Pack, anchors: Tensor) -> Tensor:
        """[anchors, depth, width]: the stream of the rows that predict."""
        form = self.form
        rows = torch.arange(form.block_size, device=anchors.device)
        features, positions = for_products(self.hidden_norm(self.fuse(pack))), pack.positions[anchors, None] + rows
        x = self.embed(torch.where(rows == 0, pack.tokens[anchors, None], form.mask_token)) * form.embedding_scale
        ahead = rows - rows[:, None]  # [queries, keys]
        for layer, mask in zip(self.layers, form.masks, strict=True):
            assert isinstance(layer, Layer)
            attention, inputs = layer.self_attn, for_products(layer.input_layernorm(x))
            own, context = attention.key_values(inputs, positions), attention.key_values(features, pack.positions)
            if layer is self.layers[-1] and not form.anchor_predicts:
                x, inputs, positions, ahead = x[:, 1:], inputs[:, 1:], positions[:, 1:], ahead[1:]
            reach = (mask.window or form.block_size) - 1
            starts = positions - reach if mask.window else positions[:, :1] * 0
            sight = self.sight(pack, anchors, starts, (ahead >= -reach) & (ahead <= reach * (not mask.causal)))
            x = layer.finish(x + attention(inputs, positions, own, context, sight))
        return x
