"""What happens when Triton, one of its kernels, the driver or vLLM does not work."""

import inspect
import sys
import types
from dataclasses import replace

import pytest
import torch

from draftwood import ConfigError
from draftwood.kernels import check, driver
from draftwood.kernels.choose import choose_kernels
from draftwood.kernels.cuda import dense, launching, toolchain
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.guard import _RANDOMIZED, OPERATIONS, Guard
from draftwood.kernels.interface import Experts, Filters, Kernels, Penalties
from draftwood.kernels.layout import RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.registry import ModelSpec
from tests.support.engines import processes_of, start
from tests.support.launches import DEVICE
from tests.support.models.checkpoints import oracle_greedy
from tests.support.models.quantized import by_definition, write_quantized

SETTINGS = {"device": DEVICE.type, "kernel_backend": "triton", "max_running_requests": 1, "max_total_tokens": 32}


def refuse(*_, **__):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(("missing", "remedy"), [("CC", "install gcc"), ("Python.h", r"install python3\.\d+-dev")])
@pytest.mark.quick
def test_without_a_toolchain_it_fails_before_it_loads(tiny, tmp_path, monkeypatch, missing, remedy):
    monkeypatch.setattr(launching, "_run", refuse)
    monkeypatch.setenv("CC", "no-such-compiler" if missing == "CC" else sys.executable)
    monkeypatch.setattr(toolchain, "sysconfig", types.SimpleNamespace(get_path=lambda _: tmp_path))
    monkeypatch.setattr(ModelSpec, "load", lambda *_: pytest.fail("It loaded the model."))
    with pytest.raises(ConfigError, match=f"{remedy}.*Failed to find C compiler.*--kernel-backend reference"):
        start(tiny, **SETTINGS)


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_dense_quantized_layer_that_fails_is_replaced_alone_and_reported(tmp_path, monkeypatch, fault):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    (model, meant), project = write_quantized(tmp_path, "fp8", by_definition, **sizes), dense.project

    def faulty(out, x, stack, *rest, **keywords):
        result = project(out, x, stack, *rest, **keywords)
        if stack.coding is Coding.FP8 and stack.columns == 96:
            refuse() if fault == "raises" else result.mul_(1.1)
        return result

    monkeypatch.setattr(dense, "project", faulty)
    with start(model, **SETTINGS, chunked_prefill_size=4) as engine:
        result = engine.generate([5, 9, 200], max_tokens=4, temperature=0)
        (fallback,) = processes_of(engine.stats())[0]["fallbacks"]
    assert result.token_ids == oracle_greedy(meant, [5, 9, 200], 4)
    cause = "RuntimeError: Failed to find C compiler." if fault == "raises" else "it is off by 0."
    assert fallback.startswith(f"Triton's linear on FP8 64 x 96 runs as plain torch: {cause}")


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.quick
def test_a_failing_fp8_cache_costs_the_graphs_only_where_it_is_used(monkeypatch, cache_dtype):
    def run(kernel, grid, arguments, constants, run=launching._run):
        is_fp8 = any(getattr(each, "dtype", None) is torch.float8_e4m3fn for each in arguments)
        refuse() if is_fp8 else run(kernel, grid, arguments, constants)

    monkeypatch.setattr(launching, "_run", run)
    kernels = choose_kernels(DEVICE, torch.float32, 1, "triton", graphs=True)
    kernels.cache_dtype = cache_dtype
    qkv, rotary = torch.ones(2, 48, device=DEVICE), torch.ones(2, 16, device=DEVICE)
    batch = build_batch([RowInput([0], 0, [0, 0])], [], DEVICE)
    with Guard(kernels):
        found = kernels.attend(qkv, kernels.new_cache(1, 1, 16), batch, rotary, None)
    torch.testing.assert_close(found, torch.ones(2, 16, device=DEVICE))
    assert kernels.captures == (not kernels.fallbacks) == (cache_dtype is torch.float32)
    assert vars(kernels).keys() & {"attend", "linear"} == (set() if kernels.captures else {"attend"})


def fallbacks_of(operation, spoil, arguments):
    """Of a back end that is the reference, but for what `spoil` does to one call."""
    kernels = ReferenceKernels(DEVICE, torch.bfloat16)
    kernels.compiles_by_shape, kernels.activation_dtype, own = True, torch.bfloat16, getattr(kernels, operation)
    setattr(kernels, operation, lambda *values: spoil(own, *values))
    with Guard(kernels):
        getattr(kernels, operation)(*arguments(check.Inputs(ReferenceKernels(DEVICE, torch.float32))))
    return len(kernels.fallbacks)


@pytest.mark.quick
def test_neither_a_residual_nor_a_bias_hides_a_fault():
    def experts(given):
        small = Experts(*(Stack.plain(given.exact(4, 32, 32) / 100) for _ in range(3)))
        return given.exact(2, 32), small, given.ints(0, 1, 2, 3).view(2, 2), given.exact(2, 2), given.exact(2, 32)

    def penalties(given):
        tables = Penalties(
            given.ints(*[0] * 9)[None], given.tensor(1e4, *[0] * 8)[None], given.tensor(1, 1, 0, 0)[None]
        )
        return given.exact(1, 8), tables, given.ints(0), given.ints(8)[None], given.ints(0)

    assert not fallbacks_of("mix_experts", lambda own, *values: own(*values), experts)
    assert fallbacks_of("mix_experts", lambda own, *values: values[-1], experts)
    assert fallbacks_of("mix_experts", lambda own, *values: own(*values[:-1]), experts)
    assert not fallbacks_of("penalize", lambda own, *values: own(*values), penalties)
    assert fallbacks_of("penalize", lambda own, logits, *rest: own(logits.zero_(), *rest), penalties)


@pytest.mark.parametrize(("top_k", "fails"), [(5, False), (6, False), (7, True)])
@pytest.mark.quick
def test_a_filters_edge_may_move_by_one_token(top_k, fails):
    def arguments(given):
        return given.exact(1, 40), Filters(given.tensor(1), given.ints(5), given.tensor(1), given.tensor(0))

    def spoil(own, logits, filters):
        return own(logits, replace(filters, top_k=filters.top_k * 0 + top_k))

    assert fallbacks_of("truncate", spoil, arguments) == fails


@pytest.fixture
def sm120(monkeypatch):
    """With a vLLM that cannot be imported."""
    monkeypatch.setattr(driver, "is_sm120", lambda _: True)
    monkeypatch.setattr(driver, "cuda_version", lambda: (13, 2))
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__spec__=object()))
    monkeypatch.setattr("draftwood.kernels.cuda.kernels.import_flash_attention", refuse)
    return TritonKernels(DEVICE, torch.float32)


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_on_sm120_marlin_is_tried_only_when_asked_for(sm120, is_asked_for):
    sm120.borrow_from_vllm(trusts_marlin=is_asked_for)
    assert sm120.experts.tries_marlin == is_asked_for
    assert sm120.fallbacks == ["vLLM's flash-attention cannot be imported: Failed to find C compiler."]


def test_a_driver_too_old_for_vllms_kernels_is_named(sm120, monkeypatch):
    monkeypatch.setattr(driver, "cuda_version", lambda: (13, 0))
    sm120.borrow_from_vllm(trusts_marlin=True)
    assert not sm120.experts.tries_marlin and "supports CUDA 13.0" in sm120.fallbacks[0]


def test_every_argument_that_it_randomizes_has_that_name():
    names = {name for operation in OPERATIONS for name in inspect.signature(getattr(Kernels, operation)).parameters}
    assert not {*_RANDOMIZED} - names
