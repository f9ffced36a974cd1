"""The requests' page tables on the device."""

import numpy as np
import torch
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import upload


class PageTables:
    """A row for each request slot. One more, the spare slot, takes the padding of a graph."""

    def __init__(self, kernels: Kernels, requests: RequestTable, spare_page: int = 0) -> None:
        self.spare, self.width = requests.pages.shape
        self._table = kernels.zeros((self.spare + 1, self.width), torch.int32)
        self._table[self.spare] = spare_page

    def follow(self, plan: StepPlan) -> None:
        """Uploads only the entries that have changed."""
        places: list[int] = []
        pages: list[int] = []
        for row in plan.rows:
            if row.pages:
                first = row.slot * self.width + row.first_page
                places += range(first, first + len(row.pages))
                pages += row.pages
        if pages:
            changes = upload([places, pages], np.int32, self._table.device)
            self._table.view(-1)[changes[0]] = changes[1]

    def rows(self, slots: Tensor, width: int) -> Tensor:
        """[slots, width]"""
        return self._table[:, :width].index_select(0, slots)

    def pages(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._table[slots, positions // PAGE_SIZE]

    def cache_slots(self, slots: Tensor, positions: Tensor) -> Tensor:
        return torch.add(positions % PAGE_SIZE, self.pages(slots, positions), alpha=PAGE_SIZE)
