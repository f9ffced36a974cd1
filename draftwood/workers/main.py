"""The whole life of a worker, the same on a thread and in an actor."""

from collections.abc import Callable
from contextlib import closing

from draftwood.speed import calm_collector
from draftwood.workers.blueprint import Blueprint
from draftwood.workers.channel import Channel
from draftwood.workers.drafter import DrafterLoop
from draftwood.workers.host import reporting_to
from draftwood.workers.verifier import Verifier
from draftwood.workers.wiring import Wiring


def run_worker(blueprint: Blueprint, rank: int | None, controller: Channel, wire: Callable[[], Wiring]) -> None:
    """Load, then follow plans until the controller hangs up. The drafter has no rank."""
    with reporting_to(controller), closing(wire()) as wiring:
        worker = (DrafterLoop if rank is None else Verifier)(blueprint, controller, wiring)
        if blueprint.config.executor == "ray":
            calm_collector()
        worker.serve()
