"""`draftwood serve` with two replicas behind TLS. The tests share a server, and run in order."""

import contextlib
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.certificates import write_certificate
from tests.support.conversations import converse, requests_by_replica
from tests.support.engines import start, user, wait_until
from tests.support.models.checkpoints import write_model
from tests.support.servers import Server, free_port, running, serving, signal_all, total

pytestmark = pytest.mark.ray

ENDLESS = {"model": "any", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"), tokenizer=True, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    certificate, key = write_certificate(folder := tmp_path_factory.mktemp("server"))
    server = Server(free_port(), certificate=certificate)
    flags = [model, "--num-replicas", 2, "--device", "cpu", "--dtype", "float32", "--speculative-algorithm", "NONE"]
    flags += ["--cpu-threads", 1, "--port", server.port, "--ssl-certfile", certificate, "--ssl-keyfile", key]
    server.log, command = folder / "log", [sys.executable, "-m", "draftwood", "serve", *flags]
    with running(command, server.log, f"at {server.url}/v1") as server.process:
        yield server


def served_meanwhile(server, work):
    before = requests_by_replica(server)
    result = work()
    return result, sorted(count - before[name] for name, count in requests_by_replica(server).items())


def running_requests(server):
    return total(server.samples(), "running_requests")


def test_two_replicas_share_the_conversations_and_cache_nearly_as_much_as_one(server, model):
    with start(model) as engine, serving(engine) as alone:
        _, expected = converse(alone)
    (_, cached), served = served_meanwhile(server, lambda: converse(server))
    assert cached >= 0.9 * expected and served[0] >= sum(served) / 5


def test_a_chain_of_responses_stays_on_its_replica_and_any_replica_knows_it(server):
    def chain():
        answers = [server.client.responses.create(model="any", input="A long question. " * 8, max_output_tokens=16)]
        for _ in range(5):
            fields = {"input": "Go on.", "max_output_tokens": 16, "previous_response_id": answers[-1].id}
            answers.append(server.client.responses.create(model="any", **fields))
        return answers

    answers, served = served_meanwhile(server, chain)
    assert served == [0, 6] and all(each.usage.input_tokens_details.cached_tokens >= 128 for each in answers[1:])
    assert [server.client.responses.retrieve(each.id).output_text for each in answers] == [
        each.output_text for each in answers
    ]


def test_a_request_is_aborted_and_logged_by_its_callers_id_whichever_replica_has_it(server):
    for name in "first", "second", "third":
        stream = server.client.completions.create(
            **ENDLESS, prompt="secret", stream=True, extra_headers={"X-Request-Id": name}
        )
        assert stream.response.headers.get_list("x-request-id") == [name]
        assert server.json("/abort_request", {"rid": name}) == {"aborted": 1}
        with pytest.raises(openai.APIError, match="aborted"):
            list(stream)
    line = r"\d\d:\d\d:\d\d,\d+ INFO POST /v1/completions 400 id=(\w+) .* prompt_tokens=6 .* decode_ms="
    wait_until(lambda: sorted(re.findall(line, server.log.read_text())) == ["first", "second", "third"])
    assert "secret" not in server.log.read_text() and "\x1b[" not in server.log.read_text()
    wait_until(lambda: total(server.samples(), "http_responses_total", route="/v1/completions", status="400") == 3)


def test_the_callers_of_a_killed_replica_get_an_error_to_retry_and_the_conversation_goes_on(server):
    earlier = server.client.responses.create(model="any", input="Hello", max_output_tokens=16)
    chat = {**ENDLESS, "messages": user("A long question. " * 20)}
    with ThreadPoolExecutor() as clients:
        whole = clients.submit(server.client.chat.completions.create, **chat)
        wait_until(lambda: running_requests(server) == 1)
        stream = server.client.chat.completions.create(**chat, stream=True)
        (busy,) = [s.labels["engine"] for s in server.samples() if s.name.endswith("running_requests") and s.value == 2]
        for process in psutil.Process(server.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                logs = [file.path for file in process.open_files() if "replica_" in file.path]
                if any(busy.rpartition("/")[2] in path for path in logs) and "ServeReplica" in process.cmdline()[0]:
                    process.kill()
        with pytest.raises(openai.APIError, match="try again") as cut:
            list(stream)
        assert cut.value.type == "server_error" and whole.exception(60).status_code == 503
    for _ in range(4):
        later = server.client.responses.create(
            model="any", input="Hi", previous_response_id=earlier.id, max_output_tokens=16
        )
        assert later.usage.input_tokens > earlier.usage.input_tokens


def test_sigterm_to_every_process_drains_the_running_requests(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    with ThreadPoolExecutor() as clients:
        answer = clients.submit(server.client.completions.create, **ENDLESS | {"max_tokens": 3000}, prompt="a")
        wait_until(lambda: running_requests(server) == 1)
        signal_all([*family, server.process], signal.SIGTERM)
        assert not answer.done() and answer.result(120).usage.completion_tokens == 3000
    assert server.process.wait(120) == 0
    assert not [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
