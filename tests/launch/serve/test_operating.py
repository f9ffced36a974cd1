"""Scaling, upgrading and stopping on a cluster from `ray start`. The tests are one story, and run in order."""

import contextlib
import json
import re
import shlex
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest

from tests.support.clusters import started_cluster
from tests.support.engines import user, wait_until
from tests.support.hub import NAME, TOKEN, serving_hub
from tests.support.models.checkpoints import oracle_greedy, write_model
from tests.support.servers import ROOT, rank_of, samples_in, suspended

pytestmark = pytest.mark.ray

ENDLESS = {"model": "any", "prompt": "a", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("served"), tokenizer=True, max_position_embeddings=8192)
    return {"model": model, "tp_size": 1, "dtype": "float32", "speculative_algorithm": "NONE", "cpu_threads": 1}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started_cluster(tmp_path_factory.mktemp("home"), cpus=3, RAY_metrics_report_interval_ms="1000") as cluster:
        yield cluster


def health(cluster):
    with contextlib.suppress(OSError):
        return cluster.server.send("/health")
    return None, ""


def test_the_nodes_download_a_gated_model_side_by_side_and_no_log_has_the_token(cluster, tiny, tmp_path):
    code = f"""
        import logging, draftwood.launch.api.engine as module
        from draftwood.cluster.resolve import resolve
        module._PROGRESS_SECONDS, lines = 0.5, []
        logging.getLogger("draftwood").addFilter(lambda record: lines.append(record.getMessage()))
        settings = dict(model={NAME!r}, tp_size=2, dtype="float32", speculative_algorithm="NONE")
        resolve(draftwood.EngineConfig(**settings), 0)
        import glob
        early = glob.glob({str(tmp_path)!r} + "/**/*.safetensors", recursive=True)
        with draftwood.Engine(**settings) as engine:
            print(json.dumps([early, lines, engine.generate([1, 2, 3], max_tokens=8, temperature=0).token_ids]))
    """
    with serving_hub(tiny, seconds=4) as hub:
        early, lines, tokens = cluster.python(code, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path), HF_TOKEN=TOKEN)
    files, times = zip(*hub.downloads, strict=True)
    assert not early and tokens == oracle_greedy(tiny, [1, 2, 3], 8)
    assert len(set(files)) == len(files) == len([*tmp_path.rglob("*.safetensors")]) > 1 and max(times) - min(times) < 4
    assert any(line.startswith(f"Downloading {NAME} to ") and f"of {len(files)} files" in line for line in lines)
    assert not [log for log in cluster.logs.rglob("*") if log.is_file() and TOKEN.encode() in log.read_bytes()]


def test_a_request_wakes_it_from_zero_replicas_and_a_probe_does_not(cluster, settings):
    options = {"autoscaling_config": {"min_replicas": 0, "max_replicas": 2}, "ray_actor_options": {"memory": 0}}
    cluster.deploy(settings, num_replicas="auto", **options)
    wait_until(lambda: health(cluster)[0] == 200, seconds=180, pause=0.5)
    assert json.loads(health(cluster)[1])["replicas"] == 0
    with suspended(*cluster.actors("ServeController")):  # Which is what knows that it sleeps.
        assert json.loads(health(cluster)[1])["replicas"] == 0
    config = cluster.application()["deployments"]["Draftwood"]["deployment_config"]
    assert config["autoscaling_config"]["target_ongoing_requests"] == 48 and not cluster.replicas()
    with ThreadPoolExecutor() as client:
        answer = client.submit(cluster.server.json, "/v1/completions", {"prompt": "a"})
        wait_until(lambda: "not ready. Starting" in health(cluster)[1], pause=0.2)
        assert answer.result()["usage"]["completion_tokens"] and len(cluster.replicas()) == 1


def test_rays_own_port_has_the_metrics(cluster):
    def scraped():
        samples = samples_in(cluster.get(cluster.metrics_port, "/metrics"))
        return {(each.name, each.labels.get("le"), each.labels.get("status")): each.value for each in samples}

    assert cluster.server.send("/v1/completions", {})[0] == 400
    assert cluster.server.send("/v1/completions", b" " * (33 << 20))[0] == 413
    wanted = {
        ("ray_draftwood_http_responses_total", None, "413"): 1,
        ("ray_draftwood_http_responses_total", None, "400"): 1,
        ("ray_draftwood_prompt_length_bucket", "+Inf", None): 1,
    }
    wait_until(lambda: wanted.items() <= scraped().items(), pause=1)


