"""DSpark's training: DFlash's, in which each row of a block also learns from the token that came before it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftwood.drafters.dflash.format import DFlashFormat, MarkovShape
from draftwood.drafters.training.dflash import DFlashStudent
from draftwood.drafters.training.layers import linear
from draftwood.drafters.training.student import Labels
from draftwood.models.loading.weights import Weights
from draftwood.models.registry import ModelSpec

_TABLE_ROWS = 2048  # That are computed at once.
_FIRST, _SECOND = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


class DSparkStudent(DFlashStudent):
    """The Markov head's two tables are learned as functions of the embedding and the head.

    Rows of their own would stay untrained for every token that a few hours of answers lack. Of a published drafter, the
    first table gets that function added, and the second stays as it is.
    """

    first: Tensor | None
    second: Tensor | None

    def __init__(self, form: DFlashFormat, target: ModelSpec, token_ids: Tensor) -> None:
        super().__init__(form, target, token_ids)
        assert isinstance(form.transition, MarkovShape)
        hidden, rank = form.layers.hidden_size, form.transition.rank
        self._rank, self.state_in, self.state_out = rank, linear(hidden, 4 * rank), linear(4 * rank, rank, 2)
        self.to_head = linear(rank, hidden, 0.01)
        gates = {"gate_proj": linear(hidden + rank, rank, 0.1, bias=True)} if form.transition.gated else {}
        self.markov_head = nn.ModuleDict(gates)
        for name in "first", "second":
            self.register_buffer(name, None, persistent=False)

    def start_from(self, weights: Weights) -> None:
        super().start_from(weights)
        self.first = weights.read(_FIRST, [len(self.embedding), self._rank]).clone()
        self.second = weights.read(_SECOND, [len(self.token_ids), self._rank]).clone()
        nn.init.zeros_(self.state_out.weight)

    def _published(self, weights: Weights) -> dict[str, Tensor]:
        return {name: each for name, each in self.named_parameters() if not name.startswith(("state_", "to_head"))}

    @torch.no_grad()
    def tensors(self) -> dict[str, Tensor]:
        tokens = torch.arange(len(self.embedding), device=self.head.device)
        first = torch.cat([*map(self._state, tokens.split(_TABLE_ROWS))])
        second = self.head.float() @ self.to_head.weight if self.second is None else self.second
        found = {name: each for name, each in super().tensors().items() if not name.startswith(("state_", "to_head"))}
        return found | {_FIRST: first.bfloat16(), _SECOND: second.bfloat16()}

    def row_logits(self, normalized: Tensor, above: Tensor, labels: Labels) -> Tensor:
        tokens, places = above.unique(return_inverse=True)
        state = F.embedding(places, self._state(tokens))
        if "gate_proj" in self.markov_head:
            state = state * self.markov_head["gate_proj"](torch.cat([normalized, state], dim=1)).sigmoid()
        if self.second is None:
            return self.logits(normalized + self.to_head(state), labels)
        return self.logits(normalized, labels) + F.linear(state, self.second[labels.columns].float())

    def _state(self, tokens: Tensor) -> Tensor:
        embedded = self.embed(tokens)
        state = self.state_out(F.silu(self.state_in(F.rms_norm(embedded, embedded.shape[-1:])))).float()
        return state if self.first is None else state + self.first[tokens]
