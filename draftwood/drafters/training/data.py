"""Recordings as training batches. Only one batch is in memory at a time."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from draftwood.drafters.training.recordings import Recording, Recordings

_HELD_OUT_SHARE, _MOST_HELD_OUT = 32, 64
_MOST_POSITIONS = 4  # In a batch, for each answer token that it is meant to have. Prompts can be long.


@dataclass(frozen=True, slots=True)
class Pack:
    """Texts end to end. All but `lengths` have an entry for each position."""

    lengths: list[int]
    texts: Tensor  # Which of them it is in.
    positions: Tensor
    remaining: Tensor  # How many positions of its text come after it.
    is_answer: Tensor
    tokens: Tensor
    next_tokens: Tensor
    taps: Tensor  # [positions, taps * width]
    final: Tensor  # [positions, width], from which the target predicted the next token.


def split(recordings: Recordings) -> tuple[list[Path], list[Path]]:
    """For training, and held out. A name decides, so that more recordings move none from one to the other."""
    paths = recordings.paths()
    count = max(sum(int(path.stem, 16) < 2**64 // _HELD_OUT_SHARE for path in paths), 1)
    return paths[count:], paths[: min(count, _MOST_HELD_OUT)]


def frequent_tokens(texts: Iterable[Recording], vocab_size: int, count: int) -> Tensor:
    """By the texts that have them, answers counting double. Ties go to low ids, where tokenizers put common ones."""
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for recording in texts:
        counts[recording.tokens.unique()] += 1
        counts[recording.tokens[recording.num_prompt_tokens :].unique()] += 1
    return counts.argsort(descending=True, stable=True)[:count].sort().values


class Batches:
    """Endless, and shuffled anew for each pass. `drawn` alone says where it stands."""

    def __init__(self, texts: Sequence[Recording], answer_tokens: int, context: int | None, seed: int) -> None:
        """The last tap is the stream before the final norm. Of what precedes an answer, `context` positions stay."""
        self._texts, self._answer_tokens, self._context, self._seed = texts, answer_tokens, context, seed
        self.drawn = 0

    def on(self, device: torch.device) -> Iterator[Pack]:
        texts, count = [], 0
        while True:
            epoch, done = divmod(self.drawn, size := len(self._texts))
            for index in random.Random(f"{self._seed} {epoch}").sample(range(size), size)[done:]:
                texts.append(text := self._excerpt(self._texts[index]))
                self.drawn, count = self.drawn + 1, count + text.answer_tokens
                positions = sum(len(text.hidden) for text in texts)
                if count >= self._answer_tokens or positions >= _MOST_POSITIONS * self._answer_tokens:
                    yield _pack(texts, device)
                    texts, count = [], 0

    def _excerpt(self, text: Recording) -> Recording:
        """Of an answer that is longer than a batch, a random stretch. What comes before it is only context."""
        start = random.Random(self.drawn).randint(
            text.num_prompt_tokens, max(text.num_prompt_tokens, len(text.hidden) - self._answer_tokens)
        )
        first, end = max(start - self._context, 0) if self._context else 0, start + self._answer_tokens
        return Recording(text.tokens[first : end + 1], text.hidden[first:end], start - first, text.sampling)


def _pack(texts: Sequence[Recording], device: torch.device) -> Pack:
    def join(parts: Iterable[Tensor]) -> Tensor:
        return torch.cat(list(parts)).to(device)

    lengths, hidden = [len(text.hidden) for text in texts], join(text.hidden for text in texts)
    return Pack(
        lengths=lengths,
        texts=join(torch.full((length,), index) for index, length in enumerate(lengths)),
        positions=join(torch.arange(length) for length in lengths),
        remaining=join(torch.arange(length).flip(0) for length in lengths),
        is_answer=join(torch.arange(len(text.hidden)) >= text.num_prompt_tokens for text in texts),
        tokens=join(text.tokens[:-1] for text in texts),
        next_tokens=join(text.tokens[1:] for text in texts),
        taps=hidden[:, :-1].flatten(1),
        final=hidden[:, -1],
    )
