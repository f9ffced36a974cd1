"""First weights from least squares, and attention that is aimed by hand.

From random weights, a drafter needs millions of tokens to find two things that can simply be written down: a linear
guess at the target's next state, and heads that copy what followed the same token before.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from draftwood.drafters.training.data import Batches, Pack
from draftwood.drafters.training.dflash import DFlashStudent
from draftwood.drafters.training.eagle3 import Eagle3Student
from draftwood.drafters.training.layers import GroupedAttention
from draftwood.drafters.training.recipe import Recipe
from draftwood.drafters.training.recordings import Recording
from draftwood.drafters.training.student import Student

_SAMPLE_TOKENS, _SAMPLE_CONTEXT = 16_000, 16
_CODE_SIZE = 0.6  # In the residual stream: enough to outlast training's noise, and too little to move the logits.
_COPY_GAIN = 0.25
_LEFTOVER = 0.1  # Of the random weights, under those that are set.


def draw_sample(texts: Sequence[Recording], device: torch.device) -> Pack:
    return next(Batches(texts, _SAMPLE_TOKENS, _SAMPLE_CONTEXT, -1).on(device))


def warm_start(student: Student, recipe: Recipe, sample: Pack) -> None:
    if recipe.kv_heads >= 4:  # Fewer cannot share out the jobs.
        with torch.no_grad():
            facts = _Facts(student, recipe, sample)
            if isinstance(student, Eagle3Student):
                _start_eagle3(student, facts)
            elif isinstance(student, DFlashStudent):
                _start_dflash(student, facts)


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def _regress(x: Tensor, y: Tensor, damping: float) -> Tensor:
    """The ridge regression, as a matrix [y's features, x's]."""
    gram = x.T @ x
    gram.diagonal().add_(damping * len(x))
    return torch.linalg.solve(gram, x.T @ y).T


def _principal(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sizes of x along its principal axes, greatest first, and those axes as rows."""
    squares, axes = torch.linalg.eigh(x.T @ x / len(x))
    return squares.flip(0).clamp(min=1e-8).sqrt(), axes.T.flip(0)


