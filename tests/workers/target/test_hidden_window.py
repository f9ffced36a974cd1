"""The hidden states that rank 0 keeps. Each here is a digest of the text up to its position."""

import random

import numpy as np
import pytest
import torch

from draftwood.core.config import PAGE_SIZE
from draftwood.core.request_table import Spans
from draftwood.workers.target import hidden_window
from tests.support.engines import random_budgets
from tests.support.scheduling import Pipeline, Worker, add, make_scheduler

CPU = torch.device("cpu")


def states(requests, spans):
    places = zip(*spans.positions(), strict=True)
    digests = [hash(tuple(requests.tokens[slot, : at + 1].tolist())) for slot, at in places]
    return torch.tensor(digests, dtype=torch.int64).view(-1, 1, 1)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("pages", [3, 40])
def test_a_backlog_is_always_true_and_with_room_it_is_whole(seed, pages, monkeypatch):
    monkeypatch.setattr(hidden_window, "REACH", 16 if pages == 3 else 1024)
    rng, scheduler = random.Random(seed), make_scheduler(total := [12, 40][seed % 2])
    requests, drafter, caught_up = (worker := Worker(rng)).requests, {}, []
    monkeypatch.setitem(hidden_window.WINDOW_BYTES, "cpu", pages * PAGE_SIZE * 8)
    window = hidden_window.HiddenWindow(requests, total, (1, 1), torch.int64, CPU)
    scheduler.speculation.is_fixed = False
    for number in range(25):
        add(scheduler, [5] * rng.choice([1, 40]) + [number] * rng.randint(1, 30), rng.randint(1, 50))

    def tell(spans, hidden):
        drafter.update(zip(requests.cache_slots(*spans.positions()).tolist(), hidden.flatten().tolist(), strict=True))

    def run(plan):
        requests.apply(plan)
        spans, hidden = window.take([row.slot for row in plan.rows if row.drafter_is_behind])
        assert torch.equal(hidden, states(requests, spans))
        tell(spans, hidden)
        caught_up.append(len(hidden))

        slots, reads = np.array([(row.slot, row.drafter_reads) for row in plan.rows]).T
        starts, outcome = requests.computed[slots], worker.run(plan)
        spans = Spans(slots, starts, requests.computed[slots])
        tell(read := Spans(*(field[reads > 0] for field in spans)), states(requests, read))
        # Not a shared page, which it may have had in exchange for its own without being behind.
        earlier = Spans(read.slots, read.starts.clip(max=3 * PAGE_SIZE), read.starts)
        if pages == 40:
            held = [drafter[slot] for slot in requests.cache_slots(*earlier.positions()).tolist()]
            assert held == states(requests, earlier).flatten().tolist()
        ran = spans.starts < spans.ends
        window.keep(spans := Spans(*(field[ran] for field in spans)), reads[ran], states(requests, spans))
        return outcome

    with random_budgets():
        Pipeline(scheduler, run).drain()
    assert sum(caught_up) > 20
