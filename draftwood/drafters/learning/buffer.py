"""Recent answers with their hidden states, in a bounded part of the host's memory. None of it is ever written out."""

import zlib
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE
from draftwood.core.request_table import RequestTable
from draftwood.drafters.training.recordings import Recording
from draftwood.kernels.interface import Kernels
from draftwood.kernels.sampling.noise import shifted_seed

CONTEXT = 1024  # Positions that are kept before an answer.
_LONGEST = 4096  # And in all.
_HELD_OUT_SHARE = 8
_DTYPE = torch.bfloat16


class RecentStates:
    """A ring of hidden states. They are found by cache slot, so a prefix hit finds those of an earlier request."""

    def __init__(self, kernels: Kernels, requests: RequestTable, num_pages: int, shape: tuple[int, int], size: int):
        """`shape` is a position's, and `size` is in bytes."""
        self._kernels, self._requests = kernels, requests
        count = max(size // (shape[0] * shape[1] * _DTYPE.itemsize), 1)
        self._ring = torch.empty(count, *shape, dtype=_DTYPE)
        if kernels.device.type == "cuda":
            self._ring = self._ring.pin_memory()
        self._serials = np.full((num_pages, PAGE_SIZE), -count - 1)  # By cache slot: how many were written before it.
        self._written = self._outdated = 0
        self._ends = np.zeros_like(requests.lengths)  # By request slot. Past its end, the page table may be another's.

    def admit(self, slot: int) -> None:
        self._ends[slot] = 0

    def forget(self, pages: Sequence[int] | slice) -> None:
        self._serials[pages] = -len(self._ring) - 1

    def add(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        np.maximum.at(self._ends, slots, positions + 1)
        size = len(self._ring)
        places, hidden = self._requests.cache_slots(slots, positions)[-size:], hidden[-size:]
        first = self._written % size
        for start, part in zip((first, 0), hidden.tensor_split([size - first]), strict=True):
            self._ring[start : start + len(part)].copy_(part, non_blocking=True)
        self._serials.flat[places] = self._written + np.arange(len(places))
        self._written += len(places)

    def outdate(self) -> None:
        """The drafter has new weights, so the entries that it has made of these are not what it would make now."""
        self._outdated = self._written

    def to_renew(self, slot: int, end: int) -> tuple[NDArray, Tensor] | None:
        """The end of a prefix hit, if it is outdated or would soon be overwritten."""
        positions, serials = self._held(slot, np.arange(max(end - CONTEXT, 0), end))
        if len(positions) and serials.min() < max(self._outdated, self._written - len(self._ring) // 2):
            return positions, self._read(serials)
        return None

    def answer(self, slot: int, length: int) -> Recording | None:
        """Of a request that has ended at this length, the last stretch that has no gap."""
        requests, request = self._requests, self._requests.admissions[slot]
        end = min(length - 1, int(requests.lengths[slot]) - 1, int(self._ends[slot]))
        wanted = np.arange(max(request.num_prompt_tokens - CONTEXT, end - _LONGEST, 0), end)
        positions, serials = self._held(slot, wanted)
        if not len(positions):
            return None
        first, end = int(positions[0]), int(positions[-1]) + 1
        if (start := max(request.num_prompt_tokens, first + 1)) >= end - 1:
            return None
        tokens = torch.tensor(requests.text(slot)[first : end + 1], dtype=torch.int64)
        sampling = replace(request.sampling, noise_seed=shifted_seed(request.sampling.noise_seed, first))
        return Recording(tokens, self._read(serials), start - first, sampling) if tokens[-1] >= 0 else None

    def _held(self, slot: int, positions: NDArray) -> tuple[NDArray, NDArray]:
        """The last run of these that it has, and their serial numbers."""
        serials = self._serials.flat[self._requests.cache_slots(slot, positions)]
        held = (serials >= self._written - len(self._ring)).nonzero()[0]
        run = np.split(held, (np.diff(held) > 1).nonzero()[0] + 1)[-1]
        return positions[run], serials[run]

    def _read(self, serials: NDArray) -> Tensor:
        self._kernels.now().wait()  # For the copies from the device.
        return self._ring[torch.from_numpy(serials % len(self._ring))]


class AnswerBuffer:
    """The oldest go first. A prompt decides which are held out, so that no repeat of one is trained on."""

    def __init__(self, size: int) -> None:
        """In bytes."""
        self._size, self._bytes = size, 0
        self._answers: deque[tuple[bool, Recording]] = deque()
        self.heard = 0  # Answer tokens to train on, since it was made.
        self.clears = 0

    def add(self, answer: Recording, prompt: NDArray) -> None:
        is_held_out = zlib.crc32(prompt.data) % _HELD_OUT_SHARE == 0
        self._answers.append((is_held_out, answer))
        self._bytes += answer.hidden.nbytes
        self.heard += 0 if is_held_out else answer.answer_tokens
        while self._bytes > self._size:
            self._bytes -= self._answers.popleft()[1].hidden.nbytes

    def clear(self) -> None:
        self._answers.clear()
        self._bytes, self.clears = 0, self.clears + 1

    def split(self) -> tuple[list[Recording], list[Recording]]:
        """For training, and held out. The newest come last."""
        answers = self._answers.copy()
        return [each for is_out, each in answers if not is_out], [each for is_out, each in answers if is_out]
