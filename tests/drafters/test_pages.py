"""A drafter's bounded pool of pages."""

import numpy as np
import pytest
import torch

from draftwood.core.messages.step import Admission, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters import pages as module
from draftwood.drafters.pages import PooledPages
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.drafting import Request, admit, candidates, load_drafter, propose, rounds


class Pool:
    def __init__(self, size, is_gapless=False):
        self.requests, kernels = RequestTable(3, 1024), ReferenceKernels(torch.device("cpu"), torch.float32)
        self.pages, self.size = PooledPages(kernels, self.requests, 200, size, is_gapless=is_gapless), size

    def follow(self, plan):
        self.requests.apply(plan)
        self.pages.follow(plan)

    def start(self, slot, pages, cached=0):
        new = Admission(slot, (0,) * 16 * len(pages), 1, 1024, Sampling(), 16 * cached)
        self.follow(StepPlan(0, 0, (Row(slot, 0, tuple(pages)),), (new,), blank_pages=tuple(pages[cached:]) * 2))
        for index in range(cached, len(pages)) if self.pages.is_served[slot] else ():
            self.pages.claim(np.array([slot]), np.array([16 * index]))
        on_device = self.pages.rows(torch.tensor([slot]), len(pages))[0]
        assert on_device.tolist() == self.pages.places(np.array(pages)).tolist()

    def end(self, slot):
        self.pages.release(slot)
        self.follow(StepPlan(0, 0, (), released=((slot, 0),)))

    def held(self):
        places = self.pages.places(np.arange(200))
        held = (places < self.size).nonzero()[0]
        assert len({*places[held]}) == len(held)
        return held.tolist()


def test_a_prefix_that_is_hit_outlasts_newer_pages_and_then_goes_too():
    pool = Pool(12)
    for cached in 0, 2, 2:
        pool.start(0, [0, 1], cached)
        pool.end(0)
    for first in range(10, 100, 5):
        pool.start(0, range(first, first + 5))
        pool.end(0)
        assert first != 30 or pool.held() == [0, 1, *range(25, 35)]
    assert min(pool.held()) >= 85


def test_running_requests_lose_their_middles_after_idle_pages_are_gone(monkeypatch):
    monkeypatch.setattr(module, "_HEAD", 2)
    monkeypatch.setattr(module, "_TAIL", 3)
    pool = Pool(10)
    pool.start(0, range(8))
    pool.start(1, [50, 51])
    pool.end(1)
    pool.start(2, range(100, 105))
    assert pool.held() == [0, 1, 5, 6, 7, *range(100, 105)]


def test_a_gapless_drafter_serves_the_oldest_requests_that_fit_whole():
    pool = Pool(10, is_gapless=True)
    pool.start(0, range(8))
    pool.start(1, range(20, 25))
    pool.start(2, [0, 1, 2, 30, 31], cached=3)
    assert pool.held() == [*range(8), 30, 31] and pool.pages.is_served.tolist() == [True, False, True]
    pool.follow(StepPlan(0, 0, (Row(0, 8, (8,)),), blank_pages=(8,)))  # The oldest grows, and the youngest gives way.
    assert pool.pages.claim(np.array([0]), np.array([128]))[0] is None and pool.held()[:9] == [*range(9)]
    assert pool.pages.is_served.tolist() == [True, False, False]
    pool.end(0)
    assert pool.pages.is_served.all() and pool.pages.claim(np.full(80, 1), np.arange(80))[0] is None


@pytest.mark.parametrize("algorithm", ["EAGLE3", "DDTREE"])
def test_a_pool_with_room_gives_the_same_logits_in_places_that_others_have_used(tiny, random_drafters, algorithm):
    found = []
    for size in None, 13:
        spec, drafter = load_drafter(tiny, random_drafters[algorithm])
        drafter.limit_pages(size)
        drafter.allocate(RequestTable(3, 128), 40)
        for slot in 0, 1:
            admit(drafter, [Request(slot, [5] * 128, [*range(24 + 8 * slot, 32 + 8 * slot)])])
            drafter.ingest(np.full(128, slot), np.arange(128), torch.ones(128, len(spec.taps), 56))
        steps = rounds(spec, drafter, skip=[1])
        found.append(torch.stack([row for requests, *_ in steps for *_, row in propose(drafter, requests, 3)[1]]))
    assert len(found[0]) > 20
    torch.testing.assert_close(*found)


def test_a_small_model_computes_evicted_pages_again_and_skips_a_request_without_room(tiny, tiny_draft):
    first, second = (Request(slot, [*range(slot, slot + 60)], [*range(4 * slot, 4 * slot + 4)]) for slot in (0, 1))
    (_, whole), (_, drafter) = (load_drafter(tiny, tiny_draft) for _ in range(2))
    drafter.limit_pages(5)
    drafter.allocate(RequestTable(3, 128), 24)
    for each in whole, drafter:
        admit(each, [first, second], range(8))
    expected = [each.tree for each in candidates(whole, [first, second], 3)]
    assert [len(each.tree) > 1 for each in candidates(drafter, [first, second], 3)] == [True, False]
    for ended, (number, request) in zip([0, 1], [(1, second), (0, first)], strict=True):
        drafter.release(ended, 60)
        drafter.follow(StepPlan(0, 0, (), released=((ended, 60),)))
        admit(drafter, [request])
        assert candidates(drafter, [request], 3)[0].tree == expected[number]
