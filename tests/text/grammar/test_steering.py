"""Masks, pruning and forced text on a real vocabulary."""

import functools
import json
import random

import numpy as np
import pytest

from draftwood.core.drafts import concatenate, merge
from draftwood.core.requests.constraints import read_constraint
from draftwood.core.tree import Candidates, Source, TokenTree
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.text.grammar.backends import open_backend
from draftwood.text.grammar.lexicon import Lexicon
from draftwood.text.grammar.state import GrammarState
from draftwood.text.grammar.steering import node_masks, steer
from draftwood.text.reasoning import Thinking
from draftwood.text.tokenizer import PretrainedTokenizer
from tests.support import trees
from tests.support.grammars import BACKENDS, legal
from tests.support.models.checkpoints import SMOL
from tests.support.trees import branches, tree_of

END, SIZE = 2, 49152
ROOT = tree_of(trees.chain([], 1))
PERSON = {"full_name": "Ada", "home_address": {"street_name": "Mill Lane", "number": 12}, "tags": ["ash", "oak"]}
SCHEMA = {
    "properties": {
        "full_name": {"type": "string"},
        "home_address": {
            "properties": {"street_name": {"type": "string"}, "number": {"type": "integer"}},
            "required": ["street_name", "number"],
        },
        "tags": {"items": {"enum": ["ash", "oak"]}},
    },
    "required": list(PERSON),
}
backends = pytest.mark.parametrize("name", BACKENDS)


@functools.cache
def text_tools():
    tokenizer = PretrainedTokenizer(Checkpoint.locate(SMOL), None, False)
    return tokenizer.encode_fragment, Lexicon(tokenizer, SIZE)


@functools.cache
def compiled(name, regex=None):
    backend = open_backend(name, text_tools()[1])
    return backend.load(backend.compile(read_constraint({"regex": regex} if regex else {"json_schema": SCHEMA})))


