"""The requests on a rank's device. A step advances them there, so the next can start before the host has read it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.core.messages.step import StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.kernels.interface import Kernels
from draftwood.kernels.layout import RECURRENT, Batch, Recurrence, Tensors, upload
from draftwood.kernels.page_tables import PageTables
from draftwood.models.layers.caches import AcceptedPaths, StateMoves

REJECTED = -2


class DeviceState:
    """By request slot. The inputs of its methods are those of a `Layout`."""

    def __init__(self, kernels: Kernels, requests: RequestTable) -> None:
        self.pages = PageTables(kernels, requests)
        self._tokens = kernels.zeros((self.pages.spare + 1, requests.tokens.shape[1]), torch.int32)
        self._computed = kernels.zeros((self.pages.spare + 1,), torch.int32)

    def follow(self, plan: StepPlan) -> None:
        for new in plan.admissions:
            given = upload([new.cached, *new.tokens], np.int32, self._tokens.device)
            self._computed[new.slot], self._tokens[new.slot, : len(new.tokens)] = given[0], given[1:]
        self.pages.follow(plan)

    def begin_pass(self, inputs: Tensors, width: int, node_bound: int, on_host: Any, **facts: Any) -> Batch:
        """The batch, with so many pages a row. Its rows' text counts as computed from here on."""
        owners, row_slots, places = inputs["owners"], inputs["row_slots"], inputs["places"]
        starts = self._computed.index_select(0, owners)
        positions = starts + inputs["offsets"]
        tokens, slots = self._tokens[owners, positions], self.pages.cache_slots(owners, positions)
        if inputs["paths"].shape[1]:  # It may have drafts, or padding.
            is_text = places == 0
            tokens, slots = torch.where(is_text, tokens, inputs["tokens"]), torch.where(is_text, slots, places)
        self._computed.index_add_(0, row_slots, inputs["counts"])
        recurrent = {name: inputs[name] for name in RECURRENT if "states" in inputs}
        return Batch(
            page_table=self.pages.rows(row_slots, width),
            tokens=tokens,
            positions=positions,
            slots=slots,
            prefix_lengths=starts + inputs["reaches"],
            paths=inputs["paths"],
            row_starts=inputs["row_starts"],
            row_lengths=self._computed.index_select(0, row_slots).clamp_(min=1),
            outputs=inputs["outputs"],
            recurrence=Recurrence(node_bound, **recurrent, on_host=on_host) if recurrent else None,
            **facts,
        )

    def walk(self, inputs: Tensors, drawn: Tensor) -> list[Tensor]:
        """Accepts each node whose branch is what the target drew above it, and appends the token drawn there.

        Returns, by node: that token or `REJECTED`, the slot that it was added to or the spare one, and for an accepted
        draft the cache slot of its position or else -1.
        """
        slots, positions, places, branches = (inputs[name] for name in ("slots", "positions", "places", "branches"))
        if "above" not in inputs:  # It has only roots.
            self._tokens[slots, positions + 1] = drawn
            return [drawn, slots, places - 1]
        is_accepted = ((drawn[inputs["above"]] == branches) | (branches < 0)).all(dim=1) & (places >= 0)
        owners, moves = torch.where(is_accepted, slots, self.pages.spare), is_accepted & (places > 0)
        self._tokens[owners, positions + 1] = drawn
        self._computed.index_add_(0, slots, moves.int())
        destinations = torch.where(moves, self.pages.cache_slots(slots, positions), -1)
        return [torch.where(is_accepted, drawn, REJECTED), owners, destinations]


def accepted_paths(inputs: Tensors, destinations: Tensor) -> AcceptedPaths:
    """From the last result of `DeviceState.walk`."""
    places, moves = inputs["places"], []
    if "roots" in inputs:
        nodes, depth = inputs["branches"].shape
        paths = places.new_full((nodes + 1, depth), -1)  # By root. The other nodes write to the last.
        paths[torch.where(destinations >= 0, inputs["roots"], nodes), inputs["levels"]] = places
        if len(counts := inputs["snapshot_counts"]):
            path = paths[inputs["snapshot_roots"]]
            states = torch.where((path >= 0).sum(dim=1) >= counts, inputs["snapshot_states"], -1)
            start = torch.where(torch.arange(depth, device=path.device) < counts[:, None], path, -1)
            moves.append(StateMoves(inputs["snapshot_sources"], states, start))
        if len(own := inputs["tree_states"]):
            path = paths[inputs["tree_roots"]]
            moves.append(StateMoves(own, torch.where(path[:, 0] >= 0, own, -1), path))
    return AcceptedPaths(places, destinations, moves)
