"""The package works away from its checkout. Its dependencies are borrowed from this environment."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from draftwood.kernels.cpu import library

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_generates(origin, tiny_chat, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "draftwood", source / "draftwood")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)  # By way of the source archive.
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in ["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]:
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"

    venv, environment = tmp_path / "venv", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-deps",
        requirement,
        env=environment,
    )
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "env": environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    assert run(venv / "bin/python", "-c", "import draftwood; print(draftwood.__file__)", **elsewhere).stdout.startswith(
        str(venv)
    )
    flags = ["--model", tiny_chat, "--max-tokens", 20, "--seed", 3, "--device", "cpu"]
    done = run(venv / "bin/draftwood", "generate", "Hi", *flags, **elsewhere)
    assert done.stdout.strip() and "accept length" in done.stderr
    assert len(list(packages.glob("draftwood/drafters/bundled/*/model.safetensors"))) == 2
    assert bool(list((tmp_path / "cache").glob("draftwood/*.so"))) == bool(library.supported_targets())
