"""Rank 0's side of the link: it tells the drafter what each step has settled, and receives its trees."""

import time

import numpy as np
from torch import Tensor

from draftwood.core.messages.step import Progress, Proposal, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.kernels.layout import upload
from draftwood.workers.distributed.connections import Connections
from draftwood.workers.distributed.link import Link
from draftwood.workers.target.hidden_window import HiddenWindow
from draftwood.workers.target.verdict import Verdict


class DrafterClient:
    def __init__(
        self, connections: Connections, requests: RequestTable, window: HiddenWindow | None, deadline_seconds: float
    ) -> None:
        """There is a window if the drafter has taps."""
        self._connections, self._requests, self.window = connections, requests, window
        self._deadline_seconds = deadline_seconds
        self._told = np.zeros_like(requests.lengths)  # By slot: how many tokens the drafter has.
        self._life = 0
        self._missed: int | None = None  # The latest step for which it waited in vain.
        self._link: Link | None = None

    def follow(self, plan: StepPlan) -> None:
        for new in plan.admissions:
            self._told[new.slot] = len(new.tokens)
            if self.window:
                self.window.touch(new.slot, new.cached)

    def send_backlog(self, plan: StepPlan) -> None:
        """Every earlier step must have been read. A new drafter begins with a backlog, and so its link does too."""
        requests, self._link = self._requests, self._connections.link
        if plan.drafter_life != self._life:
            self._life = plan.drafter_life
            for slot, admission in requests.admissions.items():
                self._told[slot] = len(admission.tokens)
            if self.window:
                self.window.unsend()
        slots = np.array([*requests.admissions])
        slots, positions = Spans(slots, self._told[slots], requests.lengths[slots]).positions()
        news, places, hidden = np.array([slots, positions, requests.tokens[slots, positions]], np.int32), b"", None
        if self.window:
            spans, hidden = self.window.take([row.slot for row in plan.rows if row.drafter_is_behind])
            places = np.array(spans.positions(), np.int32).tobytes()
        self._send(Progress(plan.epoch, plan.step, news.tobytes(), places), hidden, is_ready=False)
        self._told[:] = requests.lengths

    def await_trees(self, plan: StepPlan) -> tuple[bytes, Proposal | None]:
        """The packed drafts. A plan that was made before the controller could know of a miss does not wait."""
        is_doomed = plan.is_ahead and self._missed == plan.step - 1
        deadline = time.monotonic() + self._deadline_seconds * (not is_doomed)
        while self._link and (parcel := self._link.receive(max(deadline - time.monotonic(), 0))):
            proposal, packed = parcel
            if (proposal.epoch, proposal.step) == (plan.epoch, plan.step):
                return packed, proposal
        self._missed = None if is_doomed else plan.step
        return b"", None

    def send_outcome(self, plan: StepPlan, verdict: Verdict | None) -> None:
        """For a plan that needs the drafter. There is no verdict if none of its rows ran."""
        news, places, hidden, is_ready = verdict.news.tobytes() if verdict else b"", b"", None, True
        if verdict and verdict.hidden is not None:
            if (reads := verdict.layout.rows.drafter_reads).all():
                places, hidden = verdict.hidden_places.tobytes(), verdict.hidden
            elif reads.any():
                kept, is_ready = (
                    np.isin(verdict.hidden_places[0], verdict.layout.rows.slots[reads > 0]).nonzero()[0],
                    False,
                )
                places, hidden = (
                    verdict.hidden_places[:, kept].tobytes(),
                    verdict.hidden[upload(kept, np.int64, verdict.hidden.device)],
                )
        self._send(Progress(plan.epoch, plan.step, news, places), hidden, is_ready=is_ready)

    def keep(self, verdict: Verdict, *, was_sent: bool) -> None:
        """Once the request table has the step."""
        if was_sent:
            self._told[:] = self._requests.lengths
        if self.window and verdict.hidden is not None:
            self.window.keep(verdict.spans(), verdict.layout.rows.drafter_reads, verdict.hidden)

    def _send(self, progress: Progress, hidden: Tensor | None, *, is_ready: bool) -> None:
        if self._link:
            self._link.send(progress, b"" if hidden is None else hidden, is_ready)
