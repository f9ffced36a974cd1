import random
import threading

import numpy as np
import pytest
import torch

from draftwood.core.messages.step import Admission, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.learning.buffer import AnswerBuffer, RecentStates
from draftwood.drafters.learning.gate import ClosedError, Gate
from draftwood.drafters.training.recordings import Recording
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.sampling.noise import position_key
from tests.support.engines import wait_until


class Ring:
    """A position's hidden state is its token."""

    def __init__(self, positions):
        self.requests = RequestTable(2, 64)
        kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
        self.states = RecentStates(kernels, self.requests, 8, (1, 1), 2 * positions)

    def admit(self, slot, tokens, prompt, pages):
        admission = Admission(slot, tuple(tokens), prompt, 64, Sampling())
        self.requests.apply(StepPlan(0, 0, (Row(slot, 0, tuple(pages)),), (admission,)))
        self.states.admit(slot)

    def hear(self, slot, positions):
        positions = np.array(positions)
        self.states.add(
            positions * 0 + slot, positions, torch.tensor(self.requests.tokens[slot, positions]).float()[:, None, None]
        )


@pytest.mark.parametrize("seed", range(20))
def test_an_answer_is_the_last_stretch_that_the_ring_still_holds(seed):
    rng, ring = random.Random(seed), Ring(40)
    tokens, gap = rng.sample(range(200), 60), rng.randrange(59)
    ring.admit(0, tokens, 30, rng.sample(range(8), 4))
    heard = [position for position in range(59) if position != gap]
    for first in range(0, len(heard), size := rng.randint(1, 50)):
        ring.hear(0, heard[first : first + size])
    first, end = (max(gap + 1, 19), 59) if gap < 58 else (18, 58)
    found = ring.states.answer(0, 60)
    if first + 2 >= end:
        assert found is None
    else:
        assert found.tokens.tolist() == tokens[first : end + 1] and found.hidden.flatten().tolist() == tokens[first:end]
        assert found.num_prompt_tokens == max(30 - first, 1)
        assert position_key(found.sampling.noise_seed, 3) == position_key(0, first + 3)


def test_a_request_that_ran_without_the_drafter_does_not_get_its_slots_earlier_states():
    ring = Ring(200)
    ring.admit(0, range(40), 20, [0, 1, 2])
    ring.hear(0, range(39))
    ring.admit(0, range(100, 140), 20, [])
    assert ring.states.answer(0, 40) is None


def test_a_prefix_hit_finds_its_states_until_the_page_is_handed_out_again():
    ring = Ring(200)
    ring.admit(0, range(40), 20, [0, 1, 2])
    ring.hear(0, range(39))
    ring.admit(1, tokens := [*range(16), *range(100, 124)], 20, [0, 3, 4])
    ring.hear(1, range(16, 39))
    assert ring.states.answer(1, 40).hidden.flatten().tolist() == tokens[:-1] and not ring.states.to_renew(1, 16)

    ring.states.outdate()
    positions, hidden = ring.states.to_renew(1, 16)
    assert positions.tolist() == hidden.flatten().tolist() == [*range(16)]
    ring.states.add(positions * 0 + 1, positions, hidden)
    assert not ring.states.to_renew(1, 16)
    ring.states.forget([0])
    assert ring.states.answer(1, 40).tokens.tolist() == tokens[16:]


def test_the_buffer_is_bounded_and_a_repeated_prompt_stays_on_one_side():
    buffer = AnswerBuffer(300 * 40)
    for number in range(1000):
        prompt = np.array([number % 100], np.int32)
        buffer.add(Recording(torch.full([11], number), torch.zeros(10, 1, 1), 2, Sampling()), prompt)
    training, held_out = ([int(each.tokens[0]) for each in part] for part in buffer.split())
    assert sorted(training + held_out) == [*range(700, 1000)] and 20 < len(held_out) < 60
    assert {number % 100 for number in training}.isdisjoint(number % 100 for number in held_out)


def test_a_shut_gate_stops_both_passes_and_a_closed_one_ends_them():
    gate, passed, ended = Gate(), [], []

    def work():
        try:
            gate.await_work(lambda: True)
            with gate.yielding():
                y = (x := torch.ones(2, requires_grad=True)).sin()
                y.register_hook(lambda _: gate.shut())
                gate.shut()
                passed.append("before")
                total = y.sum()
                passed.append("forward")
                total.backward()
                passed.append(x.grad)
        except ClosedError:
            ended.append(True)

    (thread := threading.Thread(target=work)).start()
    for expected in ["before"], ["before", "forward"]:
        gate.open()
        wait_until(lambda expected=expected: len(passed) >= len(expected))
        thread.join(0.1)
        assert passed == expected
    gate.close()
    thread.join()
    assert ended and len(passed) == 2
