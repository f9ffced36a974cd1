"""Device memory that other processes can map, through CUDA's driver.

torch's own sharing names a GPU by its index, and under Ray every rank's is 0. The driver's handles also open memory on
GPUs that a process is not shown. These calls use the context that torch has made current on the thread.
"""

import ctypes
from typing import Any

_LIBRARY = "libcuda.so.1"
_LAZY_ENABLE_PEER_ACCESS = 1


class UnavailableError(Exception):
    """These GPUs cannot write to each other's memory."""


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def allocate(words: int, value: int) -> tuple[int, bytes]:
    """The address of so many 32-bit words of that value, and their handle.

    They last as long as the process, since nothing says when the last peer has stopped writing to them.
    """
    address, handle = ctypes.c_uint64(), _Handle()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(4 * words))
    _call("cuMemsetD32_v2", address, ctypes.c_uint32(value), ctypes.c_size_t(words))
    _call("cuCtxSynchronize")
    _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return address.value, bytes(handle)


def open_handle(handle: bytes) -> int:
    """The address at which this process's kernels reach another's memory."""
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _Handle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS)
    return address.value


def _call(name: str, *arguments: Any) -> None:
    driver = ctypes.CDLL(_LIBRARY)
    if status := getattr(driver, name)(*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        raise UnavailableError(f"{name} says: {text.value.decode() if text.value else status}")
