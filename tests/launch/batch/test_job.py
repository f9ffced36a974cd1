import functools
import gc
import itertools
import json
import subprocess
import sys
import tracemalloc
from unittest import mock

import pytest
from openai.types.responses import Response

from draftwood.cluster import startup
from draftwood.cluster.step_loop import StepLoop
from draftwood.launch.batch import records
from tests.support.engines import start, user, wait_until
from tests.support.models.checkpoints import write_model
from tests.support.targets import faulty

FLAGS = ["--max-tokens", 12, "--seed", 1]


def chat_line(custom_id, text, **fields):
    body = {"model": "any", "messages": user(text), **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


LINES = [
    chat_line("long", "Größe 日本", max_tokens=40, ignore_eos=True),
    {"prompt": "Once"},
    chat_line("short", "b", max_tokens=1),
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


@pytest.fixture
def job(draftwood, tmp_path):
    def run(content, *flags):
        run.source.write_bytes(content if isinstance(content, bytes) else content.encode())
        status, _, run.errors = draftwood("generate", "--input", run.source, "--output", run.output, *FLAGS, *flags)
        return status

    run.source, run.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    run.command = draftwood
    run.rows = lambda: [json.loads(line) for line in run.output.read_bytes().splitlines()]
    run.answers = lambda: [row["response"]["body"]["choices"] for row in run.rows()]
    return run


def test_rows_are_in_input_order_and_in_openais_shape(job, tiny_chat):
    extra = [
        chat_line("scored", "c", n=2, logprobs=True, top_logprobs=2, max_completion_tokens=3, return_token_ids=True),
        {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": ["a", "b"], "logprobs": 1, "stream": False}},
    ]
    assert job(CLEAN + "\n" + "\n".join(map(json.dumps, extra)), "--served-model-name", "tiny") == 0
    rows = job.rows()
    assert [(row["custom_id"], row["error"], row["response"]["status_code"]) for row in rows] == [
        (custom_id, None, 200) for custom_id in ("long", "line-2", "short", "scored", 7)
    ]
    with start(tiny_chat, dtype="auto") as engine:
        chat = engine.chat(user("Größe 日本"), max_tokens=40, ignore_eos=True, seed=1)
        completion = engine.generate("Once", max_tokens=12, seed=1)
    long, once, _, scored, pair = (row["response"]["body"] for row in rows)
    assert (long["object"], long["model"]) == ("chat.completion", "tiny")
    assert long["choices"][0]["message"] == {"role": "assistant", "content": chat.text}
    assert (long["usage"]["prompt_tokens"], long["usage"]["completion_tokens"]) == (chat.prompt_tokens, 40)
    assert set(long["speculation"]) == {"steps", "drafted", "accepted", "forced", "accept_length"}
    assert (once["object"], once["choices"][0]["text"]) == ("text_completion", completion.text)
    assert [len(entry["top_logprobs"]) for entry in scored["choices"][1]["logprobs"]["content"]] == [2] * 3
    assert len(scored["choices"][1]["token_ids"]) == 3
    assert [choice["index"] for choice in pair["choices"]] == [0, 1]
    assert len(pair["choices"][1]["logprobs"]["token_logprobs"]) > 0


def test_each_row_has_ids_of_its_own_which_a_rerun_keeps(job):
    named = [chat_line(name, name, request_id="mine") for name in "xy"]
    content = CLEAN + "\n".join(map(json.dumps, named)) + "\n{oops\n{oops"
    assert job(content) == 1
    rows = job.rows()
    assert len({row["id"] for row in rows}) == 7 and all(row["id"].startswith("batch_req_") for row in rows)
    request_ids = [row["response"]["request_id"] for row in rows]
    assert request_ids[3:5] == ["mine"] * 2 and len({*request_ids}) == 6
    assert job(content) == 1 and job.rows()[:5] == rows[:5]
    assert job(content.replace('"content": "x"', '"content": "z"')) == 2


def test_responses_lines_give_the_answers_of_chat_lines_and_resume(job):
    lines = [
        chat_line("chat", "Größe", max_tokens=5),
        {"custom_id": "full", "url": "/v1/responses", "body": {"input": "Größe", "max_output_tokens": 5}},
        {"input": user("Größe")},
        {"input": "a", "previous_response_id": "resp_1"},
        {"input": "a" * 300},
    ]
    content = "\n".join(map(json.dumps, lines))
    assert job(content) == 1
    chat, full, bare, chained, long = (row["response"]["body"] for row in job.rows())
    assert Response.model_validate(full).output_text == chat["choices"][0]["message"]["content"]
    assert (full["usage"]["output_tokens"], bare["usage"]["output_tokens"], full["store"]) == (5, 12, False)
    assert (chained["error"]["param"], long["error"]["param"]) == ("previous_response_id", "input")
    assert job(content) == 1 and "3 kept" in job.errors and job.rows()[1]["response"]["body"] == full
    assert job(content.replace('"max_output_tokens": 5', '"max_output_tokens": 6')) == 2


def test_a_bad_line_gets_an_error_row_and_stops_nothing(job):
    bad = {
        json.dumps(chat_line("streamed", "a", stream=True)): ("streamed", "cannot stream"),
        json.dumps(chat_line("url", "a") | {"url": "/v1/nothing"}): ("url", "/v1/nothing"),
        json.dumps(chat_line("cut", "a"))[:-9]: ("cut", "not valid JSON"),
        json.dumps(chat_line("hot", "a", temperature=-1)): ("hot", "temperature"),
        json.dumps(chat_line("schema", "a", response_format={"type": "yaml"})): ("schema", "response_format"),
        json.dumps(chat_line("big", "a" * 300)): ("big", "context length is 256"),
        json.dumps(chat_line("long", "a")): ("long", "Line 1 has the same custom_id"),
        json.dumps(chat_line("beside", "a") | {"seed": 1}): ("beside", "beside body"),
        '{"prompt": "a", "messages": []}': ("line-12", "cannot also have messages"),
        '{"prompt": "a", "seed": 1, "seed": 2}': ("line-13", "two values"),
        '{"prompt": "caf\udce9"}': ("line-14", "UTF-8"),
        '"text"': ("line-15", "not a JSON object"),
        "{}": ("line-16", "lacks messages or prompt"),
        '{"prompt": "a", "top_p": NaN}': ("line-17", "top_p must be a number"),
    }
    content = (CLEAN + "\n".join(bad) + '\n{"prompt": "end"}').encode(errors="surrogateescape")
    for _ in range(2):  # A rerun knows its own error rows.
        assert job(content) == 1
        rows = job.rows()
        assert [row["error"] for row in rows[:3] + rows[-1:]] == [None] * 4
        for number, (row, (custom_id, cause)) in enumerate(zip(rows[3:-1], bad.values(), strict=True), 4):
            assert (row["custom_id"], row["response"]["status_code"]) == (custom_id, 400)
            assert row["error"]["message"].startswith(f"Line {number}: ") and cause in row["error"]["message"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(": 40", ": 40.0").encode(),
        CLEAN.replace("\n", "\n \n").strip().encode(),
        json.dumps(LINES, indent=2).encode(),
        "\n".join(json.dumps(line, indent=2) for line in LINES).encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "floats", "blank-lines", "array", "objects"],
)
def test_files_as_people_save_them(job, content):
    assert job(CLEAN) == 0
    expected = job.answers()
    assert job(content, "--overwrite") == 0
    assert job.answers() == expected


def test_a_rerun_keeps_the_finished_rows_and_redoes_a_torn_one(job):
    job(CLEAN)
    expected, (first, _, last) = job.answers(), job.output.read_bytes().splitlines(keepends=True)
    marked = last.replace(b'"created": ', b'"kept": true, "created": ')
    job.output.write_bytes(marked + first[:50])
    assert job(CLEAN) == 0
    assert job.answers() == expected
    assert job.output.read_bytes().endswith(marked)
    assert "1 kept from an earlier run" in job.errors


def test_a_rerun_after_mending_a_line_keeps_the_good_rows(job):
    assert job(CLEAN + "{oops") == 1
    job.output.write_bytes(job.output.read_bytes().strip())
    assert job(CLEAN + '{"custom_id": "mended", "prompt": "a"}') == 0
    assert [row["custom_id"] for row in job.rows()] == ["long", "line-2", "short", "mended"]
    assert "3 kept" in job.errors


def test_another_inputs_output_is_never_overwritten_unasked(job):
    job(CLEAN)
    results = job.output.read_bytes()
    for existing, content, flags in [
        (results, CLEAN.replace("Once", "Twice"), []),
        (results, CLEAN, ["--temperature", 0.5]),
        (b"my notes", CLEAN, []),
        (results.splitlines()[0], '{"prompt": "other"}', []),
        (CLEAN.splitlines()[0].encode(), CLEAN, []),
        (results, CLEAN, ["--overwrite", "--context-length", 9999]),
    ]:
        job.output.write_bytes(existing)
        assert job(content, *flags) == 2
        assert job.output.read_bytes() == existing
    assert job('{"prompt": "new"}', "--overwrite") == 0
    assert len(job.rows()) == 1


def test_a_slip_in_an_array_is_one_message_with_its_line(job):
    assert job("[\n" + json.dumps(LINES[0]) + ",\n" + json.dumps(LINES[1]) + "\n" + json.dumps(LINES[2]) + "]") == 2
    assert "line 4: It is not valid JSON in UTF-8 (Unexpected symbol" in job.errors


def test_unusable_files_are_refused(job, draftwood, tmp_path):
    assert job("\n") == 2 and "no requests" in job.errors
    job.source.write_text(CLEAN)
    for source, output, message in [
        (tmp_path / "absent", job.output, "Cannot read"),
        (tmp_path, job.output, "Cannot read"),
        (job.source, job.source, "the same file"),
        (job.source, tmp_path, "Cannot write"),
    ]:
        status, _, errors = draftwood("generate", "--input", source, "--output", output, "--overwrite")
        assert status == 2 and message in errors
    assert job.source.read_text() == CLEAN


@pytest.mark.slow
def test_after_kill_9_a_rerun_loses_and_doubles_nothing(job, tiny_chat):
    content = "".join(json.dumps(chat_line(number, str(number))) + "\n" for number in range(400))
    assert job(content) == 0
    expected = job.answers()
    job.output.unlink()
    flags = ["--model", tiny_chat, "--executor", "local", "--device", "cpu", "--max-running-requests", 1, *FLAGS]
    command = [sys.executable, "-m", "draftwood", "generate", "--input", job.source, "--output", job.output, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: job.output.exists() and job.output.read_bytes().count(b"\n") > 10)
        finally:
            process.kill()
    assert 10 < (kept := job.output.read_bytes().count(b"\n")) < 400
    assert job(content) == 0 and f"{kept} kept" in job.errors
    assert job.answers() == expected and [row["custom_id"] for row in job.rows()] == list(range(400))


def test_after_a_lost_controller_a_rerun_goes_on(job):
    content = "".join(json.dumps(chat_line(number, str(number))) + "\n" for number in range(40))
    assert job(content) == 0
    expected, report, steps = job.answers(), StepLoop._report, itertools.count()
    with mock.patch.object(StepLoop, "_report", lambda *call: report(*call) if next(steps) < 60 else 1 / 0):
        assert job(content, "--overwrite", "--max-running-requests", 2) == 1 and "controller failed" in job.errors
    assert 0 < (kept := len(job.rows())) < 40
    assert job(content) == 0 and f"{kept} kept" in job.errors and job.answers() == expected


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_no_row(job, tiny_chat, tmp_path):
    content = "".join(json.dumps(chat_line(number, str(number))) + "\n" for number in range(60))
    assert job(content) == 0
    expected, disk = job.answers(), tmp_path / "disk"
    disk.mkdir()
    script = (
        f'mount -t tmpfs -o size=12k none {disk} || exit 77; "$@"; status=$?; cp {disk}/o {job.output}; exit $status'
    )
    flags = ["--model", tiny_chat, "--executor", "local", "--device", "cpu", "--input", job.source, *FLAGS]
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", sys.executable, "-m", "draftwood"]
    done = subprocess.run(
        map(str, [*command, "generate", *flags, "--output", disk / "o"]), capture_output=True, text=True
    )
    if done.returncode == 77 or done.stderr.startswith("unshare"):
        pytest.skip("needs mount namespaces")
    assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr
    assert 0 < (kept := job.output.read_bytes().count(b"\n")) < 60
    assert job(content) == 0 and f"{kept} kept" in job.errors and job.answers() == expected


def test_a_request_that_the_engine_fails_gets_an_error_row_which_a_rerun_redoes(job):
    content = "".join(json.dumps({"prompt": [token]}) + "\n" for token in (1, 257, 2))
    with mock.patch.object(
        startup, "resolve", lambda *call, resolve=startup.resolve: faulty(nan_token=257)(resolve(*call))
    ):
        assert job(content, "--temperature", 0, "--max-tokens", 2) == 1
    assert [row["response"]["status_code"] for row in job.rows()] == [200, 500, 200]
    assert job(content, "--temperature", 0, "--max-tokens", 2) == 0 and "2 kept" in job.errors


@pytest.mark.parametrize("layout", ["{}", "[{}]"], ids=["lines", "array"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(job, layout, monkeypatch, request):
    monkeypatch.setattr(records, "_CHUNK", 1000)
    lines = (json.dumps({"custom_id": f"{number:0200}", "stream": True, "prompt": "a"}) for number in range(6000))
    assert job(CLEAN) == 0  # For the imports.
    job.source.write_text(layout.format(("," if "[" in layout else "\n").join(lines)))
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)  # Or garbage would pass for growth.
    for _ in range(2):  # One of Python's own tables may happen to double in a run.
        tracemalloc.start()
        try:
            status, _, _ = job.command("generate", "--input", job.source, "--output", job.output, "--overwrite")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        if peak < job.source.stat().st_size:
            break
    assert (status, len(job.rows())) == (1, 6000) and peak < job.source.stat().st_size


@pytest.mark.parametrize("change", ["dummy", "weights", "template", "dtype", "order"])
def test_rows_made_under_other_settings_are_not_kept_and_not_lost(job, tmp_path, change):
    def line(names):
        return json.dumps({"prompt": "a", "json_schema": {"properties": dict.fromkeys(names, True)}})

    own = ["--model", write_model(tmp_path / "model", tokenizer=True)]
    (tmp_path / "template.jinja").write_text("{{ messages[0].content }}")
    assert job(line("ab"), *own) == 0
    before = job.output.read_bytes()
    if change == "weights":
        write_model(tmp_path / "model", tokenizer=True, seed=5)
    flags = {"dummy": ["--load-format", "dummy"], "template": ["--chat-template", tmp_path / "template.jinja"]}
    flags["dtype"] = ["--dtype", "float32"]
    assert job(line("ba" if change == "order" else "ab"), *own, *flags.get(change, [])) == 2
    assert "--overwrite" in job.errors and job.output.read_bytes() == before


def test_only_the_rows_that_another_context_cut_short_are_redone(job):
    lines = "\n".join(json.dumps({"prompt": "a", "max_tokens": limit, "ignore_eos": True}) for limit in (4, 60))
    assert job(lines, "--context-length", 32) == 0
    assert job(lines, "--speculative-algorithm", "NONE") == 0 and "1 kept" in job.errors
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in job.rows()] == [4, 60]