def test_a_replica_that_has_yet_to_start_holds_up_no_call_to_all_of_them(cluster):
    code = f"""
        from draftwood.cluster.controller import Controller
        from tests.support.servers import Server
        pending = dict(name="smol/pending", namespace="draftwood", resources=dict(absent=1))
        controller, server = ray.remote(Controller).options(**pending).remote(None, None), Server({cluster.server.port})
        assert all(draftwood.connect("smol").generate("a", max_tokens=1).token_ids for _ in range(8))
        calls = dict(metrics=None, flush_cache=dict(), abort_request=dict(rid="any"), speculation=dict(enabled=False))
        print(json.dumps([server.send("/" + path, body)[0] for path, body in calls.items()]))
    """
    assert cluster.python(code) == [200] * 4


def test_the_metrics_leave_out_a_replica_that_does_not_answer(cluster):
    code = f"""
        import time
        from tests.support.servers import Server
        class Silent:
            def metrics(self):
                time.sleep(600)
        silent = ray.remote(Silent).options(name="smol/silent", namespace="draftwood", num_cpus=0).remote()
        ray.get(silent.__ray_ready__.remote())
        print(json.dumps(Server({cluster.server.port}).send("/metrics")))
    """
    status, text = cluster.python(code)
    assert status == 200 and "draftwood_running_requests" in text
    logs = [*cluster.logs.glob("worker-*.err")]
    wait_until(lambda: any(b"smol/silent gave no metrics within 5 s" in log.read_bytes() for log in logs), pause=0.5)


@pytest.mark.parametrize("surge", [0, 100])
def test_a_change_of_config_loses_no_request_and_no_stored_response(cluster, settings, surge):
    server, over, before = cluster.server, threading.Event(), cluster.replicas()
    earlier = server.client.responses.create(model="any", input="Hello", max_output_tokens=16)
    names = {4: set(), 300: set()}  # Of the models that have answered, by the length of the answer.

    def ask(max_tokens):
        body, texts = {"prompt": "a", "seed": 1, "max_tokens": max_tokens, "ignore_eos": True}, set()
        while not over.is_set():
            events = server.events("/v1/completions", body)
            names[max_tokens].add(events[0]["model"])
            texts.add("".join(event["choices"][0]["text"] for event in events))
        return texts

    with ThreadPoolExecutor() as clients:
        answers = [clients.submit(ask, max_tokens) for max_tokens in names]
        try:
            cluster.deploy(settings | {"served_model_name": f"new-{surge}"}, max_surge_percent=surge)
            cluster.await_replicas(1, without=before)
            wait_until(lambda: server.json("/v1/models")["data"][0]["id"] == f"new-{surge}")
            wait_until(lambda: all(len(each) == 2 for each in names.values()) or any(each.done() for each in answers))
        finally:
            over.set()
        assert [len(answer.result()) for answer in answers] == [1, 1]
    assert server.client.responses.retrieve(earlier.id).output_text == earlier.output_text


def test_ray_data_answers_its_rows_through_a_handle(cluster):
    lines = cluster.run(sys.executable, "examples/ray_data.py", "smol").splitlines()
    fields = {"messages": user("Name a river in India."), "seed": 2, "max_tokens": 24}
    expected = cluster.server.json("/v1/chat/completions", fields)["choices"][0]["message"]["content"]
    assert f"Name a river in India. {expected!r}" in lines and sum(line.startswith("Name a") for line in lines) == 5


def test_the_units_stop_command_waits_for_the_running_requests(cluster):
    (command,) = re.findall("ExecStop=(.*)", (ROOT / "examples/deploy/ray-head.service").read_text())
    with ThreadPoolExecutor() as client:
        answer = client.submit(cluster.server.client.completions.create, **ENDLESS)
        wait_until(lambda: cluster.server.stats()["running"] == 1)
        with suspended(rank_of(cluster.server)):  # The request cannot end meanwhile.
            stopping = client.submit(cluster.run, *shlex.split(command))
            wait_until(lambda: cluster.application()["status"] == "DELETING", pause=0.5)
            assert not wait([answer, stopping], 10, FIRST_COMPLETED).done
            assert cluster.server.send("/v1/completions", {"prompt": "a"})[0] == 503
        stopping.result()
        assert not cluster.applications()
        assert answer.result().usage.completion_tokens == 8000
    names = "print(json.dumps(ray.util.list_named_actors(all_namespaces=True)))"
    wait_until(lambda: "draftwood" not in str(cluster.python(names)))  # The store of responses has gone too.


def test_sigterm_to_every_actor_ends_a_stream_at_once_with_an_error_event(cluster, settings):
    cluster.deploy(settings)
    wait_until(lambda: health(cluster)[0] == 200 and cluster.replicas(), seconds=180, pause=0.5)
    with ThreadPoolExecutor() as client:
        stream = client.submit(list, cluster.server.client.completions.create(**ENDLESS, stream=True))
        with cluster.terminating():
            assert stream.exception(20).type == "server_error"
