"""The one-shot all-reduce between real processes, with Gloo for NCCL and shared memory for the GPUs'."""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from draftwood.kernels.cuda.collectives import group as tuning
from draftwood.kernels.cuda.collectives import ipc, one_shot
from draftwood.kernels.cuda.collectives.group import OneShotGroup
from draftwood.kernels.cuda.collectives.one_shot import OneShot
from draftwood.kernels.cuda.launching import IS_INTERPRETED
from draftwood.kernels.group import TorchGroup
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.workers.distributed.torch_internals import process_group
from tests.support import launches
from tests.support.launches import ROOT
from tests.support.peer_to_peer import build_driver
from tests.support.triton_interpreter import mend

CPU, RANKS, WIDTH = torch.device("cpu"), 3, 384
gloo = None  # In each rank's process.


def join(rank, store, driver):
    global gloo
    mend()
    torch.set_num_threads(1)
    backend = process_group(dist.FileStore(store, RANKS), rank, RANKS, "127.0.0.1", CPU, timedelta(seconds=60))
    gloo, ipc._LIBRARY = TorchGroup(backend, CPU), driver
    tuning._CALLS, tuning._ROUNDS, tuning.MOST_BYTES = 2, 1, 4 * 2 * WIDTH  # So 1, 2 and 4 tokens are tried.


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    if not IS_INTERPRETED:
        pytest.skip("with GPUs, tests/gpu runs the real thing")
    folder, context = tmp_path_factory.mktemp("ranks"), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    store, driver = str(folder / "store"), build_driver(folder)
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context, join, (n, store, driver))) for n in range(RANKS)]
        yield lambda *call: [each.result(120) for each in [pool.submit(*call) for pool in pools]]


def sum_many(dtype):
    """Sizes change from call to call, and the ranks take turns to be late."""
    address, handle = ipc.allocate(one_shot.inbox_words(RANKS), one_shot.EMPTY)
    handles = map(bytes, gloo.all_gather(torch.tensor([*handle])).tolist())
    inboxes = [address if each == handle else ipc.open_handle(each) for each in handles]
    reducer, generator, sums = OneShot(gloo.rank, inboxes, CPU, polls=1), torch.Generator().manual_seed(0), []
    reducer.wait_for_ever()
    for call, count in enumerate([8, 1032, 8, 8, 2056, 1024, 1032]):
        values = torch.randn(RANKS, count, generator=generator).to(dtype)
        values[:, 4], values[0, 5] = -0.0, torch.inf
        values[1].view(torch.int32)[0] = one_shot.EMPTY
        time.sleep(0.02 * (call % RANKS == gloo.rank))
        sums.append(reducer.all_reduce(values[gloo.rank].clone()))
        torch.testing.assert_close(sums[-1], values.double().sum(dim=0).to(dtype), equal_nan=True)
    return torch.cat(sums).view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_rank_gets_the_sum_with_the_same_bits(on_ranks, dtype):
    first, *others = on_ranks(sum_many, dtype)
    assert others == [first] * (RANKS - 1)


@contextlib.contextmanager
def driver_with(name, value):
    flag = ctypes.c_int.in_dll(ctypes.CDLL(ipc._LIBRARY), name)
    old, flag.value = flag.value, value
    yield
    flag.value = old


def adding(amount):
    real = OneShot.all_reduce
    return mock.patch.object(OneShot, "all_reduce", lambda self, tensor: real(self, tensor).add_(amount))


FAULTS = {
    "no peer access": lambda: driver_with("has_peer_access", 0),
    "lost writes": lambda: driver_with("loses_writes", 1),
    "another host": lambda: mock.patch("socket.gethostname", lambda: "elsewhere"),
    "no compiler": lambda: mock.patch.object(one_shot, "launch", side_effect=RuntimeError("ptxas failed")),
    "wrong sums": lambda: adding(1),
    "other bits": lambda: adding(0.03),
}


def tune(fault):
    """The fault is rank 1's alone. So is a slow one-shot of 2 tokens, and the loss of graphs."""
    kernels, group, measure = ReferenceKernels(CPU, torch.bfloat16), OneShotGroup(gloo), tuning._seconds
    kernels.activation_dtype, kernels.captures, is_odd = torch.bfloat16, gloo.rank != 1, gloo.rank == 1

    def seconds(kernels, all_reduce, values, sums):
        assert measure(kernels, all_reduce, values, sums) > 0
        return 24e-6 if all_reduce == gloo.all_reduce else 30e-6 if is_odd and values.shape[1] == 2 else 9e-6

    with (
        FAULTS[fault]() if is_odd and fault in FAULTS else contextlib.nullcontext(),
        mock.patch.multiple(tuning, _seconds=seconds, _TRIAL_POLLS=30 if fault == "lost writes" else 1 << 24),
    ):
        group.tune(kernels, WIDTH, "it is forbidden" if is_odd and fault == "refusal" else None)
    with mock.patch.object(one_shot, "launch", wraps=one_shot.launch) as launch:
        for shape, dtype in [*(((n, WIDTH), torch.bfloat16) for n in range(1, 6)), (3, torch.bfloat16), (8, None)]:
            assert (group.all_reduce(torch.ones(shape, dtype=dtype)) == RANKS).all()
        assert (group.start_all_reduce(torch.ones(1, WIDTH, dtype=torch.bfloat16))() == RANKS).all()
    return [len(call.args[2]) for call in launch.call_args_list], kernels.notes, kernels.fallbacks


def test_each_size_goes_the_way_that_is_faster_on_the_slowest_rank(on_ranks):
    note = "The one-shot all-reduce is used for 1, 4 tokens. Its us and NCCL's, by tokens: 1: 9/24, 2: 30/24, 4: 9/24"
    assert on_ranks(tune, None) == [([1, 3, 4], [note], [])] * RANKS


@pytest.mark.parametrize(
    ("fault", "is_fallback", "cause"),
    [
        ("refusal", False, "on rank 1, it is forbidden"),
        ("another host", False, "the ranks are on several hosts"),
        ("no peer access", False, "on rank 1, cuIpcOpenMemHandle_v2 says: peer access is not supported"),
        ("no compiler", True, "on rank 1, ptxas failed"),
        ("lost writes", True, "on rank 0, the sums of 1 tokens did not all arrive"),
        ("wrong sums", True, "on rank 1, the sums of 1 tokens differ from NCCL's"),
        ("other bits", True, "the sums of 1 tokens differ between the ranks"),
    ],
)
def test_a_fault_on_one_rank_leaves_all_with_nccl(on_ranks, fault, is_fallback, cause):
    (launched, notes, fallbacks), *others = results = on_ranks(tune, fault)
    (line,) = notes + fallbacks
    assert line.startswith(f"The one-shot all-reduce is not used: {cause}") and bool(fallbacks) == is_fallback
    assert not launched and others == results[:-1]


def test_it_compiles_once_for_all_ranks_and_sizes_without_spills():
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


if __name__ == "__main__":
    with launches.Trace() as trace:
        for rank, shape in enumerate([(16,), (1, 4096), (64, 4096), (3, 7168)]):
            message = torch.empty(shape, dtype=torch.bfloat16, device="meta")
            OneShot(rank, [0] * 8, message.device, polls=1).all_reduce(message)
    (variant,) = launches.specializations(trace)
    for target in launches.TARGETS:
        shared, registers, spilled = launches.compile_for(target, *variant)
        print(f"sm_{target}: {shared} bytes of shared memory, {registers} registers, {spilled} bytes spilled")
        assert shared <= launches.SM120_SHARED_BYTES and not spilled
