"""What `stats()` says of the processes, and of the time that decoding takes."""

import os
import socket
from dataclasses import dataclass
from typing import Any

from draftwood.cluster.executor.supervisor import Supervisor
from draftwood.core.messages.step import StepOutcome


@dataclass(slots=True)
class DecodeTiming:
    """Totals over the steps without a prompt."""

    steps: int = 0
    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0
    draft_seconds: float = 0.0  # The device's wait in steps that draft.
    verify_seconds: float = 0.0
    pass_seconds: float = 0.0  # Inside the two models.

    def add(self, outcome: StepOutcome, tokens: int) -> None:
        timing, proposal = outcome.timing, outcome.proposal
        self.steps += 1
        self.rows += outcome.rows
        self.tokens += tokens
        self.seconds += timing.idle + timing.busy
        self.draft_seconds += timing.idle if proposal else 0
        self.verify_seconds += timing.busy
        self.pass_seconds += timing.forward + (proposal.pass_seconds if proposal else 0)


def processes(supervisor: Supervisor) -> list[dict[str, Any]]:
    """A worker that is being replaced is listed as it last was."""
    me = {"pid": os.getpid(), "node": socket.gethostname(), "device": "cpu"}
    found: list[dict[str, Any]] = [{"role": "controller", "rank": None, "restarts": 0, **me}]
    for rank, worker in sorted(supervisor.workers.items(), key=lambda item: (item[0] is None, item[0])):
        found.append(
            {"role": "drafter" if rank is None else "verifier", "rank": rank, "restarts": supervisor.restarts[rank]}
            | {name: getattr(worker, name) for name in ("pid", "node", "device", "kernels", "weight_bytes")}
            | {"working_bytes": worker.working_bytes, "cache_bytes_per_token": worker.costs.token}
            | {name: list(getattr(supervisor.reports[rank], name)) for name in ("notes", "fallbacks")}
        )
    return found
