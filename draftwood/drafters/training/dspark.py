"""DSpark's training: DFlash's, in which each row of a block also learns from the token that came before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftwood.drafters.training.dflash import DFlashStudent
from draftwood.drafters.training.layers import linear
from draftwood.drafters.training.recipe import Recipe
from draftwood.models.registry import ModelSpec

_TABLE_ROWS = 8192  # That are computed at once.


class DSparkStudent(DFlashStudent):
    """The Markov head's two tables are learned as functions of the target's embedding and head.

    Rows of their own would stay untrained for every token that a few hours of answers lack.
    """

    def __init__(self, recipe: Recipe, target: ModelSpec, token_ids: Tensor, tap_scales: Tensor) -> None:
        super().__init__(recipe, target, token_ids, tap_scales)
        hidden = self.target.hidden_size
        self._rank = min(hidden, 256 if hidden >= 2048 else 128)
        self.markov_in = nn.Sequential(linear(hidden, 4 * self._rank), nn.SiLU(), linear(4 * self._rank, self._rank, 2))
        self.markov_out = linear(self._rank, hidden, 0.01)

    def config(self) -> dict[str, Any]:
        config = super().config()
        config["architectures"] = ["DSparkDraftModel"]
        # As in DFlash, the anchor's row predicts nothing. The warm start relies on that.
        config["dflash_config"] |= {"markov_rank": self._rank, "sample_from_anchor": False}
        config["dflash_config"]["attention_mode"] = "mha" if self.recipe.heads == self.recipe.kv_heads else "gqa"
        return config

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        tokens = torch.arange(self.target.vocab_size, device=self.head.device)
        tables = torch.cat([*map(self._markov_state, tokens.split(_TABLE_ROWS))]), self.head @ self.markov_out.weight
        found = {name: tensor for name, tensor in super().tensors().items() if not name.startswith("markov_")}
        return found | {f"markov_head.markov_w{n}.weight": table.bfloat16() for n, table in enumerate(tables, 1)}

    def row_log_probs(self, x: Tensor, above: Tensor) -> Tensor:
        return F.linear(self.norm(x) + self.markov_out(self._markov_state(above)), self.head).float().log_softmax(-1)

    def _markov_state(self, tokens: Tensor) -> Tensor:
        embedded = self.embed(tokens)
        return self.markov_in(F.rms_norm(embedded, embedded.shape[-1:]))
