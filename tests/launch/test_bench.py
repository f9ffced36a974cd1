import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from draftwood import Speculation
from draftwood.launch.bench.contenders import Timing
from draftwood.launch.bench.measure import Round, summarize, turns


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
    assert len(out.splitlines()) == 7
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_peer_is_found_before_any_weights_load(draftwood, peer, tmp_path):
    status, _, err = draftwood("bench", "--peer", f"{peer[0]}/elsewhere", "--output", tmp_path / "b.json")
    assert status == 2 and "404" in err and "Loading" not in err


def test_figures_follow_their_definitions():
    def one_round(scale):
        timings = [
            Timing("a", 11, 0.5, 1 * scale, 0, Speculation(5, emitted=10)),
            Timing("b", 21, 0.7, 5 * scale, 0, Speculation(20, emitted=20)),
        ]
        return Round(timings, seconds=8 * scale, steps=25, overhead_seconds=0.05)

    summary = summarize([one_round(9), one_round(1), one_round(0.5)])
    assert [summary[name] for name in ("decode_speed", "throughput", "accept_length", "overhead_ms")] == [5, 4, 1.2, 2]
    assert summary["categories"]["a"] == {"decode_speed": 10, "accept_length": 2}


def test_contenders_alternate():
    assert list(turns(["a", "b"], [1, 2], 1, 0)) == [("a", [1]), ("b", [1]), ("b", [2]), ("a", [2])]
    assert list(turns(["a", "b"], [1, 2], 4, 1)) == [("b", [1, 2]), ("a", [1, 2])]
