"""A cluster from `ray start`, used through Ray's own commands. The tests are one story, and run in order."""

import json
import sys

import pytest

from tests.support.clusters import started_cluster
from tests.support.engines import user, wait_until
from tests.support.servers import examples_in

pytestmark = pytest.mark.ray

RIVERS = {"messages": user("Name three rivers."), "max_tokens": 24, "seed": 7}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started_cluster(tmp_path_factory.mktemp("home")) as cluster:
        yield cluster


GROUPS = """
import time
def groups():
    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
def await_status(wanted):
    while (status := getattr(serve.status().applications.get("smol"), "status", None)) != wanted:
        assert status != "DEPLOY_FAILED", serve.status()
        time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def twin(cluster):
    """The CPU twin, in bundles that take the whole cluster. Gives its answer to RIVERS."""
    cluster.deploy({"speculative_fixed_budget": True}, placement_group_bundles=[{"CPU": 1}, {"CPU": 1}])
    assert cluster.python(GROUPS + "await_status('RUNNING'); print(len(groups()))") == 1
    wait_until(lambda: cluster.server.send("/health")[0] == 200)
    answer = cluster.server.json("/v1/chat/completions", RIVERS)
    assert answer["speculation"]["accepted"] > 0
    return answer["choices"][0]["message"]["content"]


def test_handles_in_a_driver_a_task_and_an_actor_and_a_deployment_handle(cluster, twin):
    found = cluster.python(f"""
        import asyncio, pickle
        fields, handle = {RIVERS!r}, draftwood.connect("smol")
        messages = fields.pop("messages")

        @ray.remote(num_cpus=0)
        def task(handle):
            try:
                handle.chat(messages, logit_bias={{10**6: 1}})
            except draftwood.RequestError as error:
                return error.field, "".join(delta.text for delta in handle.stream(messages, **fields))

        @ray.remote(num_cpus=0)
        class Actor:
            async def ask(self):
                return "".join([delta.text async for delta in draftwood.connect("smol").astream(messages, **fields)])

        field, from_task = ray.get(task.remote(handle))
        app, copy = serve.get_app_handle("smol"), pickle.loads(pickle.dumps(handle))
        texts = [
            from_task,
            ray.get(Actor.remote().ask.remote()),
            asyncio.run(copy.achat(messages, **fields)).text,
            app.chat.remote(messages, **fields).result().text,
            "".join(delta.text for delta in app.options(stream=True).stream.remote(messages, **fields)),
        ]
        try:
            draftwood.connect("absent")
        except draftwood.ConfigError:
            print(json.dumps([field, texts, [process["role"] for process in handle.stats()["processes"]]]))
    """)
    assert found == ["logit_bias", [twin] * 5, ["controller", "verifier", "verifier", "drafter"]]


def test_the_manuals_examples_run(cluster, twin):
    blocks = [*examples_in("serving.md", "python"), *examples_in("python.md", "python")[1:]]
    code = (
        "\n".join(blocks).replace("30000", str(cluster.server.port)).replace("@ray.remote", "@ray.remote(num_cpus=0)")
    )
    assert len(blocks) >= 4 and "get_weather" in cluster.run(sys.executable, "-c", code)


def test_a_job_is_refused_an_output_that_ray_would_delete(cluster):
    log = cluster.submit("--input", "requests.jsonl", "--output", "answers.jsonl", status=1)
    assert "temporary copy of the working directory" in log and "absolute path" in log and "exit code 2" in log


def test_deleting_returns_the_resources_and_a_job_then_gives_the_same_text(cluster, twin, tmp_path):
    wait = "while groups() or ray.available_resources().get('CPU') != 2: time.sleep(0.1)"
    assert cluster.python(f"{GROUPS}serve.delete('smol')\n{wait}\nprint(len(groups()))") == 0
    log = cluster.submit("--config", "cpu.yaml", "--input", "requests.jsonl", "--output", tmp_path / "answers.jsonl")
    assert "1 of 3 rows, about 0:" in log and "3 rows in" in log and "0 errors" in log
    rivers, _, year = (json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines())
    assert rivers["response"]["body"]["choices"][0]["message"]["content"] == twin
    assert year["response"]["body"]["choices"][0]["message"]["content"].isdecimal()


def test_it_deploys_again_as_two_replicas_with_a_group_each(cluster, tiny_chat):
    cluster.deploy({"model": tiny_chat, "tp_size": 1}, num_replicas=2, placement_group_bundles=[{"CPU": 1}])
    assert cluster.python(GROUPS + "await_status('RUNNING'); print(len(groups()))") == 2
    server = cluster.server
    wait_until(lambda: server.send("/health")[0] == 200)
    server.json("/speculation", {"enabled": False})
    answers = [server.json("/v1/completions", {"prompt": "ababab", "seed": 0}) for _ in range(30)]
    assert len({(answer["choices"][0]["text"], answer["speculation"]["drafted"]) for answer in answers}) == 1
    served = [sample.value for sample in server.samples() if sample.name == "draftwood_requests_total"]
    assert len(served) == 2 and sum(served) == 30
    assert [sample.value for sample in server.samples() if sample.name == "draftwood_node_budget"] == [0, 0]
