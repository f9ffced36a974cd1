"""The sampling kernels' inputs for a list of `Sampling`."""

import numpy as np

from draftwood.core.messages.step import Admission, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.layout import stage
from draftwood.kernels.sampling.draws import draw_arrays, draw_of, filter_arrays, filters_of


def entries_of(samplings):
    requests = RequestTable(len(samplings), 2)
    requests.apply(StepPlan(0, 0, (), tuple(Admission(slot, (0,), 1, 2, s) for slot, s in enumerate(samplings))))
    return requests.sampling


def build_draw(samplings, positions, device):
    return draw_of(stage(draw_arrays(entries_of(samplings), np.array(positions)), device), noisy=True)


def build_filters(samplings, device):
    return filters_of(stage(filter_arrays(entries_of(samplings)), device))
