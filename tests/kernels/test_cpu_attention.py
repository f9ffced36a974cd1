"""The C attention where a query's positions fall into several spans, against dense attention and against itself."""

import random

import pytest
import torch
import torch.nn.functional as F

from draftwood.kernels.cpu.kernels import CpuKernels
from draftwood.kernels.layout import RowInput, build_batch, slot_of
from tests.support.builds import TUNED

CPU = torch.device("cpu")
PAGES, SCRATCH_PAGES, NODES = 80, 6, 36
CACHES = {"float32": torch.float32, "float16": torch.float16, "fp8": torch.float8_e4m3fn}

pytestmark = [
    pytest.mark.parametrize("backend", TUNED),
    pytest.mark.parametrize("stored", CACHES),
    # Paths cross the end of a span or start on it, and the longest prompts take several waves.
    pytest.mark.parametrize(
        ("heads", "group", "dim", "length"),
        [(2, 3, 64, 509), (3, 1, 64, 1024), (1, 4, 256, 766), (2, 7, 24, 1100), (1, 2, 80, 255), (5, 3, 64, 1)],
    ),
]


class Request:
    """A prompt in scattered pages, and a tree in scattered scratch slots. Nothing is turned, so any order is valid."""

    def __init__(self, backend, stored, heads, group, dim, length):
        rng, generator = random.Random(length), torch.Generator().manual_seed(length)
        self.backend, self.stored, self.heads, self.dim, self.length = backend, stored, heads, dim, length
        self.pages = rng.sample(range(PAGES), PAGES)
        self.slots = rng.sample(range(PAGES * 16, (PAGES + SCRATCH_PAGES) * 16), NODES)
        self.paths = []
        for node in range(NODES):
            self.paths.append([*(self.paths[-1] if 0 < node < 18 else rng.choice([[], *self.paths])), node])
        # The cache holds these exactly.
        self.qkv = (
            torch.randn(length + NODES, (group + 2) * heads * dim, generator=generator).to(CACHES[stored]).float()
        )
        self.qkv[:, : group * heads * dim] *= 3

    def start(self, threads):
        self.kernels = CpuKernels(self.backend, torch.float32 if self.stored == "float32" else torch.bfloat16, threads)
        scales = (1.0, 0.5) if self.stored == "fp8" else None
        self.cache = self.kernels.new_cache(PAGES + SCRATCH_PAGES, self.heads, self.dim, scales)

    def attend(self, row, qkv):
        unturned = torch.tensor([1.0, 0.0]).repeat_interleave(self.dim // 2).repeat(len(qkv), 1)
        return self.kernels.attend(qkv.clone(), self.cache, build_batch([row], [], CPU), unturned, None)

    def text(self, start, qkv):
        return self.attend(RowInput(self.pages, start, [0] * len(qkv)), qkv)

    def whole(self):
        paths = [[self.slots[node] for node in path] for path in self.paths]
        return self.attend(RowInput(self.pages, 0, [0] * self.length, [0] * NODES, paths), self.qkv)


@pytest.fixture
def given(backend, stored, heads, group, dim, length):
    request = Request(backend, stored, heads, group, dim, length)
    request.start(threads=3)
    return request


def test_a_long_prompt_and_its_tree_equal_dense_attention(given, heads, group, dim, length):
    seen = torch.ones(length + NODES, length + NODES, dtype=torch.bool).tril()
    seen[:, length:] = False
    for node, path in enumerate(given.paths):
        seen[length + node, [length + above for above in path]] = True
    q, k, v = given.qkv.double().unflatten(1, (-1, dim)).transpose(0, 1)[None].split([group * heads, heads, heads], 1)
    expected = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)[0].transpose(0, 1).flatten(1)
    torch.testing.assert_close(given.whole(), expected.float(), atol=2e-5, rtol=2e-5)


def test_chunks_threads_and_trees_change_no_bit(given, length):
    whole = given.whole()
    given.start(threads=1)
    chunks = [given.text(start, given.qkv[start : min(start + 97, length)]) for start in range(0, length, 97)]
    assert torch.equal(torch.cat(chunks), whole[:length])
    for path in given.paths:
        for position, node in enumerate(path, length):
            assert torch.equal(given.text(position, given.qkv[length + node][None])[0], whole[length + node])


def test_text_continues_from_moved_nodes(given, length):
    whole, (*accepted, last) = given.whole(), given.paths[17]
    sources = torch.tensor([given.slots[node] for node in [*accepted, last]], dtype=torch.int32)
    destinations = [slot_of(given.pages, length + depth) for depth in range(len(accepted))]
    given.kernels.move(given.cache, sources, torch.tensor([*destinations, -1], dtype=torch.int32))
    assert torch.equal(given.text(length + len(accepted), given.qkv[length + last][None])[0], whole[length + last])
