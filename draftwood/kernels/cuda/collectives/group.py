"""Checks the one-shot all-reduce against NCCL, times both, and sends each size the faster way."""

import bisect
import itertools
import logging
import socket
from collections.abc import Callable

import torch
from torch import Tensor

from draftwood.core.errors import first_line
from draftwood.kernels.check import error_of, tolerance
from draftwood.kernels.cuda.collectives import ipc
from draftwood.kernels.cuda.collectives.one_shot import EMPTY, MOST_BYTES, VECTOR_BYTES, OneShot, inbox_words
from draftwood.kernels.graphs import Graph, sizes_up_to
from draftwood.kernels.group import Group
from draftwood.kernels.interface import Kernels

logger = logging.getLogger("draftwood")

_CALLS = 16  # Back to back, each on other values.
_ROUNDS = 5
_TRIAL_POLLS = 1 << 24  # A poll is at least a read from L2, so this is some seconds.
_REPORT_BYTES = 512
_DONE, _UNAVAILABLE, _FAILED = range(3)


class _TrialError(Exception):
    """The one-shot all-reduce should have worked here."""


class OneShotGroup(Group):
    """It leaves everything to `nccl` until it is tuned."""

    def __init__(self, nccl: Group) -> None:
        self.rank, self.size, self.device = nccl.rank, nccl.size, nccl.device
        self._nccl = nccl
        self._dtype: torch.dtype | None = None
        self._sizes: list[int] = []  # In bytes, rising.
        self._ways: list[Callable[[Tensor], Tensor]] = [nccl.all_reduce]  # Up to each size, and then beyond the last.

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not self._dtype or tensor.nbytes % VECTOR_BYTES:
            return self._nccl.all_reduce(tensor)
        return self._ways[bisect.bisect_left(self._sizes, tensor.nbytes)](tensor)

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._nccl.start_all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._nccl.all_gather(tensor)

    def all_to_all(self, parts: Tensor) -> Tensor:
        return self._nccl.all_to_all(parts)

    def tune(self, kernels: Kernels, width: int, refusal: str | None = None) -> None:
        """For tokens of so many values. `refusal` is this rank's reason not to try. All ranks must call it."""
        row_bytes = width * kernels.activation_dtype.itemsize
        most = 0 if row_bytes % VECTOR_BYTES else MOST_BYTES // row_bytes
        counts = [count for count in sizes_up_to(most) if count <= most]
        try:
            one_shot = self._connect(kernels, refusal if counts else f"a token has {row_bytes} bytes")
            times = [self._try(one_shot, kernels, count, width) for count in counts]
        except (ipc.UnavailableError, _TrialError) as error:
            lines = kernels.fallbacks if isinstance(error, _TrialError) else kernels.notes
            lines.append(f"The one-shot all-reduce is not used: {error}")
            return
        one_shot.wait_for_ever()
        self._dtype, self._sizes = kernels.activation_dtype, [count * row_bytes for count in counts]
        self._ways[:0] = [one_shot.all_reduce if ours < nccl else self._nccl.all_reduce for ours, nccl in times]
        kernels.notes.append(_describe(counts, times))

    def _connect(self, kernels: Kernels, refusal: str | None) -> OneShot:
        addresses: dict[int, int] = {}

        def name_host() -> bytes:
            if refusal:
                raise ipc.UnavailableError(refusal)
            return socket.gethostname().encode()

        def allocate() -> bytes:
            addresses[self.rank], handle = ipc.allocate(inbox_words(self.size), EMPTY)
            return handle

        def open_peers() -> None:
            addresses.update({rank: ipc.open_handle(each) for rank, each in enumerate(handles) if rank != self.rank})

        def compile_alone() -> None:
            """So that no rank's patience runs out while another compiles. Without polls it waits for nobody."""
            scratch = torch.empty(inbox_words(self.size), dtype=torch.int32, device=self.device)
            alone = OneShot(self.rank, [scratch.data_ptr()] * self.size, self.device, polls=0)
            alone.all_reduce(torch.zeros(VECTOR_BYTES, dtype=kernels.activation_dtype, device=self.device)).cpu()

        if len(set(self._on_all(name_host))) > 1:
            raise ipc.UnavailableError("the ranks are on several hosts")
        handles = self._on_all(allocate)
        self._on_all(open_peers)
        self._on_all(compile_alone)
        return OneShot(self.rank, [addresses[rank] for rank in range(self.size)], self.device, _TRIAL_POLLS)

    def _try(self, one_shot: OneShot, kernels: Kernels, count: int, width: int) -> list[float]:
        """The slowest rank's seconds for the one-shot all-reduce, and for NCCL's."""
        generator = torch.Generator().manual_seed(count * self.size + self.rank)
        values = torch.randn(_CALLS, count, width, generator=generator).to(self.device, kernels.activation_dtype)
        found, expected = torch.empty_like(values), torch.empty_like(values)
        times = [_seconds(kernels, self._nccl.all_reduce, values, expected)]

        def check() -> None:
            times.insert(0, _seconds(kernels, one_shot.all_reduce, values, found))
            if not (error := error_of(found, expected)) <= tolerance(found.dtype):
                problem = "did not all arrive" if found.isnan().any() else f"differ from NCCL's by {error:.2g}"
                raise ValueError(f"the sums of {count} tokens {problem}")

        self._on_all(check)
        if not ((everyones := self._nccl.all_gather(found)) == everyones[0]).all():
            raise _TrialError(f"the sums of {count} tokens differ between the ranks")
        return self.slowest(times)

    def _on_all(self, step: Callable[[], bytes | None]) -> list[bytes]:
        """Every rank's result of a step that has no NCCL call. If it raises on one, the same is raised on all."""
        try:
            status, data = _DONE, step() or b""
        except Exception as error:  # The driver, the compiler and a capture each fail in their own way.
            status = _UNAVAILABLE if isinstance(error, ipc.UnavailableError) else _FAILED
            data = first_line(error).encode()[: _REPORT_BYTES - 2]
            logger.debug("The one-shot all-reduce failed.", exc_info=True)
        report = torch.tensor([status, len(data), *data.ljust(_REPORT_BYTES - 2)], device=self.device)
        reports = [(status, bytes(rest[:size])) for status, size, *rest in self._nccl.all_gather(report).tolist()]
        for rank, (status, data) in enumerate(reports):
            if status != _DONE:
                kind = ipc.UnavailableError if status == _UNAVAILABLE else _TrialError
                raise kind(f"on rank {rank}, {data.decode(errors='replace')}")
        return [data for _, data in reports]