class _Facts:
    """What is linear in a sample of answers."""

    def __init__(self, student: Student, recipe: Recipe, pack: Pack) -> None:
        self.recipe = recipe
        self._student, self._pack, self._here = student, pack, pack.is_answer.nonzero()[:, 0]
        self.taps = pack.taps[self._here - 1] * student.tap_scales  # Of the position before each token.
        wanted = _unit(pack.final[self._here].float())
        guess = _regress(torch.cat([self.taps, self.tokens(0)], dim=1), wanted, 0.3)
        self.from_taps, self.from_token = guess.split([self.taps.shape[1], wanted.shape[1]], dim=1)
        self.quiet_axes = _principal(wanted)[1].flip(0)

        self.vocabulary = _unit(student.embed(student.token_ids))
        sizes, axes = _principal(self.vocabulary)
        self.token_axes = axes[1:]  # The first is common to all tokens.
        # A token's code is matched in the pairs that RoPE turns slowly, so that distance does not matter.
        half = recipe.head_dim // 2
        self.code_places = [*range(half * 3 // 8, half), *range(half + half * 3 // 8, 2 * half)]
        self.code = (axes / sizes[:, None])[1 : 1 + len(self.code_places)]
        self.copying_heads = recipe.kv_heads * 3 // 10

    def tokens(self, back: int) -> Tensor:
        """As a layer sees them: each token, or the one this many positions before it."""
        return _unit(self._student.embed(self._pack.tokens[self._here - back]))


class _Heads:
    """Sets an attention layer's weights, one KV head after another, each with the first query head of its group."""

    def __init__(self, attention: GroupedAttention, dim: int) -> None:
        projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        q, k, v, o = (projection.weight.mul_(_LEFTOVER) for projection in projections)
        self._k, self._v = k.unflatten(0, (-1, dim)), v.unflatten(0, (-1, dim))
        self._q, self._o = (each.unflatten(0, (len(self._k), -1, dim))[:, 0] for each in (q, o.T))
        self._dim, self._used = dim, 0

    def add(self, query: Tensor, key: Tensor, reads: Tensor, writes: Tensor, places: list[int] | None = None) -> None:
        """As many heads as it takes to carry all the rows of `reads` to those of `writes`. They attend alike."""
        for read, write in zip(reads.split(self._dim), writes.split(self._dim), strict=True):
            head, self._used = self._used, self._used + 1
            self._q[head, places or slice(None)] += query
            self._k[head, places or slice(None)] += key
            self._v[head, : len(read)] += read
            self._o[head, : len(write)] += write


def _factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """`reads` and `writes` for the best approximation of that rank."""
    left, sizes, right = torch.linalg.svd(matrix)
    return right[:rank], (left * sizes).T[:rank]


def _without(axes: Tensor, writes: Tensor) -> Tensor:
    return writes - writes @ axes.T @ axes


def _start_eagle3(student: Eagle3Student, facts: _Facts) -> None:
    """A feature holds the taps' share of the guess, and its own token's code. Attention brings the rest."""
    dim, hidden, layer = facts.recipe.head_dim, student.target.hidden_size, student.midlayer
    quiet = facts.quiet_axes[: len(facts.code)]
    previous_code = _regress(facts.taps, facts.tokens(1) @ facts.code.T, 0.05)
    student.fc.weight.copy_(_without(quiet, facts.from_taps.T).T + _CODE_SIZE * quiet.T @ previous_code)
    size = (facts.taps @ student.fc.weight.T).square().mean().sqrt()

    def of_token(rows: Tensor) -> Tensor:
        return F.pad(rows, (0, hidden))

    assert isinstance(layer.self_attn, GroupedAttention)
    heads, copied = _Heads(layer.self_attn, dim), facts.token_axes[: facts.copying_heads * dim]
    match = F.pad(quiet, (hidden, 0)) * size / _CODE_SIZE
    heads.add(1.5 * of_token(facts.code), 1.2 * match, of_token(copied), _COPY_GAIN * copied, facts.code_places)
    reads, writes = _factors(facts.from_token, (facts.recipe.kv_heads - facts.copying_heads) * dim)
    for read, write in zip(reads.split(dim), writes.split(dim), strict=True):
        own = torch.randn(dim, 2 * hidden, device=read.device) * (2 * hidden) ** -0.5
        heads.add(own, own, of_token(read), write)  # A query that equals its key finds itself.
    layer.mlp.down_proj.weight.mul_(2 * _LEFTOVER)


def _start_dflash(student: DFlashStudent, facts: _Facts) -> None:
    """The first layer fetches the guess and the anchor's code. In the second, the first two drafts copy."""
    recipe, dim, code = facts.recipe, facts.recipe.head_dim, facts.code
    # Along this axis all embeddings have about one value. The context gets the opposite sign, for keys to see.
    level = F.normalize(_regress(facts.vocabulary, torch.ones_like(facts.vocabulary[:, :1]), 1e-4))
    context_heads, copied = recipe.kv_heads * 2 // 5, facts.token_axes[: facts.copying_heads * dim]
    sizes, guess_axes = (part[: context_heads * dim] for part in _principal(facts.taps @ facts.from_taps.T))

    # A context feature, each part on axes of its own: the sign, its token, the codes of the two before, and the guess.
    wanted = [torch.full_like(facts.taps[:, :1], -8.0), facts.tokens(1) @ copied.T]
    wanted += [facts.tokens(back) @ code.T for back in (2, 3)]
    parts = torch.cat(
        [_regress(facts.taps, torch.cat(wanted, dim=1), 0.05), guess_axes @ facts.from_taps / sizes[:, None]]
    )
    axes = torch.linalg.qr(torch.cat([level, facts.token_axes.flip(0)]).T).Q.T[: len(parts)]
    axes[0] = level
    student.fc.weight.copy_(axes.T @ parts)
    size = (facts.taps @ student.fc.weight.T).square().mean().sqrt()
    _, token_reads, *code_reads, guess_reads = (axes * size).split([*(part.shape[1] for part in wanted), len(sizes)])

    attentions = [layer.get_submodule("self_attn") for layer in student.layers]
    first, quiet = attentions[0], facts.quiet_axes[: 2 * len(code)]
    assert isinstance(first, GroupedAttention)
    flag = level * 8 / (facts.vocabulary @ level.T).mean()

    def aimed(back: int, pairs: range, sign: int) -> tuple[Tensor, Tensor]:
        """A query and a key that meet this far back: in the block for a sign of 1, and in the context for -1."""
        key = level.new_zeros(1, dim)
        key[0, pairs], key[0, dim // 2 - 1] = len(pairs) ** -0.5, 1
        return sign * first.rotate(key, key.new_tensor(-back)).T * flag, key.T * flag

    heads, sharp, broad = _Heads(first, dim), range(max(dim // 16, 1)), range(1, max(dim // 6 + 1, 2))
    heads.add(
        *aimed(-student.form.anchor_predicts, broad, -1), guess_reads, _without(quiet, guess_axes * sizes[:, None])
    )
    reads, writes = _factors(facts.from_token, (recipe.kv_heads - context_heads - 1) * dim - len(code))
    code_writes = (_CODE_SIZE * quiet).chunk(2)
    row = int(not student.form.anchor_predicts)  # Of the first draft.
    heads.add(*aimed(row, sharp, 1), torch.cat([reads, code]), torch.cat([_without(quiet, writes), code_writes[0]]))
    heads.add(*aimed(row + 1, sharp, 1), code, code_writes[1])

    for layer, (attention, gain) in enumerate(zip(attentions, (2.4, 1.3), strict=False)):
        assert isinstance(attention, GroupedAttention)
        for norm in attention.q_norm, attention.k_norm:
            norm.get_parameter("weight").fill_(gain)
        if layer:
            heads = _Heads(attention, dim)
            for share, written, read in zip((1, 0.5), quiet.chunk(2), code_reads, strict=True):
                heads.add(1.5 * written, 1.5 * read, token_reads, share * _COPY_GAIN * copied, facts.code_places)
    for name, weight in student.layers.named_parameters():
        if name.endswith("down_proj.weight"):
            weight.mul_(2 * _LEFTOVER)
