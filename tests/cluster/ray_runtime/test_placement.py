from types import SimpleNamespace

import pytest
import torch

from draftwood import ConfigError, EngineConfig
from draftwood.cluster.ray_runtime.placement import place, place_in
from draftwood.cluster.scheduling.capacity import size_cache
from draftwood.core.messages.lifecycle import CacheCosts, Loaded

GIB = 2**30


def resolved(tp_size, drafter_dtype=torch.bfloat16, **settings):
    config, drafter = EngineConfig(tp_size=tp_size, **settings), SimpleNamespace(dtype=drafter_dtype)
    return SimpleNamespace(config=config, device="cuda", drafter=drafter, context_length=10**6, max_nodes=0)


@pytest.mark.parametrize(
    ("tp_size", "gpus", "drafter_bundle", "links_gpus"),
    [(1, 1, 0, False), (1, 2, 1, True), (8, 8, 7, True), (8, 9, 8, True)],
)
def test_the_drafter_takes_a_spare_gpu_or_shares_the_last(tp_size, gpus, drafter_bundle, links_gpus):
    placement = place(resolved(tp_size), gpus)
    assert [bundle["GPU"] for bundle in placement.bundles] == [1] * gpus
    assert [placement.workers[rank].bundle for rank in range(tp_size)] == list(range(tp_size))
    assert (placement.workers[None].bundle, placement.links_gpus) == (drafter_bundle, links_gpus)


def test_a_drafter_without_weights_takes_no_gpu():
    placement = place(resolved(2, drafter_dtype=None), 8)
    assert [bundle["GPU"] for bundle in placement.bundles] == [1, 1]
    assert not placement.links_gpus


def test_bundles_that_serve_was_given_may_have_any_layout():
    placement = place_in(resolved(8), [{"CPU": 1}, {"GPU": 4}, {"GPU": 4}])
    assert [(slot.bundle, slot.gpus) for slot in placement.workers.values()] == [(1, 1)] * 4 + [(2, 1)] * 3 + [
        (2, 0.5)
    ] * 2
    with pytest.raises(ConfigError, match="placement_group_bundles holds 4"):
        place_in(resolved(8), [{"GPU": 4}])


def test_the_gpu_that_the_drafter_shares_sets_the_page_count():
    def worker(gpu, free, bytes_per_token):
        return Loaded(0, "", "cuda", "", 0, CacheCosts(bytes_per_token), gpu, free * GIB, 100 * GIB)

    workers = [worker("a", 30, 2**16), worker("b", 30, 2**16), worker("b", 26, 2**16)]
    assert size_cache(resolved(2, mem_fraction_static=0.75), workers).num_pages == GIB // 2**17 // 16
    assert size_cache(resolved(2, mem_fraction_static=0.75, max_total_tokens=100), workers).num_pages == 6


@pytest.mark.parametrize(("fraction", "cache_gib"), [(None, 20), (0.99, 20), (0.8, 10)])
def test_what_the_warm_ups_on_a_gpu_needed_stays_free(fraction, cache_gib):
    """Of 30 GiB, two workers need 7, and the margin is 3."""
    workers = [Loaded(0, "", "cuda", "", 0, CacheCosts(2**16), "a", 30 * GIB, 100 * GIB, n * GIB) for n in (5, 2)]
    pages = size_cache(resolved(1, mem_fraction_static=fraction), workers).num_pages
    assert pages == pytest.approx(cache_gib * GIB / 2**17 / 16, abs=1)


@pytest.mark.parametrize(
    ("share", "others_gib", "cache_gib"), [(0.9, 0, 60), (0.45, 0, 15), (0.45, 45, 15), (1, 45, 25)]
)
def test_vllms_share_of_a_gpu_covers_the_steps_too_and_no_other_program(share, others_gib, cache_gib):
    """Of 100 GiB, the weights take 20, a step needs 7, and the margin is 3."""
    worker = Loaded(0, "", "cuda", "", 20 * GIB, CacheCosts(2**20), "a", (80 - others_gib) * GIB, 100 * GIB, 7 * GIB)
    pages = size_cache(resolved(1, gpu_memory_utilization=share), [worker]).num_pages
    assert pages == pytest.approx(cache_gib * GIB / 2**20 / 16, abs=1)
