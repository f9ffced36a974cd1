"""A GPU made of host memory and Triton's interpreter, which refuses what a real one refuses.

In an engine's workers, a tensor is on the device if its storage is marked so. A graph records its operations with the
tensors and the numbers that they had, and replays those alone.
"""

import contextlib
import functools
import inspect
import threading
import time
import types
import weakref
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from draftwood.cluster.executor import local
from draftwood.kernels.cuda import autotune, launching

GPU, TOTAL_BYTES = torch.device("cuda", 0), 16 << 30
RUNS_KERNELS = True  # A test that takes their place says otherwise.

WAITS = Counter()  # By thread: how often the host has waited for the device.

_aten = torch.ops.aten
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}


class DeviceError(RuntimeError):
    pass


class _State(threading.local):
    recording = None  # This thread's list of operations, during a capture.


class _Memory:
    held = peak = 0

    def change(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


_state, _memory, _captures = _State(), _Memory(), []


def _is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_simulated")


def _place(tensor):
    if not _is_on_gpu(tensor) and not tensor.is_meta:
        storage = tensor.untyped_storage()
        storage.is_simulated = True
        _memory.change(storage.nbytes())
        weakref.finalize(storage, _memory.change, -storage.nbytes())
    return tensor


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _outside_graphs(what):
    if _state.recording is not None:
        raise DeviceError(f"{what} inside a graph's region")


def _wait(what):
    _outside_graphs(what)
    WAITS[threading.get_ident()] += 1


class _Event:
    """It seems not to have passed when it is first asked, so that steps are launched ahead."""

    def __init__(self, enable_timing):
        self._queries = 0

    def record(self):
        self._time = time.perf_counter()

    def query(self):
        self._queries += 1
        return self._queries > 1

    def synchronize(self):
        _wait("the host waits")

    def elapsed_time(self, later):
        return 1e3 * (later._time - self._time)


@contextlib.contextmanager
def _on_the_host():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _Naming(TorchFunctionMode):
    """What Python sees: devices by name, and the calls that read memory without an operation."""

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), getattr(function, "__name__", "")
        is_on_gpu = bool(arguments) and isinstance(arguments[0], Tensor) and _is_on_gpu(arguments[0])
        if is_on_gpu and name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        elif is_on_gpu and name in ("numpy", "__array__"):
            raise DeviceError("a device's tensor is read as a numpy array")
        elif is_on_gpu and name == "tolist":
            _wait("a tensor is read")
        elif name == "pin_memory":
            return arguments[0].clone()
        elif name in ("to", "cpu"):
            return self._move(function, arguments, keywords, is_on_gpu)
        elif keywords.get("device") is not None or (is_on_gpu and name == "new_tensor"):
            return self._make(function, arguments, keywords)
        return function(*arguments, **keywords)

    def _move(self, function, arguments, keywords, is_on_gpu):
        tensor, *rest = arguments
        if function.__name__ == "cpu":
            device, dtype = torch.device("cpu"), None
        elif rest and isinstance(rest[0], Tensor):
            device, dtype = GPU if _is_on_gpu(rest[0]) else rest[0].device, rest[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*rest, **{k: v for k, v in keywords.items() if k != "copy"})
        if device is None or (device.type != "cuda" and not is_on_gpu):
            return function(*arguments, **keywords)
        if is_on_gpu and device.type == "cuda":
            return tensor.to(dtype or tensor.dtype, copy=keywords.get("copy", False))
        (_outside_graphs if keywords.get("non_blocking") else _wait)(
            "a tensor is copied between the host and the device"
        )
        with _on_the_host():
            moved = tensor.to("cpu" if device.type == "cuda" else device, dtype, copy=True)
        return _place(moved) if device.type == "cuda" else moved

    def _make(self, function, arguments, keywords):
        if torch.device(keywords.get("device") or GPU).type != "cuda":
            with _on_the_host():
                return function(*arguments, **keywords)
        if function.__name__ in ("tensor", "as_tensor", "new_tensor"):
            _wait("a tensor is copied from the host")
        with _on_the_host():
            made = function(*arguments, **keywords | {"device": "cpu"}).clone()
        _record(functools.partial(function, *arguments, **keywords | {"device": "cpu"}), function.__name__, [made])
        return _place(made)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        keywords = keywords or {}
        given = _tensors([arguments, keywords])
        hosts = [tensor for tensor in given if not _is_on_gpu(tensor)]
        if len(hosts) == len(given):
            return function(*arguments, **keywords)
        is_copy, is_indexing = function.overloadpacket is _aten.copy_, function.overloadpacket in _INDEXING
        if strays := [
            tensor for tensor in hosts if tensor.ndim or (tensor is given[0] and function._schema.is_mutable)
        ]:
            indices = arguments[1] if is_indexing else ()
            if not is_copy and not all(any(tensor is index for index in indices) for tensor in strays):
                raise DeviceError(f"{function} mixes tensors of the host and of the device")
            is_queued = is_copy and arguments[2:] == (True,)
            (_outside_graphs if is_queued else _wait)(f"{function} copies between the host and the device")
        result = function(*arguments, **keywords)
        has_mask = is_indexing and any(index.dtype is torch.bool for index in _tensors(arguments[1]))
        if has_mask or not _tensors(result) or (torch.Tag.dynamic_output_shape in function.tags and not is_indexing):
            _wait(f"{function} reads a tensor")
        storages = [tensor.untyped_storage() for tensor in given]
        fresh = [each for each in _tensors(result) if not any(each.untyped_storage() is old for old in storages)]
        if fresh or function._schema.is_mutable:
            _record(functools.partial(function, *arguments, **keywords), str(function), fresh)
        for tensor in fresh:
            _place(tensor)
        return result


