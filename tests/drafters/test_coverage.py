import random

import pytest
import torch

from draftwood.core.messages.step import Row, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.drafters.coverage import LOOSE_PAGES, Coverage
from draftwood.kernels.layout import slot_of
from draftwood.kernels.page_tables import PageTables
from draftwood.kernels.reference.kernels import ReferenceKernels


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def coverage_of(*page_tables):
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    tables = PageTables(kernels, RequestTable(len(page_tables), 400))
    tables.follow(StepPlan(0, 0, tuple(Row(slot, 0, tuple(pages)) for slot, pages in enumerate(page_tables))))
    return Coverage(kernels, tables, 99)


def attended(coverage, slot, start, end):
    (pages,), (length,), (loose,), _ = (
        each.tolist() for each in coverage.context(ints(slot), ints(start), ints(end), 25)
    )
    return sorted([*(slot_of(pages, at) for at in range(length)), *(slot for slot in loose if slot >= 0)])


@pytest.mark.parametrize("seed", range(50))
def test_a_context_is_the_positions_that_were_written_but_for_old_pages_with_gaps(seed):
    rng, written, end = random.Random(seed), [], 0
    coverage = coverage_of(pages := rng.sample(range(99), 25))
    for _ in range(9):
        start, end = end, end + rng.choice([1, 3, 16, 40])
        if rng.random() < 0.3:
            continue
        coverage.record(ints(*(slot_of(pages, at) for at in range(start, end))))
        written += range(start, end)
        low = rng.randrange(start + 1)
        wanted = {at for at in written if low <= at}
        with_gaps = sorted({at // 16 for at in wanted} & {at // 16 for at in range(end) if at not in wanted})
        expected = [slot_of(pages, at) for at in wanted if at // 16 not in with_gaps[:-LOOSE_PAGES]]
        assert attended(coverage, 0, low, end) == sorted(expected)


def test_a_page_counts_for_all_who_share_it_until_it_is_handed_out_again():
    coverage = coverage_of([5, 6, 7], [5, 6, 8], [5, 9, 7])
    coverage.record(ints(*range(83, 120)))
    assert attended(coverage, 1, 0, 40) == [*range(83, 112)]
    assert attended(coverage, 2, 0, 40) == [*range(83, 96), *range(112, 120)], "one was swapped for a blank twin"
    coverage.forget([5])
    assert attended(coverage, 0, 0, 40) == [*range(96, 120)]
