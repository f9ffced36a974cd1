import json
import os
import random
import string
from pathlib import Path

import pytest

from tests.support.engines import run_command, step_clock
from tests.support.models import oracles
from tests.support.models.checkpoints import FAMILIES, NEWER, byte_tokenizer, write_model, write_thinker
from tests.support.models.releases import write_release

# Ray's workers import the scripted drafters by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
os.environ.pop("RAY_ADDRESS", None)

COSTLY = {"ray", "triton", "download", "install", "slow"}
MARKS_OF_FIXTURES = {"ray_cluster": "ray", "distilled": "slow"}


def marks_of(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if {"cuda", "gpu"} & {*item.path.relative_to(Path(__file__).parent).parts}:
            item.add_marker("triton")
        for fixture in MARKS_OF_FIXTURES.keys() & item.fixturenames:
            item.add_marker(MARKS_OF_FIXTURES[fixture])
        if not marks_of(item) & COSTLY:
            item.add_marker("quick")


@pytest.hookimpl(wrapper=True)  # A fixture would come after those of wider scope.
def pytest_runtest_protocol(item):
    """A quick test fails if it starts Ray or asks the Hub without the mark that says so."""
    marks = marks_of(item)
    if "triton" in marks and os.environ.get("TRITON_INTERPRET"):
        from tests.support.triton_interpreter import mend

        mend()
    with pytest.MonkeyPatch.context() as patch:
        if "quick" in marks and "ray" not in marks:
            # Ray cannot make this folder, and says so. A variable also reaches the test's subprocesses.
            patch.setenv("RAY_TMPDIR", f"{os.devnull}/this-test-needs-pytest.mark.ray")
        if "quick" in marks and "download" not in marks:
            patch.setattr("huggingface_hub.model_info", refuse_download)
        return (yield)


def refuse_download(name, **_):
    pytest.fail(f"This test asks the Hub for {name}, so it needs pytest.mark.download.")


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return {family: write_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="session")
def releases(tmp_path_factory, families):
    """The newer families as they are published, with a tokenizer, and an MTP head where they can have one."""
    return {family: write_release(tmp_path_factory.mktemp(family), families[family], family) for family in NEWER}


@pytest.fixture(scope="session")
def tiny(families):
    """A Llama without a tokenizer or an end token."""
    return families["llama"]


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("draft"), blur=0.1)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    """The same Llama with a tokenizer of bytes and a chat template."""
    return write_model(tmp_path_factory.mktemp("chat"), tokenizer=True)


@pytest.fixture(scope="session")
def byte_tokenizer_path(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="session")
def random_drafters(tmp_path_factory):
    return {name: oracles.write_random_drafter(tmp_path_factory.mktemp(name), name) for name in ("EAGLE3", "DDTREE")}


@pytest.fixture(scope="session")
def prompt_file(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    texts = ["".join(rng.choices(string.printable, k=rng.randint(3, 40))) for _ in range(128)]
    path.write_text("".join(json.dumps({"turns": [text], "id": 0}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def distilled(tmp_path_factory, tiny_chat, prompt_file):
    """Drafters for `tiny_chat`, by algorithm. EAGLE-3's vocabulary is reduced."""
    folder = tmp_path_factory.mktemp("distilled")
    flags = ["--model", tiny_chat, "--executor", "local", "--device", "cpu", "--dtype", "float32", "--max-tokens", 48]
    flags += ["--prompts", prompt_file, "--recordings", folder / "recordings", "--record-minutes", 5, "--minutes", 8]
    flags += ["--cpu-threads", 1]
    for algorithm, more in ("EAGLE3", ["--draft-vocab-size", 200]), ("DFLASH", []), ("DSPARK", []):
        with step_clock():
            assert run_command("distill", "--algorithm", algorithm, "--output", folder / algorithm, *flags, *more) == 0
    return {algorithm: str(folder / algorithm) for algorithm in ("EAGLE3", "DFLASH", "DSPARK")}


@pytest.fixture(scope="module")
def ray_cluster():
    """One private cluster for a module's engines, which saves starting one for each."""
    from draftwood.cluster.ray_runtime.ray_cluster import connected

    with connected(None, gpus=0):
        yield


@pytest.fixture
def draftwood(tiny_chat, capsys):
    """Runs the command in this process, on the tiny model. Gives its status, output and errors."""

    def run(command, *arguments):
        status = run_command(command, "--model", tiny_chat, "--executor", "local", "--device", "cpu", *arguments)
        return status, *capsys.readouterr()

    return run
