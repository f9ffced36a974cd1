"""An all-reduce in one launch: each rank writes its values into every rank's inbox, and sums what arrives in its own.

A word of an inbox is `EMPTY` until it arrives, so the data is its own flag. That costs one trip across PCIe, and needs
no fence, no read of a peer's memory and no atomic. (torch's symmetric memory signals by compare-and-swap on a peer,
which PCIe cards lack. vLLM's kernel reads from its peers between two barriers.)

An inbox has two halves, which take turns. A peer comes back to a half two calls later, and to get there it needs what
this rank sends in the call between, which starts after this one has emptied the half.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.kernels.cuda.launching import block_for, blocks_in, launch

MOST_BYTES = 1 << 19
VECTOR_BYTES = 16  # A message is a whole number of these.
EMPTY = -1  # A NaN in every format.

_WORDS = MOST_BYTES // 4
_BLOCK = 512  # Words. All the programs of the largest message are on the GPU at once, so none waits for a place.
_FOR_EVER = -1


@triton.jit
def _half(words, dtype: tl.constexpr):
    return words.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def _bits(values, dtype: tl.constexpr):
    return values.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)


# The rank is not specialized, so all ranks run one binary, and sum in one order.
@triton.jit(do_not_specialize=["vectors", "rank"])
def _all_reduce(
    x, inboxes, turns, patience, vectors, rank,
    RANKS: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr, EMPTY: tl.constexpr,
):  # fmt: skip
    # A program always has the same words, and counts its own turns, so a graph can replay it among any other sizes.
    program = tl.program_id(0)
    turn, polls = tl.load(turns + program), tl.load(patience + program)
    columns, peers = program * BLOCK + tl.arange(0, BLOCK), tl.arange(0, ROWS)
    in_message = columns < 4 * vectors
    mask = (peers < RANKS)[:, None] & in_message[None, :]

    message = x.to(tl.pointer_type(tl.int32)) + columns
    words = tl.load(message, in_message)
    words = tl.where(words == EMPTY, 0x7FFFFFFF, words)  # Another NaN.
    # Each rank begins with another peer, so that they do not all write to one at once.
    theirs = tl.multiple_of(tl.load(inboxes + (rank + peers) % RANKS).to(tl.pointer_type(tl.int32)), 16)
    sent = theirs[:, None] + (turn * RANKS + rank) * WORDS + columns[None, :]
    tl.store(sent, tl.broadcast_to(words[None, :], (ROWS, BLOCK)), mask, cache_modifier=".wt")

    own = tl.multiple_of(tl.load(inboxes + rank).to(tl.pointer_type(tl.int32)), 16)
    inbox = own + (turn * RANKS + peers[:, None]) * WORDS + columns[None, :]
    arrived = tl.full((ROWS, BLOCK), EMPTY, tl.int32)
    is_waiting = polls != 0
    while is_waiting:
        arrived = tl.load(inbox, mask, other=0, volatile=True)
        is_waiting = tl.max((arrived == EMPTY).to(tl.int32)) > 0
        polls -= (is_waiting & (polls > 0)).to(tl.int32)
        is_waiting &= polls != 0

    dtype: tl.constexpr = x.dtype.element_ty
    if dtype == tl.float32:
        total = tl.sum(arrived.to(tl.float32, bitcast=True), 0).to(tl.int32, bitcast=True)
    else:
        low, high = tl.sum(_half(arrived, dtype), 0), tl.sum(_half(arrived >> 16, dtype), 0)
        total = _bits(low, dtype) | (_bits(high, dtype) << 16)
    tl.debug_barrier()  # Every thread has read what is overwritten below.
    tl.store(message, total, in_message)
    tl.store(inbox, EMPTY, mask)
    tl.store(turns + program, 1 - turn)
    tl.store(patience + program, 0, polls == 0)


def inbox_words(ranks: int) -> int:
    """An inbox is [2, ranks, words]."""
    return 2 * ranks * _WORDS


class OneShot:
    """All ranks must make the same calls, each on one stream."""

    def __init__(self, rank: int, inboxes: Sequence[int], device: torch.device, polls: int) -> None:
        """A program that has looked `polls` times for a word gives up, and its sums are NaN from then on."""
        self._rank, self._inboxes = rank, torch.tensor(inboxes, dtype=torch.int64, device=device)
        self._turns = torch.zeros(_WORDS // _BLOCK, dtype=torch.int32, device=device)
        self._patience = torch.full_like(self._turns, polls)

    def wait_for_ever(self) -> None:
        """As NCCL does. A peer may be late by any time, and the watchdog finds one that is lost."""
        self._patience.fill_(_FOR_EVER)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        assert tensor.is_contiguous() and tensor.nbytes <= MOST_BYTES and tensor.nbytes % VECTOR_BYTES == 0
        ranks = len(self._inboxes)
        launch(
            _all_reduce, (blocks_in(tensor.nbytes // 4, _BLOCK),),
            tensor, self._inboxes, self._turns, self._patience, tensor.nbytes // VECTOR_BYTES, self._rank,
            RANKS=ranks, ROWS=block_for(ranks, 1), WORDS=_WORDS, BLOCK=_BLOCK, EMPTY=EMPTY, num_warps=4,
        )  # fmt: skip
        return tensor
