"""A cut-down head and its text rows, driven by hand."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from draftwood.core.messages.step import Admission, Sampling, StepPlan
from draftwood.drafters.light.compression import Compression, light_loader, read_added_tokens
from draftwood.drafters.light.head import Head
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.interface import Norm
from draftwood.kernels.layout import HOST
from draftwood.kernels.sampling.penalties import MovablePenaltyState, PenaltyState
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.weights import Weights
from tests.support.compression import small

WEIGHT = torch.randn(258, 56, generator=torch.Generator().manual_seed(0))
FIXED = {*range(39), 257}


def load(backend="reference", quantizes=False):
    kernels = choose_kernels(HOST, torch.float32, 1, backend)
    light = small(quantizes=quantizes)
    head = Head(light_loader(Weights(), kernels, light), light, WEIGHT, Norm(torch.ones(56), 1e-6))
    head.text_rows.allocate(3)
    return head, kernels


def plan(texts=None, released=(), sampling=None):
    """`texts` are by slot, and the last two tokens of each are its answer so far."""
    admissions = [
        Admission(slot, tuple(text), max(len(text) - 2, 1), 99, sampling or Sampling())
        for slot, text in (texts or {}).items()
    ]
    return StepPlan(0, 0, (), tuple(admissions), tuple((slot, 0) for slot in released))


def held(head):
    return {*head.token_ids.tolist()} - FIXED


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("quantizes", [False, True])
def test_each_logit_is_the_whole_heads_for_its_token(backend, quantizes):
    (head, _), rng = load(backend, quantizes), random.Random(0)
    x = torch.randn(5, 56, generator=torch.Generator().manual_seed(1))
    whole = F.rms_norm(x, [56], eps=1e-6) @ WEIGHT.T
    for step in range(20):
        head.text_rows.extend(np.array([(step + 1) % 3]), answer := np.array([rng.randrange(258)]))
        head.text_rows.follow(plan({step % 3: (prompt := rng.choices(range(258), k=6))}))
        tokens = head.token_ids.tolist()
        assert {*FIXED, *prompt, *answer} <= {*tokens} and len({*tokens}) == len(tokens) == 64
        torch.testing.assert_close(head.logits(x), whole[:, tokens], rtol=0, atol=0.25 if quantizes else 1e-4)


def test_rows_of_ended_requests_go_first_and_the_oldest_of_those():
    head, _ = load()
    running, older, newer = range(100, 108), range(110, 118), range(120, 128)
    for slot, text in enumerate([running, older, newer]):
        head.text_rows.follow(plan({slot: text}))
    head.text_rows.follow(plan(released=[1, 2]))
    assert held(head) == {*running, *older, *newer}
    head.text_rows.follow(plan({1: range(130, 138)}))
    assert held(head) == {*running, *newer, *range(130, 138)}


def test_a_text_with_too_many_rare_tokens_gets_its_most_frequent():
    head, _ = load()
    head.text_rows.follow(plan({0: [*range(100, 250), *range(200, 224)]}))
    assert held(head) == {*range(200, 224)}


def test_end_tokens_and_favoured_ones_get_rows_and_what_is_no_token_gets_none():
    head, _ = load()
    sampling = Sampling(end_tokens=(200,), logit_bias=((201, 5.0), (202, -5.0)))
    head.text_rows.follow(plan({0: [1, 2]}, sampling=sampling))
    assert held(head) & {200, 201, 202} == {200, 201}
    head.text_rows.extend(np.array([0, 0]), np.array([-1, 300]))
    assert head.text_rows.follow(plan()) is None


def test_penalties_follow_their_tokens_from_column_to_column():
    (head, kernels), rng = load(), random.Random(0)
    moving, whole = MovablePenaltyState(kernels, 3, 258, head.token_ids), PenaltyState(kernels, 3, 258, np.arange(258))
    sampling = Sampling(0, 1, 0, 1, 0, 1.3, 0.4, 0.2, ((70, -3.0), (71, 2.0)), min_tokens=9, end_tokens=(72,))
    slots, generator = torch.arange(3, dtype=torch.int32), torch.Generator().manual_seed(0)
    tokens = range(30, 80)  # Twice as many as there are rows, so that they come and go.
    for step in range(60):
        news = plan({step % 3: rng.choices(tokens, k=12)} if step < 3 or step % 7 == 0 else {}, sampling=sampling)
        for state in moving, whole:
            state.follow(news)
        if refill := head.text_rows.follow(news):
            moving.move(*refill)
        for each in moving, whole, head.text_rows:
            each.extend(np.arange(3), np.array(random.Random(step).choices(tokens, k=3)))
        logits, columns = torch.randn(3, 258, generator=generator), head.token_ids.tolist()
        branches = torch.tensor([[rng.choice(tokens), -1]] * 3, dtype=torch.int32)
        moving.apply(ours := logits[:, columns], slots, branches, slots % 2)
        whole.apply(logits, slots, branches, slots % 2)
        torch.testing.assert_close(ours, logits[:, columns])


def test_a_head_that_would_lose_nothing_stays_whole():
    assert Compression(quantizes=False).head_tokens(32_064) is None
    fixed, others = Compression(quantizes=False, added_tokens=(5, 151_645, 200_000)).head_tokens(151_936)
    assert fixed.tolist() == [*range(32_000), 151_645] and (len(fixed) + len(others)) % 32 == 0


def test_added_tokens_come_from_either_file(tmp_path):
    assert read_added_tokens(Checkpoint.locate(str(tmp_path))) == ()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"9": {}, "7": {}}}))
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 7}, {"id": 8}]}))
    assert read_added_tokens(Checkpoint.locate(str(tmp_path))) == (7, 8, 9)
