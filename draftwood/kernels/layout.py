"""The flat tensors that describe a forward pass, and how arrays get from the host to the device."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from draftwood.core.config import PAGE_SIZE, pages_for

Arrays = Mapping[str, NDArray]
Tensors = Mapping[str, Tensor]

HOST = torch.device("cpu")
RECURRENT = "states", "counts", "rows", "snapshots"  # The tensors of a `Recurrence`.


def upload(values: ArrayLike, dtype: Any, device: torch.device) -> Tensor:
    # Through numpy, which reads a short list several times faster than `torch.tensor` does.
    tensor = pinned(np.asarray(values, dtype), device)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def pinned(values: NDArray[Any], device: torch.device) -> Tensor:
    """On the host, in memory from which a copy to the device does not wait for the device."""
    return torch.from_numpy(values).pin_memory() if device.type == "cuda" else torch.from_numpy(values)


def stage(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    """Takes them to the device in one copy. Floats become float32, uint64 becomes int64, and all else int32."""
    if device.type == "cpu":
        return {name: torch.from_numpy(narrowed(array)) for name, array in arrays.items()}
    packed = Packed(arrays)
    return packed.tensors(upload(packed.words, np.int32, device))


def narrowed(array: NDArray) -> NDArray:
    dtype = np.float32 if array.dtype.kind == "f" else np.int64 if array.dtype == np.uint64 else np.int32
    return np.ascontiguousarray(array, dtype)


class Packed:
    """Arrays in one vector, each on a boundary of 16 bytes. Triton would compile a kernel again for each alignment."""

    def __init__(self, arrays: Arrays) -> None:
        parts = {name: narrowed(array) for name, array in arrays.items()}
        starts = [0, *itertools.accumulate(-(-part.nbytes // 16) * 4 for part in parts.values())]
        self.words = np.zeros(starts[-1], np.int32)
        self._places = {name: slice(at, at + parts[name].nbytes // 4) for name, at in zip(parts, starts, strict=False)}
        self.arrays = {name: self.words[self._places[name]].view(p.dtype).reshape(p.shape) for name, p in parts.items()}
        for name, part in parts.items():
            self.arrays[name][...] = part

    def tensors(self, words: Tensor) -> dict[str, Tensor]:
        """The same views of a copy of `words`."""
        return {
            name: words[self._places[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
            for name, array in self.arrays.items()
        }


def slot_of(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


class Recurrence(Struct, frozen=True):
    """What recurrent layers need to know of each row."""

    node_bound: int  # No row has more tree nodes.
    states: Tensor  # [rows]
    counts: Tensor  # [rows], its tokens before the tree nodes
    rows: Tensor  # [tokens]
    snapshots: Tensor  # [tokens], the state that is to be a copy of its row's after it, or -1
    on_host: tuple[Sequence[int], Sequence[int]] = ((), ())  # `counts` and `snapshots`, unless it is padded.


class Batch(Struct, frozen=True):
    """One forward pass. All tensors are int32.

    Token t attends to the first `prefix_lengths[t]` positions of its row's pages, then to the slots `paths[t]`.
    Causal attention and trees are both data in that form, so no kernel tells them apart.
    """

    extents: tuple[tuple[int, int, int], ...]  # Each row's first and end token, and a bound on its prefix. Or none.
    row_bound: int  # No row has more tokens.
    page_table: Tensor  # [rows, pages]
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each writes its cache entry
    prefix_lengths: Tensor  # [tokens]
    paths: Tensor  # [tokens, depth], in which -1 is no slot
    row_starts: Tensor  # [rows + 1]
    row_lengths: Tensor  # [rows], its longest prefix, and at least 1: flash-attention writes out of bounds for 0
    outputs: Tensor  # [outputs], the tokens whose logits are wanted
    recurrence: Recurrence | None = None
    is_flat: bool = False  # It is known that in each row, all tokens see the same prefix.
    causal_rows: tuple[bool, ...] = ()  # If all other rows are flat: those in which each token sees one more.
    host_pages: Sequence[NDArray] = ()  # The rows of `page_table`, in a target's batch that has extents.


class RowInput(Struct, frozen=True):
    """Tokens that continue a request's pages from `start`, then tree nodes that hang below the last of them."""

    pages: Sequence[int]
    start: int
    tokens: Sequence[int]
    node_tokens: Sequence[int] = ()
    node_paths: Sequence[Sequence[int]] = ()  # The scratch slots of each node's ancestors, then its own.
    state: int | None = None  # In a recurrent model.
    snapshots: tuple[tuple[int, int], ...] = ()  # After so many of `tokens`, its state is copied to that one.