def _record(call, name, results):
    if "empty" in name and (_state.recording is not None or not RUNS_KERNELS):
        with _on_the_host():  # No kernel will fill it, and the next operation may take it for indices.
            results[0].zero_()
    elif _state.recording is not None:
        _state.recording.append((call, results))


def binary_of(kernel, arguments, constants):
    """What Triton compiles another binary for: constants, types, alignments, and integers that are 1 or round."""
    names, exempt = inspect.signature(kernel.fn).parameters, kernel.kwargs["do_not_specialize"] or ()

    def kind(name, value):
        if isinstance(value, Tensor):
            return value.dtype, value.storage_offset() * value.itemsize % 16 == 0
        return (value == 1, value % 16 == 0) if type(value) is int and name not in exempt else type(value)

    return (
        kernel.__name__,
        *((name, kind(name, value)) for name, value in zip(names, arguments, strict=False)),
        *constants.items(),
    )


def _launch(run, kernel, grid, arguments, constants):
    with _on_the_host():
        if not all(_is_on_gpu(tensor) or tensor.is_meta for tensor in _tensors(arguments)):
            raise DeviceError(f"{kernel.__name__} is given a tensor of the host")
        if any(t.numel() and t.shape[-1:] > (1,) and t.stride(-1) == 0 for t in _tensors(arguments)):
            raise DeviceError(f"{kernel.__name__} is given a broadcast view, and would read past its memory")
        call = functools.partial(run, kernel, grid, arguments, constants)
        if _state.recording is None:
            call()
        else:
            _state.recording.append((call, []))


class _Graph:
    def __init__(self):
        self.operations = []

    def replay(self):
        with _on_the_host():
            for call, results in self.operations:
                for kept, fresh in zip(results, _tensors(call()), strict=False):
                    kept.copy_(fresh)

    def reset(self):
        for capture in _captures:
            capture.append("another graph was destroyed during this one's capture")
        self.operations = []


@contextlib.contextmanager
def _capture(graph, **_):
    _captures.append(faults := [])
    _state.recording = graph.operations
    try:
        yield
    finally:
        _state.recording = None
        _captures.pop()
    if faults:
        raise DeviceError(faults[0])


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


@contextlib.contextmanager
def seeing_the_gpu():
    """For this thread, inside `simulated_gpu`."""
    with _Naming(), _Operations():
        yield


@contextlib.contextmanager
def simulated_gpu():
    """Local engines that start inside it find one GPU."""
    cuda = {
        "device_count": lambda: 1,
        "get_device_capability": lambda _=None: (12, 0),
        "get_device_properties": lambda _=None: types.SimpleNamespace(
            uuid="simulated", name="", L2_cache_size=0, multi_processor_count=8
        ),
        "mem_get_info": lambda _=None: (TOTAL_BYTES - _memory.held, TOTAL_BYTES),
        "memory_reserved": lambda _=None: _memory.held,
        "max_memory_reserved": lambda _=None: _memory.peak,
        "reset_peak_memory_stats": lambda _=None: setattr(_memory, "peak", _memory.held),
        "Event": _Event,
        "graph_pool_handle": object,
        "graph": _capture,
        "CUDAGraph": _Graph,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.object(launching, "_run", functools.partial(_launch, launching._run)),
        mock.patch.object(local, "run_worker", seeing_the_gpu()(local.run_worker)),
        mock.patch.object(autotune, "seconds_of", lambda *_: 1.0),  # So each choice takes its default.
        mock.patch.multiple(autotune.saved_timings, load=lambda _: None, save=lambda *_: None),
    ):
        yield
