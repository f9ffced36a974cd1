"""How a split cache's pages are spread, and the matches that waiting requests keep."""

import random

import numpy as np
import pytest

from draftwood.cluster.scheduling.pages import Match, PagePool
from draftwood.cluster.scheduling.split_pages import SplitPagePool
from tests.support.scheduling import matched


def publish(pool, pages, tokens):
    for index, own in enumerate(pages):
        pages[index] = pool.publish(pages, tokens, index, b"")
        if pages[index] != own:
            pool.release([own])


@pytest.mark.parametrize("shares", [(500,) * 8, (500,) * 7 + (340,), (900, 300)], ids=["even", "drafter", "lopsided"])
@pytest.mark.parametrize("longest", [1, 9, 300])
def test_any_mix_of_lengths_is_spread_evenly_even_when_each_page_is_an_eviction(shares, longest):
    rng, pool, running, size = random.Random(0), SplitPagePool(shares, True), [], len(shares)
    fair = np.array(shares) / sum(shares)
    for number in range(3 * sum(shares) // (1 + longest // 3)):
        running.append(pool.allocate(rng.randint(1, longest)))
        for pages in rng.choices(running, k=3 * (longest > 1)):  # Decoding takes one page at a time.
            pages += pool.allocate(1, pages)
        while pool.free < 0.4 * pool.total:
            publish(pool, pages := running.pop(rng.randrange(len(running))), [number, len(running)] * 8 * len(pages))
            pool.release(pages)
    assert pool.touched >= pool.total - 4 * size

    def excess(pages):
        return (np.bincount(np.array(pages) % size, minlength=size) - len(pages) * fair).max()

    everything = [page for pages in running for page in pages]
    assert len(set(everything)) == len(everything) and excess(everything) <= 0.02 * len(everything)
    assert max(excess(pages) - 0.02 * len(pages) for pages in running) <= 3


@pytest.mark.parametrize("seed", range(5))
def test_a_kept_match_is_what_a_new_search_finds(seed):
    rng, pool = random.Random(seed), PagePool(12, True)
    texts = [[token for _ in range(7) for token in [rng.randrange(2)] * 16] + [0] for _ in range(6)]
    kept, lengths = [Match() for _ in texts], set()
    for _ in range(300):
        text = rng.choice(texts)
        pool.hold(pages := matched(pool, text)[: (count := rng.randint(1, 7))])
        publish(pool, pages := pages + pool.allocate(count - len(pages)), text)
        for match, other in rng.sample([*zip(kept, texts, strict=True)], 2):
            pool.match(match, other, len(other) - 1, b"")
            assert match.pages == matched(pool, other)
            assert pool.idle(match.pages) == len({*match.pages} - {*pages})
            lengths.add(len(match.pages))
        pool.release(pages)
    assert len(lengths) > 5
