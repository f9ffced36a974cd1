import io
import os
import re
import subprocess
import sys

import pytest

from tests.support.engines import start, user


def test_generate_prints_the_answer_and_then_the_figures(draftwood, tiny_chat, monkeypatch):
    with start(tiny_chat, dtype="auto") as engine:
        expected = engine.chat(user("Hello"), max_tokens=40, seed=3).text + "\n"
    flags = ["--max-tokens", 40, "--seed", 3, "--speculative-draft-model-path", tiny_chat]
    flags += ["--speculative-fixed-budget"]  # The measured one follows the clock, and so would the colours.
    status, out, err = draftwood("generate", "Hello", *flags)
    assert (status, out) == (0, expected)
    assert float(re.search(r"tokens/s; accept length ([\d.]+)", err)[1]) > 1.5

    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    _, coloured, _ = draftwood("generate", "--show-drafts", *flags)
    assert "\033[32m" in coloured
    assert re.sub(r"\033\[(32|0)m", "", coloured) == expected


def test_a_constraint_may_come_from_a_file(draftwood, tmp_path):
    (tmp_path / "g.ebnf").write_text('root ::= "It is " ("day" | "night")', encoding="utf-16")
    flags = ["--ebnf", tmp_path / "g.ebnf", "--grammar-backend", "llguidance", "--show-drafts"]
    status, out, err = draftwood("generate", "Hello", *flags, "--speculative-fixed-budget")
    assert status == 0 and "\033[33m" in out and "of them forced" in err
    assert re.sub(r"\033\[\d+m", "", out) in ("It is day\n", "It is night\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--temperature", -1], "temperature must be a number from 0"),
        (["Hi", "--tp", "two"], "--tp must be a whole number above 0, not 'two'"),
        (["Hi", "--no-such-flag"], "not supported"),
        (["Hi", "--speculative-algorithm", "MEDUSA"], "one of auto, NONE"),
        (["Hi", "--model", "./absent"], "neither a folder"),
        (["Hi", "--input", "in.jsonl"], "both --input and --output"),
        (["x" * 300], "shorten the prompt"),
        ([""], "no prompt"),
        (["Hi", "--json-schema", '{"type": '], "not valid JSON"),
        (["Hi", "--json-schema", "absent.json"], "Cannot read --json-schema"),
        (["Hi", "--regex", "a", "--ebnf", "b"], "not allowed with"),
        (["Hi", "--regex", "a", "--grammar-backend", "none"], "takes no constraints"),
        (["Hi", "--reasoning-parser", "qwen3"], "needs the tokens <think>"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(draftwood, arguments, message):
    status, out, err = draftwood("generate", *arguments)
    (line,) = [line for line in err.splitlines() if not line.startswith("Loading")]
    assert (status, out) == (2, "")
    assert line.startswith("draftwood: ") and message in line


@pytest.mark.ray
def test_without_a_compiler_two_ranks_and_a_drafter_run_with_one_warning(tiny_chat, tmp_path):
    flags = ["--model", tiny_chat, "--speculative-draft-model-path", tiny_chat, "--tp", "2", "--device", "cpu"]
    done = subprocess.run(
        [sys.executable, "-m", "draftwood", "generate", "Hi", "--max-tokens", "20", "--seed", "3", *flags],
        env=os.environ | {"CC": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Using the slower reference kernels") == 1
    assert "accept length" in done.stderr


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\x1b[2J\\x9b\tok\n"), (False, "\x1b[2J\x9b\tok\n")])
def test_a_terminal_is_shown_control_characters_and_a_pipe_gets_them(draftwood, monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert draftwood("generate", "Hi", "--regex", r"\x1b\[2J\x9b\tok")[:2] == (0, shown)
