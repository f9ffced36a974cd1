import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from draftwood import Speculation
from draftwood.core.requests.constraints import Constraint
from draftwood.launch.cli.bench.contenders import Timing, token_gaps
from draftwood.launch.cli.bench.measure import Level, Round, summarize, turns
from draftwood.launch.cli.bench.workload import judge, load_tasks


@pytest.fixture
def peer():
    """Streams three tokens on OpenAI's chat route, and keeps the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if self.path == "/v1/chat/completions" else 404)
            self.end_headers()
            chunks = [{"choices": [{"delta": {"content": text}}]} for text in ("", "a", "b", "c")]
            usage = {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}
            for data in [*map(json.dumps, chunks), json.dumps({"choices": [], "usage": usage}), "[DONE]"]:
                self.wfile.write(f"data: {data}\n\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_our_cases_and_a_peer_get_the_same_prompts(draftwood, tiny_chat, peer, tmp_path):
    url, requests = peer
    texts = ["one", "x" * 50, "two", "three"]
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"turns": [t, "?"], "category": t[0]}) for t in texts))
    status, out, err = draftwood(
        "bench",
        *["--prompts", tmp_path / "p.jsonl", "--max-prompt-chars", 50, "--every", 2, "--max-tokens", 12],
        *["--peer", f"other={url}/v1", "--peer-fields", '{"model": "m"}', "--concurrency", 1, 2, "--rounds", 2],
        *["--speculative-draft-model-path", tiny_chat, "--speculative-fixed-budget", "--output", tmp_path / "b.json"],
    )
    assert status == 0
    assert sorted(request["messages"][0]["content"] for request in requests[1:]) == ["one"] * 4 + ["three"] * 4
    assert all(
        (request["model"], request["max_tokens"], request["temperature"]) == ("m", 12, 0) for request in requests
    )
    results = {(r["contender"], r["concurrency"]): r for r in json.loads((tmp_path / "b.json").read_text())["results"]}
    assert set(results) == {(name, level) for name in ("other", "plain", "speculative") for level in (1, 2)}
    assert results["other", 1]["tokens"] == 6
    assert results["plain", 1]["tokens"] == results["speculative", 2]["tokens"]
    assert results["plain", 2]["accept_length"] == 1 < results["speculative", 2]["accept_length"]
    assert results["plain", 2]["cached_tokens"] == 0
    assert set(results["plain", 1]["categories"]) == {"o", "t"}
    assert "other answered parts of prompts from its cache" in err
    assert len(out.splitlines()) == 1 + 6 + 2 and "speculative, 2 at once: (" in out
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_arrival_rates_a_fixed_case_and_more_clients_than_prompts(draftwood, tiny_chat, tmp_path):
    status, out, _ = draftwood(
        "bench",
        *["--every", 4, "--max-tokens", 12, "--rounds", 1, "--concurrency", 5, "--request-rate", 50],
        *["--cases", "plain", "fixed", "--speculative-draft-model-path", tiny_chat, "--output", tmp_path / "b.json"],
    )
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert status == 0 and "fixed, 50 a second: (" in out
    assert [(r["concurrency"], r["request_rate"], r["tokens"]) for r in results[1::2]] == [
        (5, None, 60),
        (None, 50, 24),
    ]
    assert [result["accept_length"] > 2 for result in results] == [False, True] * 2
    assert draftwood("bench", "--request-rate", 0)[0] == 2


def test_a_wrong_peer_is_found_before_any_weights_load(draftwood, peer, tmp_path):
    status, _, err = draftwood("bench", "--peer", f"{peer[0]}/elsewhere", "--output", tmp_path / "b.json")
    assert status == 2 and "404" in err and "Loading" not in err


def test_figures_follow_their_definitions():
    parts = {"draft_seconds": 0.125, "verify_seconds": 0.75}

    def one_round(scale):
        timings = [
            Timing("a", 11, 0.5, 1 * scale, 0, Speculation(5, emitted=10), "yes"),
            Timing("b", 21, 0.7, 5 * scale, 0, Speculation(20, emitted=20), None),
        ]
        return Round(timings, 8 * scale, Counter(steps=25, tokens=30, seconds=1, pass_seconds=0.95, **parts))

    summary = summarize([one_round(9), one_round(1), one_round(0.5)], lambda text: True)
    assert (summary["usable"], summary["usable_per_second"]) == (1, 1 / 8)
    assert [summary[name] for name in ("decode_speed", "throughput", "accept_length", "overhead_ms")] == pytest.approx(
        [5, 4, 1.2, 2]
    )
    assert [summary[f"{part}_ms"] for part in ("draft", "verify", "other")] == [5, 30, 5]
    assert (summary["first_token_seconds"], summary["first_token_p99_seconds"]) == pytest.approx((0.6, 0.698))
    assert token_gaps([1, 2, 2, 2.0001, 2.0002, 5]) == (0.25, 0.25, 0.25, 0.25, 3)
    assert summary["categories"]["a"] == {"decode_speed": 10, "accept_length": 2}


def test_contenders_alternate():
    assert list(turns(["a", "b"], [1, 2], Level(1), 0)) == [("a", [1]), ("b", [1]), ("b", [2]), ("a", [2])]
    assert list(turns(["a", "b"], [1, 2], Level(4), 1)) == [("b", [1, 2]), ("a", [1, 2])]


def test_four_cases_share_a_cached_system_prompt_and_nothing_else(draftwood, peer, tmp_path):
    (tmp_path / "system.txt").write_text("s" * 49)  # 64 tokens with the template's, up to where the questions differ.
    status, out, _ = draftwood(
        "bench",
        *["--system", tmp_path / "system.txt", "--every", 4, "--max-tokens", 30, "--rounds", 2],
        *["--regex", "The answer is (yes|no)", "--grammar-backend", "llguidance", "--peer", peer[0]],
        *["--speculative-fixed-budget", "--output", tmp_path / "b.json"],  # Or the clock would decide.
    )
    results = {r["contender"]: r for r in json.loads((tmp_path / "b.json").read_text())["results"]}
    cases = [results[name] for name in ("plain", "constrained", "speculative", "both")]
    assert status == 0 and "Usable/s" in out
    assert [case["usable"] for case in cases] == [0, 2, 0, 2]
    assert [case["forced_tokens"] > 0 for case in cases] == [False, False, False, True]
    assert {one["cached_tokens"] for case in cases for one in case["rounds"]} == {2 * 64}
    assert all(request["regex"].startswith("The answer") for request in peer[1])


def test_a_repeated_prompt_drafts_nothing_from_its_earlier_answers(draftwood, tmp_path):
    flags = ["--every", 4, "--max-tokens", 30, "--temperature", 3, "--rounds", 3, "--cases", "plain", "fixed"]
    assert draftwood("bench", *flags, "--seed", 1, "--output", tmp_path / "b.json")[0] == 0
    _, fixed = json.loads((tmp_path / "b.json").read_text())["results"]
    (accept_length,) = {one["accept_length"] for one in fixed["rounds"]}
    assert accept_length < 1.5


def test_a_usable_handbook_answer_cites_sections_that_exist():
    folder = Path(__file__).parents[3] / "examples/handbook"
    is_usable = judge(Constraint("json_schema", (folder / "schema.json").read_text()))
    existing = set(re.findall(r"^(\d\.\d) ", (folder / "system.md").read_text(), re.MULTILINE))
    for section in (f"{chapter}.{number}" for chapter in range(10) for number in range(10)):
        reply = json.dumps({"policy": "Leave", "answer": "Yes.", "sections": [section]})
        assert is_usable(reply) == (section in existing)
        assert not is_usable(reply[:-1])
    assert len(load_tasks(folder / "questions.jsonl", None, 1)) >= 40
