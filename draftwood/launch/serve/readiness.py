"""What an application without a running replica is waiting for."""

import contextlib
from typing import NamedTuple

import ray
from ray import serve

from draftwood.cluster.ray_runtime.ray_head import find_heads, waiting_for_room
from draftwood.core.errors import EngineError
from draftwood.launch.serve import DEPLOYMENT

_ANSWER_SECONDS = 1.0


class Readiness(NamedTuple):
    waits_for: str | None = None  # A sentence.
    is_asleep: bool = False  # It has scaled to zero, and a request would wake it.


def readiness() -> Readiness:
    """Of the cluster's Draftwood applications, which are ready if any of them is."""
    applications = serve.status().applications
    ours = {name: each.deployments[DEPLOYMENT] for name, each in applications.items() if DEPLOYMENT in each.deployments}
    if not ours or any({"RUNNING", "UPDATING", "RECOVERING"} & {*each.replica_states} for each in ours.values()):
        return Readiness()
    if any(each.status in ("HEALTHY", "DOWNSCALING") for each in ours.values()):
        return Readiness(is_asleep=True)
    if starting := [name for name, each in ours.items() if "STARTING" in each.replica_states]:
        return Readiness(progress_of(starting[0]) or lack_of_room() or "Starting a replica's process.")
    return Readiness("No replica is running; `serve status` says why.")


def progress_of(name: str) -> str | None:
    """Of an engine of that application which is loading."""
    for head in find_heads(name):
        with contextlib.suppress(EngineError, TimeoutError):
            if progress := head.call("waiting_for").result(_ANSWER_SECONDS):
                return progress
    return None


def lack_of_room() -> str | None:
    groups = ray.util.placement_group_table().values()
    pending = (group for group in groups if group["state"] == "PENDING" and f"#{DEPLOYMENT}#" in group["name"])
    return next((waiting_for_room([*group["bundles"].values()]) for group in pending), None)