def build_batch(rows: Sequence[RowInput], outputs: Sequence[int], device: torch.device) -> Batch:
    """A batch that is spelled out token by token, for trials of kernels. Steps lay out theirs on the device."""
    tokens: list[tuple[int, ...]] = []
    paths: list[Sequence[int]] = []
    extents = []
    for index, row in enumerate(rows):
        first, end, marks = len(tokens), row.start + len(row.tokens), dict(row.snapshots)
        for at, token in enumerate(row.tokens, row.start):
            tokens.append((token, at, slot_of(row.pages, at), at + 1, index, marks.get(at + 1 - row.start, -1)))
        for token, path in zip(row.node_tokens, row.node_paths, strict=True):
            tokens.append((token, end - 1 + len(path), path[-1], end, index, -1))
        paths += [*[()] * len(row.tokens), *row.node_paths]
        extents.append((first, len(tokens), end))
    names = "tokens", "positions", "slots", "prefix_lengths", "rows", "snapshots"
    arrays = dict(zip(names, np.array(tokens).T, strict=True))
    firsts, ends, lengths = np.array(extents).T
    arrays |= {"paths": _padded(paths, -1, 0), "page_table": _padded([row.pages for row in rows], 0, 1)}
    arrays |= {"row_starts": np.append(0, ends), "row_lengths": lengths.clip(1), "outputs": np.array(outputs, int)}
    counts = [len(row.tokens) for row in rows]
    tensors: dict[str, Any] = stage(
        arrays | {"states": np.array([row.state or 0 for row in rows]), "counts": np.array(counts)}, device
    )
    recurrent = {name: tensors.pop(name) for name in RECURRENT}
    node_bound, on_host = max(len(row.node_tokens) for row in rows), (counts, arrays["snapshots"].tolist())
    tensors["recurrence"] = None if rows[0].state is None else Recurrence(node_bound, **recurrent, on_host=on_host)
    causal = causal_rows(np.array(counts), ends - firsts)
    return Batch(
        tuple(extents), int((ends - firsts).max()), **tensors, causal_rows=causal, host_pages=[*arrays["page_table"]]
    )


def rows_of(batch: Batch, rows: slice) -> Batch:
    """With what attention reads copied, since Triton would compile a kernel again for the alignment of each view."""
    extents = batch.extents[rows]
    if len(extents) == len(batch.extents):
        return batch
    first, tokens = extents[0][0], slice(extents[0][0], extents[-1][1])
    return replace(
        batch,
        extents=tuple((start - first, end - first, length) for start, end, length in extents),
        row_bound=max(end - start for start, end, _ in extents),
        page_table=batch.page_table[rows, : pages_for(max(1, *(length for *_, length in extents)))].clone(),
        tokens=batch.tokens[tokens],
        positions=batch.positions[tokens],
        slots=batch.slots[tokens].clone(),
        prefix_lengths=batch.prefix_lengths[tokens].clone(),
        paths=batch.paths[tokens].clone(),
        row_starts=batch.row_starts[rows.start : rows.stop + 1] - first,
        row_lengths=batch.row_lengths[rows],
        outputs=batch.outputs[:0],
        recurrence=None,
        causal_rows=batch.causal_rows[rows],
        host_pages=batch.host_pages[rows],
    )


def causal_rows(counts: NDArray, sizes: NDArray) -> tuple[bool, ...]:
    """For rows of so many tokens, of which the first `counts` are text and the others a tree."""
    return () if ((counts > 1) & (sizes > counts)).any() else tuple((counts > 1).tolist())


def _padded(rows: Sequence[Sequence[int]], padding: int, least: int) -> NDArray:
    width = max(least, *map(len, rows))
    return np.array([[*row, *[padding] * (width - len(row))] for row in rows], int)
