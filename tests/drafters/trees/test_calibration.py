import random

import numpy as np
import pytest

from draftwood.core.drafts import concatenate
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Source
from draftwood.drafters.trees.calibration import Calibration
from tests.support.trees import chain


@pytest.mark.parametrize("seed", range(3))
def test_each_source_gets_its_true_chance_from_unverified_drafts_and_follows_a_change(seed):
    """The text moves one token a step, as it does when no node is bought. Each claims a chance of 0.5."""
    rng, requests, slots, step = random.Random(seed), RequestTable(4, 700), np.arange(4), 0
    rows = [concatenate([chain([1, 1], [0.5, 0.25], row=row), chain([2], 0.5, Source.NGRAM, row)]) for row in slots]
    calibration = Calibration(requests)
    for model_probability, ngram_probability in (0.8, 0.1), (0.2, 0.7):
        for _ in range(300):
            calibration.learn(step := step + 1, slots, concatenate(rows))
            tokens = rng.choices([1, 2, 3], [model_probability, ngram_probability, 0.1], k=4)
            requests.extend(slots, requests.lengths.copy(), np.array(tokens))
        expected = model_probability, model_probability**2, ngram_probability
        assert calibration.apply(rows[0]).scores == pytest.approx(expected, abs=0.13)
