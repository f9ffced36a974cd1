"""A story on two hosts, to be run inside new user, network, mount and process namespaces.

A veth pair joins the hosts. They have no route to the outside, and each has its own name, /dev/shm and Ray folder.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import ray
from ray.util.placement_group import placement_group, remove_placement_group

import draftwood
from tests.support.drafters import Scripted
from tests.support.engines import assert_drains, processes_of, start, wait_until
from tests.support.models.checkpoints import oracle_greedy, random_prompts
from tests.support.targets import faulty

NEAR, FAR = "10.77.0.1", "10.77.0.2"
RAY = f"{Path(sys.executable).parent}/ray start --block --num-cpus 1 --num-gpus 0 --object-store-memory {80 << 20}"


def shell(command):
    subprocess.run(command, shell=True, check=True)


def boot(model):
    """Returns the process whose end is the far host's."""
    # The pair goes with the far host's namespace, once its last socket has timed out. The address must outlive it.
    shell(f"ip link set lo up && ip address add {NEAR}/32 dev lo && ip link add name near type veth peer name far")
    shell(f"ip address add {NEAR}/24 dev near && ip link set near up && mount -t tmpfs none /run")
    subprocess.Popen(
        f"exec {RAY} --head --include-dashboard false --node-ip-address {NEAR} --temp-dir /run/r", shell=True
    )
    far = f"""
        hostname far && for folder in /dev/shm /run; do mount -t tmpfs none $folder; done && ip link set lo up
        touch {model}/booted && until ip address add {FAR}/24 dev far 2>/dev/null; do sleep 0.1; done
        ip link set far up && exec {RAY} --address {NEAR}:6379 --node-ip-address {FAR}
    """
    spaces = "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"
    host = subprocess.Popen(["unshare", *spaces, "sh", "-ec", far])
    wait_until(Path(model, "booted").exists)
    shell(f"ip link set far netns {host.pid}")
    wait_until(Path("/run/r/ray_current_cluster").exists)
    ray.init(f"{NEAR}:6379", _node_ip_address=NEAR, _temp_dir="/run/r")
    wait_until(lambda: len(ray.nodes()) == 2, seconds=120)
    return host


def main(model):
    host, (prompt,) = boot(model), random_prompts([40])
    expected, here = oracle_greedy(model, prompt, 200), {f"node:{NEAR}": 0.01}
    # With the near host full, rank 1 and the drafter go to the far one.
    (filler := placement_group([{"CPU": 0.95} | here])).wait(60)
    (group := placement_group([{"CPU": 0.05} | here, {"CPU": 0.05}, {"CPU": 0.05}])).wait(60)
    remove_placement_group(filler)
    drafter = Scripted(texts=[prompt + expected], depth=2, taps=(1,))
    with (
        mock.patch.object(draftwood.Engine, "_group", group),
        start(model, tp_size=2, drafter=drafter, edit=faulty(pass_seconds=0.02)) as engine,
    ):

        def are_far():
            return [processes_of(engine.stats())[who]["node"] == "far" for who in (0, 1, "drafter")]

        def drafts():
            result = engine.generate(prompt, max_tokens=30, temperature=0)
            return result.token_ids == expected[:30] and result.speculation.accept_length > 2.5

        assert are_far() == [False, True, True] and drafts()
        stream = engine.stream(prompt, max_tokens=200, temperature=0)
        tokens, began = next(stream).token_ids, time.monotonic()
        shell("ip link set near down")  # First, so that no socket is closed in good order.
        host.kill()
        assert tokens + [token for delta in stream for token in delta.token_ids] == expected
        print(f"The stream ended {time.monotonic() - began:.0f} seconds after the host was lost.", flush=True)
        wait_until(lambda: engine.stats()["drafting"] == "on", seconds=150)
        assert are_far() == [False] * 3 and drafts()
        assert_drains(engine)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # The namespace ends with this process.
