import pytest
import torch

from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.cpu import library
from draftwood.kernels.cpu.kernels import CpuKernels

needs_tuned = pytest.mark.skipif(not library.supported_targets(), reason="needs x86-64 Linux with AVX2")


def choose():
    kernels = choose_kernels(torch.device("cpu"), torch.bfloat16, 2, "auto")
    return kernels, " ".join(kernels.fallbacks)


@needs_tuned
def test_the_widest_vectors_are_chosen():
    kernels, warning = choose()
    assert (kernels.name, warning) == (library.supported_targets()[0], "")


@needs_tuned
def test_a_kernel_that_disagrees_is_replaced(monkeypatch):
    monkeypatch.setattr(CpuKernels, "move", lambda *_: None)
    kernels, warning = choose()
    assert kernels.name == "reference"
    assert "disagrees with the reference in attention" in warning


@needs_tuned
@pytest.mark.parametrize(
    ("capability", "description", "expected"),
    [
        ("AVX512", "AuthenticAMD avx512_vnni avx512_bf16", "avx512-bf16"),
        ("AVX512", "GenuineIntel avx512_vnni avx512_bf16 avx_vnni", "avx512-vnni"),
        ("AVX512", "GenuineIntel", "avx512"),
        ("AVX2", "GenuineIntel avx_vnni", "avx2-vnni"),
        ("AVX2", "AuthenticAMD avx512_vnni avx512_bf16", "avx2"),
    ],
)
def test_each_processor_gets_its_fastest_build(capability, description, expected, monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: capability)
    flags = "fma avx2 f16c avx512f avx512dq avx512bw avx512vl"
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: f"{description} {flags}")
    assert library.supported_targets()[0] == expected


def test_another_processor_gets_the_reference(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    kernels, warning = choose()
    assert kernels.name == "reference"
    assert "x86-64" in warning


@needs_tuned
def test_the_avx512_build_compiles_on_any_x86_machine():
    assert library.load("avx512-bf16").mailbox_bytes() > 0
