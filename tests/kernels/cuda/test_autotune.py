"""The autotuner, on versions whose times are made up."""

import types

import pytest
import torch

from draftwood.kernels.cuda import autotune
from draftwood.kernels.cuda.autotune import Autotuner, Trial, saved_timings
from draftwood.kernels.reference.kernels import ReferenceKernels

pytestmark = pytest.mark.quick


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Its `timed` lists the inputs of each timing. A version takes as long as its `seconds` say."""
    card = types.SimpleNamespace(name="A", L2_cache_size=1000, timed=[])

    def seconds_of(calls, _):
        card.timed.append([call.args[0] for call in calls])
        return calls[0].func.seconds

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(autotune, "seconds_of", seconds_of)
    return card


def version(seconds, wrong_at=None):
    def run(x):
        return torch.ones(len(x)) * (len(x) != wrong_at)

    run.seconds = seconds
    return run


def choose(default="old", *, is_open=True, **versions):
    """As a process that has just started does."""
    kernels = ReferenceKernels(torch.device("cuda"), torch.float32)
    (autotuner := Autotuner(kernels)).is_open = is_open
    trial = Trial({"old": version(2), **versions}, lambda _: [torch.ones(25)], 100, [[torch.ones(3)]])
    return autotuner.choose("sums", default, lambda: trial), kernels.fallbacks


def test_a_version_must_be_right_at_every_size_and_faster(card):
    assert choose(fast=version(1), slow=version(3)) == ("fast", [])
    assert choose("slow", slow=version(3)) == ("old", [])
    assert choose("level", level=version(2)) == ("level", [])
    refusal = "garbled is not used for sums: for 3 tokens it differs from old by 1"
    assert choose("garbled", garbled=version(1, wrong_at=3)) == ("old", [refusal])


def test_a_fallback_that_cannot_run_leaves_the_choice_to_the_others(card):
    def broken(_):
        raise RuntimeError("no compile")

    found = choose(old=broken, slow=version(3), fast=version(1))
    assert found == ("fast", ["old is not used for sums: no compile"])


def test_between_two_calls_on_the_same_memory_twice_the_l2_cache_is_read(card):
    choose(new=version(1))
    for inputs in card.timed:
        assert len({x.data_ptr() for x in inputs}) == len(inputs)
        assert sum(x.nbytes for x in inputs[1:]) >= 2 * card.L2_cache_size


def test_times_are_kept_for_one_card_and_one_software_and_results_are_checked_again(card, monkeypatch, tmp_path):
    assert choose(new=version(1))[0] == "new"
    card.timed.clear()
    assert choose(new=version(3))[0] == "new" and not card.timed
    assert choose(new=version(1, wrong_at=25))[0] == "old"
    (saved,) = tmp_path.rglob("*.json")
    saved.write_text('{"new": ')
    assert choose(new=version(3))[0] == "old"
    card.name = "B"
    assert choose(new=version(1))[0] == "new"
    monkeypatch.setattr(saved_timings, "_software", lambda: "newer")
    assert choose(new=version(3))[0] == "old"


def test_nothing_is_timed_after_the_warm_up(card):
    assert choose(is_open=False, new=version(1)) == ("old", []) and not card.timed
