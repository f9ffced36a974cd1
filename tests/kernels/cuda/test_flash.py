"""The adapter of vllm-flash-attn, against the real function on a GPU, and elsewhere against its documented rules."""

import importlib.util
import inspect

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from draftwood.kernels import check
from draftwood.kernels.cuda.autotune import Autotuner
from draftwood.kernels.cuda.kernels import TritonKernels
from draftwood.kernels.cuda.vllm.flash import FlashPrefix, import_flash_attention
from draftwood.kernels.graphs import Buffers
from draftwood.kernels.layout import HOST, RowInput, build_batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from tests.support.launches import DEVICE

HAS_VLLM = importlib.util.find_spec("vllm") is not None


def stand_in(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None,
):  # fmt: skip
    """The parameters of vLLM 0.35's `flash_attn_varlen_func` up to `out`, and what FA2 does with them."""
    assert q.itemsize == 2 and q.dtype == k.dtype == v.dtype and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert k.shape == v.shape and k.ndim == 4 and k.shape[1] % 16 == 0 and q.shape[1] % k.shape[2] == 0
    assert all(tensor.stride(-1) == 1 for tensor in (q, k, v, out, block_table, seqused_k, cu_seqlens_q))
    assert block_table.dtype == seqused_k.dtype == cu_seqlens_q.dtype == torch.int32 and cu_seqlens_k is None
    assert len(block_table) == len(seqused_k) == len(cu_seqlens_q) - 1 and cu_seqlens_q[0] == 0 and return_softmax_lse
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and seqused_k.max() <= max_seqlen_k and out.shape == q.shape
    assert seqused_k.min() > 0, "FA2's early exit for an empty row writes its log-sum-exp out of bounds"
    out.fill_(torch.nan)
    log_totals = torch.full(q.shape[1::-1], torch.nan, device=q.device)
    for row, length in enumerate(seqused_k.tolist()):
        own = slice(*cu_seqlens_q[row : row + 2].tolist())
        keys, values = (
            each[block_table[row]].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1).float()
            for each in (k, v)
        )
        scores = torch.einsum("thd,phd->htp", q[own].float(), keys) * softmax_scale
        if causal:
            scores.masked_fill_(scores.new_ones(scores.shape[1:]).triu(length - scores.shape[1] + 1) > 0, -torch.inf)
        out[own] = torch.einsum("htp,phd->thd", scores.softmax(dim=2), values)
        log_totals[:, own] = scores.logsumexp(dim=2)
    return out, log_totals


TREE = [1, 2, 3], [[96], [97], [96, 98]]
DECODING = [RowInput([4, 1], 16, [0], *TREE), RowInput([2], 0, [0])]
ROWS = {
    "trees": DECODING,
    "prompts among trees": [DECODING[0], RowInput([0, 3], 3, [0] * 18), DECODING[1]],
    "an empty prefix": [RowInput([0], 0, [], [0, 0], [[96], [96, 97]])],
    "an empty prefix beside another": [RowInput([], 0, [], [0], [[96]]), RowInput([3], 9, [], [0], [[97]])],
}


def padded(batch):
    """As a graph for 8 tokens and 4 rows has it."""
    blanks = {"slots": np.full(8, -1), "prefix_lengths": np.full(8, 0), "paths": np.full((8, 3), -1)}
    blanks |= {"page_table": np.full((4, 3), 0), "row_starts": np.full(5, 0), "row_lengths": np.full(4, 1)}
    (buffers := Buffers(blanks | {"tokens": np.full(8, 0)}, DEVICE)).fill(
        {name: getattr(batch, name).cpu().numpy() for name in blanks}
    )
    return replace(batch, **buffers.tensors, extents=(), causal_rows=(), row_bound=4, is_flat=True)


def negated(out, log_totals):
    return out.neg_(), log_totals


def attend(kernels, batch, count):
    kernels.activation_dtype = kernels.cache_dtype = torch.float16
    given, cache = check.Inputs(kernels), kernels.new_cache(7, 2, 16)
    cache.keys.copy_(given.random(112, 2, 16)), cache.values.copy_(given.random(112, 2, 16))
    qkv, rotary = given.random(32, 128)[: len(batch.tokens)], given.exact(32, 16)[: len(batch.tokens)] / 2
    return kernels.attend(qkv, cache, batch, rotary, None)[:count]


@pytest.mark.parametrize("case", [*ROWS, "padded trees", "padded an empty prefix"])
def test_its_first_pass_merges_into_the_references_attention(case, monkeypatch):
    plain, calls, function = build_batch(ROWS[case.removeprefix("padded ")], [], DEVICE), [], stand_in
    if HAS_VLLM and DEVICE.type == "cuda":
        function = import_flash_attention()
    batch = padded(plain) if case.startswith("padded") else plain
    monkeypatch.setattr(Autotuner, "choose", lambda *_: "flash-attention")
    kernels = TritonKernels(DEVICE, torch.float16)
    kernels.flash = FlashPrefix(lambda **keywords: calls.append(keywords) or function(**keywords))
    expected = attend(ReferenceKernels(DEVICE, torch.float16), plain, len(plain.tokens))
    assert check.error_of(attend(kernels, batch, len(plain.tokens)), expected) < 5e-3
    assert [call["causal"] for call in calls] == ([False, True, False] if "prompts" in case else [False])
    assert kernels.fallbacks == []
    if not case.endswith("an empty prefix"):  # A wrong result must show, or the call is not what is used.
        kernels.flash = FlashPrefix(lambda **keywords: negated(*function(**keywords)))
        assert check.error_of(attend(kernels, batch, len(plain.tokens)), expected) > 0.1


def test_it_declines_what_fa2_cannot_do():
    flash, q, batch = (
        FlashPrefix(stand_in),
        torch.zeros(5, 4, 16, dtype=torch.bfloat16),
        build_batch(DECODING, [], HOST),
    )
    assert flash.takes(q, q, batch)
    assert not flash.takes(q, q.to(torch.float8_e4m3fn), batch) and not flash.takes(q.float(), q.float(), batch)
    assert not flash.takes(q.repeat(1, 1, 36), q, batch) and not flash.takes(
        q, q, replace(batch, extents=(), causal_rows=())
    )
    assert not flash.takes(q, q, build_batch([RowInput([0], 0, [0, 0], *TREE)], [], HOST))


@pytest.mark.skipif(not HAS_VLLM, reason="needs the cuda extra")
def test_the_stand_in_has_the_real_signature():
    ours = list(inspect.signature(stand_in).parameters)
    assert list(inspect.signature(import_flash_attention().func).parameters)[: len(ours)] == ours
