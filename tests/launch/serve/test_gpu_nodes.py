"""A head without GPUs, and nodes that declare some. The tests are one story, and run in order."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clusters import started_cluster
from tests.support.engines import wait_until
from tests.support.servers import running

pytestmark = pytest.mark.ray

BUILD = """import json
from draftwood.launch.serve import build_app
print(json.dumps(build_app({"tp_size": "2"})._bound_deployment._replica_config.placement_group_bundles))"""
DEMAND = """print(json.dumps([
    [group["state"], sum(bundle.get("GPU", 0) for bundle in group["bundles"].values())]
    for group in ray.util.placement_group_table().values()
]))"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started_cluster(tmp_path_factory.mktemp("home")) as cluster:
        yield cluster


def gpus_of_bundles(cluster):
    """As `serve run` builds the application, before it joins the cluster."""
    return [bundle.get("GPU", 0) for bundle in json.loads(cluster.run(sys.executable, "-c", BUILD).splitlines()[-1])]


def test_device_auto_follows_the_whole_cluster(cluster):
    assert gpus_of_bundles(cluster) == [0]
    with cluster.node(0, 2):
        assert gpus_of_bundles(cluster) == [1, 1]
    wait_until(lambda: cluster.python("print(ray.cluster_resources().get('GPU', 0))") == 0)


def test_an_autoscalers_cluster_is_asked_for_gpus_and_the_server_says_so(cluster, tiny_chat, tmp_path):
    command = [sys.executable, "-m", "draftwood", "serve", tiny_chat, "--tp", 2, "--port", cluster.server.port]
    sign = "Waiting for the Ray cluster to have room for 2 GPUs"
    with (
        cluster.node(0, 0, {"ray.io/node-group": "small"}),
        running(command, tmp_path / "log", sign, env=cluster.environment),
    ):
        assert gpus_of_bundles(cluster) == [1, 1] and cluster.python(DEMAND) == [["PENDING", 2]]
        status, text = cluster.server.send("/health")
        assert status == 503 and sign in text
        with cluster.node(1, 2):
            wait_until(lambda: cluster.python(DEMAND)[0][0] != "PENDING")


def test_sigterm_to_every_actor_answers_a_request_that_waits_for_a_replica(tiny_chat, tmp_path):
    with started_cluster(tmp_path) as cluster, ThreadPoolExecutor() as client:
        cluster.deploy({"model": tiny_chat, "device": "cuda"})
        wait_until(lambda: cluster.python(DEMAND) == [["PENDING", 2]])
        answer = client.submit(cluster.server.send, "/v1/messages", {})
        wait_until(lambda: "Waiting for the Ray cluster" in cluster.server.send("/health")[1])
        assert not answer.done()
        with cluster.terminating():
            status, text = answer.result(20)
    assert (status, json.loads(text)["error"]["type"]) == (503, "overloaded_error")
