"""One request's token tree as Python objects, which is how grammars read it. All else works on `Drafts`."""

import operator
from dataclasses import dataclass
from enum import IntEnum


class Source(IntEnum):
    """Who proposed a token. Of several, the surest."""

    TARGET = 0
    MODEL = 1
    NGRAM = 2
    ANSWER = 3  # An earlier one, to another request.
    PREDICTION = 4
    FORCED = 5


ORIGINS = "target", "model", "ngram", "ngram", "prediction", "forced"  # As users see them.


@dataclass(frozen=True, slots=True)
class TokenTree:
    """Node 0 is the root: a request's newest token, with parent -1. Parents precede their children."""

    tokens: tuple[int, ...]
    parents: tuple[int, ...]
    sources: tuple[int, ...]

    def __post_init__(self) -> None:
        size, parents = len(self.tokens), self.parents
        assert size == len(parents) == len(self.sources) and parents[0] == -1
        assert all(map(operator.lt, parents, range(size)))

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True)
class Candidates:
    """A tree with each node's estimated acceptance probability, which never exceeds its parent's."""

    tree: TokenTree
    accept_probs: tuple[float, ...]
