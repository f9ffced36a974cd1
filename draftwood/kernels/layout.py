"""The flat tensors that describe a forward pass, and how the host builds them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from draftwood.config import PAGE_SIZE


def upload(values: ArrayLike, dtype: Any, device: torch.device) -> Tensor:
    # Through numpy, which reads a short list several times faster than `torch.tensor` does.
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def slot_of(pages: Sequence[int], position: int) -> int:
    return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


@dataclass(frozen=True, slots=True)
class RowInput:
    """Tokens that continue a request's pages from `start`, then tree nodes that hang below the last of them."""

    pages: Sequence[int]
    start: int
    tokens: Sequence[int]
    node_tokens: Sequence[int] = ()
    node_paths: Sequence[Sequence[int]] = ()  # The scratch slots of each node's ancestors, then its own.
    state: int | None = None  # In a recurrent model.
    snapshots: tuple[tuple[int, int], ...] = ()  # After so many of `tokens`, its state is copied to that one.


class Query(NamedTuple):
    """One token of a `Batch`, spelled out."""

    token: int
    position: int
    slot: int
    prefix_length: int
    path: Sequence[int]


@dataclass(frozen=True, slots=True)
class Recurrence:
    """What recurrent layers need to know of each row."""

    states: Tensor  # [rows] int64
    counts: tuple[int, ...]  # Its tokens before the tree nodes, on the host.
    snapshots: tuple[tuple[tuple[int, int], ...], ...]


@dataclass(frozen=True, slots=True)
class Batch:
    """One forward pass. All tensors are int32.

    Token t attends to the first `prefix_lengths[t]` positions of its row's pages, then to the slots `paths[t]`.
    Causal attention and trees are both data in that form, so no kernel tells them apart.
    """

    extents: tuple[tuple[int, int, int], ...]  # Each row's first token, end token and longest prefix, on the host.
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each writes its cache entry
    prefix_lengths: Tensor  # [tokens]
    paths: Tensor  # [tokens, depth], padded with -1
    row_starts: Tensor  # [rows + 1]
    page_table: Tensor  # [rows, pages]
    outputs: Tensor  # [outputs], the tokens whose logits are wanted
    recurrence: Recurrence | None = None


def build_batch(rows: Sequence[RowInput], outputs: Sequence[int], device: torch.device) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    prefix_lengths: list[int] = []
    paths: list[int] = []
    extents = []
    depth = max((len(path) for row in rows for path in row.node_paths), default=0)

    for row in rows:
        first, end = len(tokens), row.start + len(row.tokens)
        tokens += row.tokens
        positions += range(row.start, end)
        slots += [slot_of(row.pages, position) for position in range(row.start, end)]
        prefix_lengths += range(row.start + 1, end + 1)
        paths += [-1] * (depth * len(row.tokens))
        for token, path in zip(row.node_tokens, row.node_paths, strict=True):
            tokens.append(token)
            positions.append(end - 1 + len(path))
            slots.append(path[-1])
            prefix_lengths.append(end)
            paths += (*path, *[-1] * (depth - len(path)))
        extents.append((first, len(tokens), end))

    columns = (tokens, positions, slots, prefix_lengths, paths)
    batch = _assemble(extents, columns, depth, [row.pages for row in rows], outputs, device)
    if not (states := [row.state for row in rows if row.state is not None]):
        return batch
    counts, snapshots = tuple(len(row.tokens) for row in rows), tuple(row.snapshots for row in rows)
    return replace(batch, recurrence=Recurrence(upload(states, np.int64, device), counts, snapshots))


def build_queries(
    rows: Sequence[tuple[Sequence[int], Sequence[Query]]], outputs: Sequence[int], device: torch.device
) -> Batch:
    """For attention that is neither causal nor a tree. Each row is its pages and its tokens."""
    queries: list[Query] = []
    extents = []
    for _, row in rows:
        extents.append((len(queries), len(queries) + len(row), max(query.prefix_length for query in row)))
        queries += row
    *columns, paths = zip(*queries, strict=True)
    depth = max(map(len, paths))
    padded = [slot for path in paths for slot in (*path, *[-1] * (depth - len(path)))]
    return _assemble(extents, (*columns, padded), depth, [pages for pages, _ in rows], outputs, device)


def _assemble(
    extents: Sequence[tuple[int, int, int]],
    columns: Sequence[Sequence[int]],
    depth: int,
    pages: Sequence[Sequence[int]],
    outputs: Sequence[int],
    device: torch.device,
) -> Batch:
    page_table, width = array("i"), max(1, *map(len, pages))
    for row in pages:
        page_table.extend(row)  # One memory copy for an array, however long the context.
        page_table.frombytes(bytes(page_table.itemsize * (width - len(row))))
    parts = (*columns, [0, *(last for _, last, _ in extents)], page_table, outputs)
    whole = array("i")  # So that there is one copy to the device.
    for part in parts:
        whole.extend(part)
    tensors: list[Any] = list(upload(whole, np.int32, device).split_with_sizes([len(part) for part in parts]))
    tensors[4], tensors[6] = tensors[4].view(len(columns[0]), depth), tensors[6].view(len(pages), width)
    return Batch(tuple(extents), *tensors)