def start(name, regex=None):
    return GrammarState.start(compiled(name, regex).start(), text_tools()[1], [END], Thinking(), regex is None)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still, so that a slow machine changes no tree."""
    now = [0.0]
    monkeypatch.setattr("time.thread_time", lambda: now[0])
    return now


def fresh_mask(name, regex, path):
    """From a matcher that has seen nothing but this path."""
    matcher = compiled(name, regex).start().after(path) if path else compiled(name, regex).start()
    if matcher is None or END in path:
        return None
    return sorted({*legal(matcher.mask() & text_tools()[1].text_tokens, SIZE), *[END] * matcher.is_complete()})


@backends
@pytest.mark.parametrize("regex", [None, r"(\d{1,3}, )*the end\.?"])
@pytest.mark.download
def test_each_nodes_mask_equals_that_of_a_fresh_matcher(name, regex):
    rng, checked, illegal = random.Random(0), 0, 0
    truth = text_tools()[0]("12, 7, 365, 1, 2, 3, the end" if regex else json.dumps(PERSON, indent=1))
    state, committed = start(name, regex), []
    while len(committed) < len(truth):
        chains = [truth[len(committed) :][: rng.randrange(5)] for _ in range(4)]
        for chain in chains:
            for _ in range(rng.randrange(3)):
                options = fresh_mask(name, regex, committed + chain) or [0]
                chain.append(int(rng.choice([rng.choice(options)] * 3 + [END, rng.randrange(SIZE)])))
        candidates = tree_of(merge(concatenate([trees.chain(chain, 0.5) for chain in chains])))
        steer(state, candidates, 8)  # It moves the native matcher about, as in a real step.
        for branch, mask in zip(branches(candidates.tree), node_masks(state, candidates.tree), strict=True):
            expected = fresh_mask(name, regex, [*committed, *branch])
            assert (None if mask is None else legal(mask, SIZE).tolist()) == expected
            checked, illegal = checked + 1, illegal + (expected is None)
        for token in truth[len(committed) :][: rng.randint(1, 3)]:
            state = state.after(token)
            committed.append(token)
    assert checked > 50 and illegal > 5


@backends
@pytest.mark.download
def test_masks_allow_every_spelling_of_forced_text(name):
    tokens = text_tools()[1].tokens
    expected = [index for index, token in enumerate(tokens) if token and b"the end".startswith(token)]
    assert legal(start(name, "the end").mask, SIZE).tolist() == expected and len(expected) > 2


@backends
@pytest.mark.download
def test_illegal_branches_give_their_chance_to_legal_ones(name):
    (north,), (south,), (west,), (dot,) = map(text_tools()[0], ["north", "south", "west", "."])
    tree = TokenTree((0, west, north, south, dot, END, dot), (-1, 0, 0, 0, 1, 2, 2), (0, *[Source.MODEL] * 6))
    found = steer(start(name, r"(north|south)\.*"), Candidates(tree, (1, 0.6, 0.2, 0.1, 0.5, 0.1, 0.05)), 4)
    assert dict(zip(branches(found.tree), np.round(found.accept_probs, 6), strict=True)) == {
        (): 1,
        (north,): 0.5,
        (north, dot): 0.25,
        (south,): 0.25,
    }


@backends
@pytest.mark.download
def test_forced_text_is_grafted_below_a_candidate_and_within_the_depth(name):
    encode = text_tools()[0]
    state, offered = start(name, r"(yes|no), and that is all there is\.+"), encode("yes")
    found = steer(state, tree_of(trees.chain(offered, 0.5, Source.NGRAM)), 4)
    assert list(found.tree.tokens[1:]) == encode("yes, and that")
    assert found.tree.sources[1:] == (Source.NGRAM, *[Source.FORCED] * 3)
    assert len(steer(state, tree_of(trees.chain(offered, 0.5, Source.NGRAM)), 4, graft=False).tree) == 2


@backends
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": 4}, {"separators": (",", ":")}], ids=str)
@pytest.mark.download
def test_the_tokenizers_own_split_of_forced_text_is_drafted(name, layout):
    """Without any drafter, in whichever way the answer lays out its JSON."""
    encode = text_tools()[0]
    truth, state, steps = encode(json.dumps(PERSON, **layout)), start(name), 0
    free = len(encode("Ada") + encode("Mill Lane") + encode("12") + encode("ash oak"))
    while truth:
        tree = steer(state, ROOT, 15).tree if steps else ROOT.tree
        path = [branch for branch in branches(tree) if list(branch) == [*truth, *[END] * 16][: len(branch)]]
        for token in truth[: len(path)]:
            state = state.after(token)
        truth, steps = truth[len(path) :], steps + 1
    # A step for each free token, for the end of each value, and a few to learn the layout.
    assert state.is_final and steps <= free + 14


@pytest.mark.download
def test_a_slow_draft_fails_no_other_branch_and_pauses_drafting(clock, monkeypatch):
    (north,), (south,), (dot,) = map(text_tools()[0], ["north", "south", "."])
    state = start("llguidance", r"(north|south)\.*")
    slow = state.after(south)._matcher
    mask = type(slow).mask

    def slow_mask(matcher):
        clock[0] += 2 * (matcher is slow)
        return mask(matcher)

    monkeypatch.setattr(type(slow), "mask", slow_mask)
    tree = TokenTree((0, north, south, dot), (-1, 0, 0, 2), (0, *[Source.MODEL] * 3))
    assert [mask is not None for mask in node_masks(state, tree)] == [True, True, True, False]
    assert state.after(south).is_too_slow and not (state.is_too_slow or state.after(north).is_too_slow)

    offered = tree_of(trees.chain([dot], 0.5), root=dot)
    there = state.after(north).after(dot)
    assert len(steer(there, offered, 4).tree) == 1
    node_masks(there, ROOT.tree)
    assert len(steer(there, offered, 4).tree) == 2
