"""One request in the log, in its response, in the metrics and in spans."""

import json
import logging
import queue
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import anthropic
import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.engines import start, user, wait_until
from tests.support.models.checkpoints import write_model
from tests.support.servers import ROOT, serving, total
from tests.support.targets import faulty

CHAT, PASS = "/v1/chat/completions", 0.01
ASK = {"model": "any", "messages": user("secret words"), "max_tokens": 6, "extra_body": {"ignore_eos": True}}
ENDLESS = {"prompt": "secret", "ignore_eos": True, "max_tokens": 4000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"), tokenizer=True, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(model):
    with (
        start(model, edit=faulty(pass_seconds=PASS), max_running_requests=1, chunked_prefill_size=16) as engine,
        serving(engine) as server,
    ):
        yield server


@pytest.fixture
def line_of(server, caplog):
    """The status and the facts of the one line that has these words."""
    caplog.set_level(logging.INFO, "draftwood")

    def find(words):
        wait_until(lambda: any(words in line for line in caplog.messages))
        (line,) = [line for line in caplog.messages if words in line]
        return int(line.split()[2]), dict(re.findall(r'(\w+)=("[^"]*"|\S+)', line))

    yield find
    assert not any("secret" in record.getMessage() for record in caplog.get_records("call"))


def test_the_log_has_the_callers_id_and_the_responses_counts_and_timings(server, line_of):
    began = time.monotonic()
    raw = server.client.chat.completions.with_raw_response.create(**ASK, extra_headers={"X-Request-Id": "job 7"})
    elapsed, answer, (status, facts) = 1000 * (time.monotonic() - began), raw.parse(), line_of('id="job 7"')
    assert (status, raw.headers["x-request-id"], facts["response_id"]) == (200, "job 7", answer.id)
    assert (int(facts["prompt_tokens"]), int(facts["completion_tokens"])) == (answer.usage.prompt_tokens, 6)
    assert {name: float(facts[name]) for name in ("queue_ms", "prefill_ms", "decode_ms")} == answer.timings
    assert answer.timings["prefill_ms"] >= 2000 * PASS and 0 < sum(answer.timings.values()) <= elapsed


def test_every_protocol_has_timings_whole_and_streamed(server):
    claude, asked = (
        anthropic.Anthropic(base_url=server.url, api_key="none"),
        {"model": "any", "input": "Hi", "max_output_tokens": 16},
    )
    generate = {"text": "a", "sampling_params": {"max_new_tokens": 2}}
    found = [
        server.json("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2})["timings"],
        list(server.client.chat.completions.create(**ASK, stream=True))[-1].timings,
        list(server.client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True}))[
            -1
        ].timings,
        server.client.responses.create(**asked).timings,
        list(server.client.responses.create(**asked, stream=True))[-1].response.timings,
        claude.messages.create(**ASK).timings,
        list(claude.messages.create(**ASK, stream=True))[-2].timings,
        server.json("/generate", generate)["timings"],
        server.events("/generate", generate)[-1]["timings"],
    ]
    assert all([*each] == ["queue_ms", "prefill_ms", "decode_ms"] and each["prefill_ms"] > 0 for each in found)


def test_a_caller_who_gave_up_is_logged_with_where_it_waited_and_an_urgent_one_preempts(server, line_of):
    with server.open("/v1/completions", ENDLESS | {"request_id": "running", "stream": True}):
        wait_until(lambda: server.stats()["running"] == 1)
        with server.open("/v1/completions", ENDLESS | {"request_id": "waiting"}):
            wait_until(lambda: server.stats()["queued"] == 1)
            time.sleep(0.2)
        status, facts = line_of("response_id=cmpl-waiting")
        assert (status, facts["prefill_ms"], facts["completion_tokens"]) == (499, "0.0", "0") and float(
            facts["queue_ms"]
        ) > 200
        assert server.json("/generate", {"text": "a", "priority": -1, "sampling_params": {"max_new_tokens": 2}})["text"]
    status, facts = line_of("response_id=cmpl-running")
    assert (status, facts["preemptions"]) == (499, "1") and int(facts["completion_tokens"]) > 0


@pytest.mark.parametrize(
    ("path", "body", "route", "status"),
    [
        (CHAT, {"messages": user("a"), "top_p": "secret"}, CHAT, 400),
        ("/v1/completions", {"prompt": "secret" * 900}, "/v1/completions", 400),
        ("/v1/secret", {}, "other", 404),
        ("/v1/responses/secret", None, "/v1/responses/{id}", 404),
    ],
)
def test_a_refusal_is_logged_and_counted(server, line_of, path, body, route, status):
    assert server.send(path, body)[0] == line_of(f" {route} {status} id=")[0] == status
    assert total(server.samples(), "http_responses_total", route=route, status=str(status)) == 1


def test_the_status_line_shows_a_long_prompts_progress(server, caplog):
    caplog.set_level(logging.INFO, "draftwood")
    with mock.patch("draftwood.cluster.observability.metrics.STATUS_SECONDS", 0.05):
        server.json("/v1/completions", {"prompt": "x" * 800, "max_tokens": 1})
    assert any(re.search(r" [1-9]\d*\.\d prompt tokens/s, 0.0 generated", line) for line in caplog.messages)


def test_the_dashboard_asks_only_for_metrics_that_exist(server):
    server.json("/v1/completions", {"prompt": "a", "max_tokens": 2})
    panels = json.loads((ROOT / "examples/deploy/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    asked = {f"draftwood_{name}" for name in re.findall(r"\$\{prefix}_(\w+)", queries)}
    assert len(asked) > 15 and asked <= {sample.name for sample in server.samples()}


@pytest.fixture(params=["grpc", "http/protobuf"])
def collector(request, monkeypatch):
    """Its address, and a queue of what it is sent."""
    exports = queue.Queue()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", request.param)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, export, _):
            exports.put(export)
            return trace_service_pb2.ExportTraceServiceResponse()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.put(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    if request.param == "grpc":
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(
            Collector(), service := grpc.server(ThreadPoolExecutor(1))
        )
        port = service.add_insecure_port("127.0.0.1:0")
        service.start()
        yield f"http://127.0.0.1:{port}", exports
        service.stop(0)
    else:
        with HTTPServer(("127.0.0.1", 0), Handler) as service:
            threading.Thread(target=service.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{service.server_port}/v1/traces", exports
            service.shutdown()


def test_spans_join_the_callers_trace_and_hold_no_text(model, collector):
    (url, exports), trace, parent, spans = collector, "ab" * 16, "cd" * 8, {}
    with start(model, otlp_traces_endpoint=url) as engine, serving(engine) as server:
        answer = server.client.chat.completions.create(**ASK, extra_headers={"traceparent": f"00-{trace}-{parent}-01"})
        while len(spans) < 4:
            spans |= {span.name: span for span in exports.get(timeout=30).resource_spans[0].scope_spans[0].spans}
    whole = spans.pop(f"POST {CHAT}")
    facts = {each.key: each.value.int_value or each.value.string_value for each in whole.attributes}
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (trace, parent) and "secret" not in str(whole)
    assert (facts["gen_ai.response.id"], facts["gen_ai.usage.output_tokens"]) == (answer.id, 6)
    assert {span.parent_span_id for span in spans.values()} == {whole.span_id}
    lengths = {
        f"{name}_ms": (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6 for name, span in spans.items()
    }
    assert lengths == pytest.approx(answer.timings, abs=0.5)
