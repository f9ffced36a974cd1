"""Stand-ins for what joins two GPUs. Ray workers import this module too, so it stays light."""

import os
import subprocess
from dataclasses import dataclass, replace

import torch

from draftwood.models.architectures.llama import LlamaArchitecture

# The calls of cuda.h, on memory that processes share. As in CUDA, a process cannot open a handle of its own.
_DRIVER = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef unsigned long long CUdeviceptr;
typedef union { char reserved[64]; struct { char gap[48]; int pid, file; size_t size; }; } CUipcMemHandle;
static CUipcMemHandle latest;
static CUdeviceptr latest_address;
int has_peer_access = 1, loses_writes = 0;

int cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    latest.pid = getpid(), latest.file = memfd_create("gpu", 0), latest.size = size;
    if (ftruncate(latest.file, size)) return 2;
    *address = latest_address = (CUdeviceptr)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, latest.file, 0);
    return 0;
}
int cuMemsetD32_v2(CUdeviceptr address, unsigned value, size_t count) {
    while (count--) ((unsigned *)address)[count] = value;
    return 0;
}
int cuCtxSynchronize(void) { return 0; }
int cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    *handle = latest;
    return address != latest_address;
}
int cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    if (flags != 1 || handle.pid == getpid()) return 1;
    if (!has_peer_access) return 217;
    char path[64];
    sprintf(path, "/proc/%d/fd/%d", handle.pid, handle.file);
    int sharing = loses_writes ? MAP_PRIVATE : MAP_SHARED;
    *address = (CUdeviceptr)mmap(0, handle.size, PROT_READ | PROT_WRITE, sharing, open(path, O_RDWR), 0);
    return (void *)*address == MAP_FAILED;
}
int cuGetErrorString(int status, const char **text) {
    *text = status == 217 ? "peer access is not supported between these two devices" : "invalid argument";
    return 0;
}
"""


def build_driver(folder):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "cuda.so"], input=_DRIVER.encode(), check=True)
    return str(folder / "cuda.so")


@dataclass(frozen=True, kw_only=True)
class _Garbling(LlamaArchitecture):
    """A process that receives it sets NCCL's variables as for a GPU, and its probes fail while peer-to-peer is on."""

    sender: int

    def __setstate__(self, state):
        from draftwood.cluster.ray_runtime import ray_executor
        from draftwood.workers.distributed import nccl_settings, rendezvous

        vars(self).update(state)
        if os.getpid() != self.sender:
            probe, gpu = rendezvous.probe, torch.device("cuda")
            nccl_settings.is_sm120 = lambda _: False
            ray_executor.connect_with = lambda setting, _, connect: nccl_settings.connect_with(setting, gpu, connect)
            rendezvous.probe = lambda name, _, exchange, expected: probe(
                name, gpu, exchange, expected if os.environ.get("NCCL_P2P_DISABLE") else -1
            )


def without_peer_to_peer(resolved):
    """An `edit` for `start`."""
    architecture = _Garbling(**vars(resolved.target.architecture), sender=os.getpid())
    return replace(resolved, target=replace(resolved.target, architecture=architecture), nccl_settings=())
