"""What the Makefile installs, and that the package works away from its checkout."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from draftwood.kernels.cpu import library

ROOT = Path(__file__).parents[1]
(VLLM,) = map(
    Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
)
VLLM_MINORS = [f"0.{n}" for n in range(100) if f"0.{n}.0" in VLLM.specifier or f"0.{n}.99" in VLLM.specifier]

# What nvidia-smi does.
GPU = "echo 'GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)'"
NO_GPU = {
    "no device": "echo 'No devices found.'",
    "no driver": "echo 'NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.'; exit 9",
    "no program": "exit 127",
}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def make(tmp_path):
    """What make would run, with `tmp_path` as the virtual environment and this script as nvidia-smi."""

    def dry_run(target, script):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        # The make that started the tests would pass on its flags and variables.
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        command = ["make", "--dry-run", target, f"VENV={tmp_path}"]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return dry_run


def installs(done):
    """The arguments of each `pip install` that resolves dependencies."""
    assert done.returncode == 0, done.stderr
    return [shlex.split(line) for line in re.findall(r"pip install (.*)", done.stdout) if "--no-deps" not in line]


def finish(done):
    """Leave the files by which make knows that it has installed."""
    for stamp in re.findall(r"^touch (.*)", done.stdout, re.MULTILINE):
        Path(stamp).touch()


@pytest.mark.parametrize("script", NO_GPU.values(), ids=NO_GPU)
def test_without_a_gpu_torch_is_pinned_and_the_gpu_tests_fail_before_installing(make, script):
    pinned = ["--constraint", "constraints.txt", "--editable"]
    assert installs(make("demo", script)) == [[*pinned, "."]]
    assert installs(make("test", script)) == [[*pinned, "."], [*pinned, ".[dev]"]]
    for target in "test-gpu", "bench-gpu":
        done = make(target, script)
        assert done.returncode and not done.stdout and f"make {target} needs an NVIDIA GPU" in done.stderr


def test_the_gpu_benchmark_installs_only_if_no_python_can_import_it(make, tmp_path):
    for status, expected in (1, [["--editable", ".[cuda]"]]), (0, []):
        (python := tmp_path / "python3").write_text(f"#!/bin/sh\nexit {status}\n")
        python.chmod(0o755)
        assert installs(done := make("bench-gpu", GPU)) == expected
        assert f"\t{tmp_path / 'bin/python' if status else 'python3'} -m benchmarks.gpu_rank" in done.stdout


@pytest.mark.parametrize("was_installed_without", [False, True])
def test_with_a_gpu_every_install_has_the_cuda_extra_and_no_pin(make, was_installed_without):
    if was_installed_without:
        finish(make("test", NO_GPU["no driver"]))
        assert not installs(make("test", NO_GPU["no driver"]))
    assert installs(make("demo", GPU)) == [["--editable", ".[cuda]"]]
    for target in "lint", "test", "test-gpu":
        done = make(target, GPU)
        assert installs(done) == [["--editable", ".[cuda]"], ["--editable", ".[cuda,dev]"]]
    assert done.stdout.endswith("/bin/python -m tests.gpu\n")
    finish(done)
    assert not installs(make("demo", GPU)) and not installs(make("test-gpu", GPU))


def test_torch_is_not_replaced_beneath_vllm_while_the_driver_is_down(make, tmp_path):
    finish(make("demo", GPU))
    (tmp_path / "lib/python3.11/site-packages/vllm").mkdir(parents=True)
    assert installs(make("test", NO_GPU["no driver"])) == [["--editable", ".[cuda,dev]"]]
    assert make("test-gpu", NO_GPU["no driver"]).returncode


@pytest.mark.download
@pytest.mark.parametrize("minor", VLLM_MINORS)
@pytest.mark.parametrize("target", ["demo", "test-gpu"])
def test_what_a_gpu_machine_installs_resolves(make, target, minor):
    """From the packages' metadata. No wheel is fetched whole."""
    *options, editable, project = installs(make(target, GPU))[-1]
    assert editable == "--editable"
    options += [f"--extra={extra}" for extra in Requirement(project.replace(".", "draftwood")).extras]
    options += ["--constraint", "-", "--no-build", "--python-platform", "x86_64-manylinux_2_34"]
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", *options]
    assert f"\nvllm=={minor}." in run(*command, cwd=ROOT, input=f"vllm=={minor}.*").stdout


@pytest.mark.install
@pytest.mark.ray
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_generates(origin, tiny_chat, tmp_path):
    """Its dependencies are borrowed from this environment."""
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
