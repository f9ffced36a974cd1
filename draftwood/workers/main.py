"""A worker's entry point, which is the same on a thread and in a Ray actor."""

from collections.abc import Callable
from contextlib import closing

from draftwood.core.interpreter import freeze_gc
from draftwood.core.messages.lifecycle import Downloading
from draftwood.models.loading.downloads import reporting_downloads
from draftwood.workers.distributed.channel import Channel
from draftwood.workers.distributed.connections import Connections
from draftwood.workers.draft.loop import DrafterLoop
from draftwood.workers.host import reporting_to
from draftwood.workers.resolved_config import ResolvedConfig
from draftwood.workers.target.verifier import Verifier


def run_worker(
    resolved: ResolvedConfig, rank: int | None, controller: Channel, connect_peers: Callable[[], Connections]
) -> None:
    """Load, then follow plans until the controller hangs up. The drafter has no rank."""
    with reporting_to(controller), closing(connect_peers()) as connections:
        with reporting_downloads(lambda progress: controller.send(Downloading(progress))):
            worker = (DrafterLoop if rank is None else Verifier)(resolved, controller, connections)
        if resolved.config.executor == "ray":
            freeze_gc()
        worker.serve()
