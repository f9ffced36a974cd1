"""All-reduces that run beside the MLP."""

import math
import types

import pytest
import torch

from draftwood.kernels.group import Group, LoneRank
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.models.base import Model
from draftwood.workers.target import overlap
from tests.support.engines import start_on_threads
from tests.support.models.checkpoints import NEWER, oracle_greedy, random_prompts


@pytest.mark.parametrize("family", NEWER)
def test_an_overlapped_prompt_gives_the_answer_of_transformers(families, family, monkeypatch):
    build, started = Model.__init__, []

    def overlapping(model, *arguments):
        build(model, *arguments)
        model.overlaps_from = 9

    def start_late(group, tensor):
        """Until it is awaited, the sum is not there."""
        started.append(len(tensor))
        term = tensor.clone()
        tensor.fill_(torch.nan)
        return lambda: tensor.copy_(group.all_reduce(term))

    monkeypatch.setattr(Model, "__init__", overlapping)
    monkeypatch.setattr(Group, "start_all_reduce", start_late)
    (prompt,) = random_prompts([23])
    with start_on_threads(families[family], 2) as engine:
        result = engine.generate(prompt, max_tokens=6, temperature=0)
    assert result.token_ids == oracle_greedy(families[family], prompt, 6)
    assert {*started} == {12, 11}


@pytest.mark.parametrize(
    ("ranks", "longest", "wins_from", "expected"),
    [
        (8, 8192, 4096, 4096),
        (8, 8192, 0, 2048),
        (8, 8192, 9999, math.inf),
        (8, 1024, 0, math.inf),
        (1, 8192, 0, math.inf),
    ],
)
def test_it_overlaps_as_far_down_as_that_is_faster(ranks, longest, wins_from, expected):
    kernels, clock = ReferenceKernels(torch.device("cpu"), torch.float32), [0.0]

    def now():
        (moment := ReferenceKernels.now(kernels)).time = clock[0]
        return moment

    def finish_layer(_, term, *, overlaps):
        clock[0] += 2 if not overlaps else 1 if len(term) >= wins_from else 3

    model, kernels.now = types.SimpleNamespace(hidden_size=2, overlaps_from=math.inf, finish_layer=finish_layer), now
    overlap.choose_overlap(model, kernels, LoneRank(0, ranks), longest)
    assert model.overlaps_from == expected