def _seconds(kernels: Kernels, all_reduce: Callable[[Tensor], Tensor], values: Tensor, sums: Tensor) -> float:
    """Of one call, launched as a step would launch it. The best round counts, since the first waits for late ranks."""

    def burst() -> list[Tensor]:
        return [all_reduce(each) for each in sums.copy_(values)]

    run: Callable[[], object] = burst
    if kernels.captures:
        run = Graph(burst, kernels.device).replay
    else:
        burst()  # As a capture does first, so that a rank that has lost its graphs makes the same calls.
    moments = [kernels.now()]
    for _ in range(_ROUNDS):
        run()
        moments.append(kernels.now())
    moments[-1].wait()
    return min(later.since(earlier) for earlier, later in itertools.pairwise(moments)) / _CALLS


def _describe(counts: list[int], times: list[list[float]]) -> str:
    rows = [(count, ours * 1e6, nccl * 1e6) for count, (ours, nccl) in zip(counts, times, strict=True)]
    wins = ", ".join(str(count) for count, ours, nccl in rows if ours < nccl)
    table = ", ".join(f"{count}: {ours:.0f}/{nccl:.0f}" for count, ours, nccl in rows)
    choice = f"used for {wins} tokens" if wins else "not used, since NCCL is faster"
    return f"The one-shot all-reduce is {choice}. Its us and NCCL's, by tokens: {table}"
