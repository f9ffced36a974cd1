"""Made-up steps that a worker takes before it is ready, on a small cache that it then gives back.

They compile and check each kernel, so that no request waits for that. The largest show how much memory a step needs.
"""

import random
from collections.abc import Sequence

import numpy as np
import torch

from draftwood.core.config import PAGE_SIZE, mask_words, pages_for
from draftwood.core.drafts import Drafts
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Admission, Budget, Masks, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.core.requests.sampling import MAX_TOP_LOGPROBS
from draftwood.core.tree import Source
from draftwood.drafters.base import Drafter, DraftRows
from draftwood.kernels.group import Group
from draftwood.kernels.guard import Guard
from draftwood.kernels.interface import Kernels
from draftwood.models.base import Model
from draftwood.workers.memory import Peak
from draftwood.workers.resolved_config import ResolvedConfig
from draftwood.workers.target.graph_runner import open_runner
from draftwood.workers.target.hidden_window import WINDOW_BYTES
from draftwood.workers.target.overlap import choose_overlap
from draftwood.workers.target.runner import StepRunner

# Kernels change their tiles at powers of two up to 64 tokens.
_PROMPT_SIZES = (1, 2, 4, 8, 16, 32, 64)
_TREE_SIZES = (2, 4, 8, 17, 33)
_MANY_TOKENS = 33
_SHARED_PAGES = 17  # Enough context for attention to split it.

_FAVOURITE = 0  # The token that the target is made to draw, so that drafts of it are accepted.
_PLAIN = Sampling(logit_bias=((_FAVOURITE, 1e4),))
_COSTLY = Sampling(1, 1.0, top_p=0.9, repetition_penalty=1.1, logit_bias=_PLAIN.logit_bias, top_logprobs=20)


_Request = tuple[int, int, Sampling, Sequence[int]]  # Its cached tokens, all its tokens, and its pages.


class _Requests:
    """Every rank makes the same ones. Decoding requests read the same first pages, and write to pages of their own."""

    def __init__(self, resolved: ResolvedConfig, own_states: int = 0) -> None:
        config, drafter = resolved.config, resolved.drafter
        longest = min(resolved.context_length, config.max_total_tokens or resolved.context_length)
        self.tree_size, self.depth = (drafter.tree_size, drafter.depth) if drafter else (1, 0)
        self.most_rows, self.longest_prompt = config.max_running_requests, min(resolved.prefill_size, longest)
        self._vocab_size, self._own_states = resolved.target.architecture.vocab_size, own_states
        self._shared = min(_SHARED_PAGES, max(longest // PAGE_SIZE - 2, 0))
        self._own = pages_for(4 + self.depth)
        self._first_prompt_page = self._shared + self.most_rows * self._own
        self._prompt_pages = pages_for(self.longest_prompt + 2 + self.depth)
        self.num_pages = self._first_prompt_page + self._prompt_pages
        self._length = max(longest, PAGE_SIZE * max(self._shared + self._own, self._prompt_pages))
        self._random = random.Random(0)

    @property
    def prompt_sizes(self) -> list[int]:
        return [*(size for size in _PROMPT_SIZES if size < self.longest_prompt), self.longest_prompt]

    def table(self) -> RequestTable:
        """No smaller than the one that will serve."""
        return RequestTable(self.most_rows, self._length)

    def prompt(self, length: int, sampling: Sampling) -> _Request:
        return 0, length, sampling, range(self._first_prompt_page, self.num_pages)

    def decoding(self, count: int, sampling: Sampling, *, has_prefix: bool = True) -> list[_Request]:
        """Each has two tokens on its own pages."""
        firsts, shared = range(self._shared, self._shared + count * self._own, self._own), self._shared * has_prefix
        pages = ([*range(shared), *range(first, first + self._own)] for first in firsts)
        return [(shared * PAGE_SIZE + 1, shared * PAGE_SIZE + 2, sampling, each) for each in pages]

    def plan(self, requests: Sequence[_Request], *, masked: bool = False, scores: bool = False) -> StepPlan:
        """Admits them, and runs all their tokens. If it `scores`, it does so at every position of the prompts."""
        rows, admissions = [], []
        for slot, (cached, length, sampling, pages) in enumerate(requests):
            states = (0, 1 + slot % self._own_states) if self._own_states else None
            tokens = tuple(self._random.choices(range(1, self._vocab_size), k=length))
            admissions.append(Admission(slot, tokens, length, self._length, sampling, cached, states))
            scored = (0, length, MAX_TOP_LOGPROBS) if scores and not cached else None
            rows.append(Row(slot, 0, tuple(pages), (cached, length), self.depth, masked, scored=scored))
        return StepPlan(-1, -1, tuple(rows), tuple(admissions), blank_pages=tuple(range(self.num_pages)))

    def trees(self, rows: int, size: int) -> Drafts:
        """For each, a chain that will be accepted, and siblings of its first node."""
        count = min(size, self._vocab_size) - 1
        nodes, numbers = np.tile(np.arange(count), rows), np.arange(rows * count)
        in_chain = nodes < self.depth
        tokens, parents = np.where(in_chain, _FAVOURITE, nodes), np.where(in_chain & (nodes > 0), numbers - 1, -1)
        return Drafts.of(numbers // max(count, 1), tokens, parents, 1 + nodes * in_chain, Source.MODEL, 1)


def warm_up_rank(resolved: ResolvedConfig, model: Model, guard: Guard, group: Group, taps: Sequence[int]) -> int | None:
    """Returns the bytes that it needs beside the weights and the cache. All ranks must call it."""
    kernels, is_recurrent = guard.kernels, resolved.target.architecture.is_recurrent
    if not _needs_warm_up(kernels):
        return None
    tree_size = resolved.drafter.tree_size if resolved.drafter else 1
    # A state is large, so only the rows that are checked get their own. The others' results do not matter.
    rows = min(resolved.config.max_running_requests, -(-_MANY_TOKENS // tree_size))
    made = _Requests(resolved, (rows + 1) * is_recurrent)
    size, split = Allocate(made.num_pages, (rows + 2) * is_recurrent), model.split
    allow_all = b"\xff" * 4 * mask_words(model.head.vocab_size)

    def step(runner: StepRunner, decoding: list[_Request], nodes: int, *prompts: int, masked: bool = False) -> None:
        decoding = decoding[: made.most_rows - len(prompts)]
        plan = made.plan([*decoding, *(made.prompt(length, _COSTLY) for length in prompts)], masked=masked, scores=True)
        drafts = made.trees(len(decoding), nodes)
        choices = tuple((0,) * (1 + count) for count in np.bincount(drafts.rows, minlength=len(plan.rows)).tolist())
        runner.verify(plan, drafts, Masks(-1, -1, (allow_all,) * sum(map(len, choices)), choices) if masked else None)

    runner = StepRunner(model, kernels, group, made.table(), size, resolved.max_nodes, taps)
    with guard:
        for length in made.prompt_sizes:
            step(runner, [], 1, length)
        for nodes in (nodes for nodes in _TREE_SIZES if nodes <= tree_size):
            step(runner, made.decoding(1, _PLAIN), nodes)
            step(runner, made.decoding(1, _PLAIN), nodes, min(made.longest_prompt, _PROMPT_SIZES[-1]))
        step(runner, made.decoding(rows, _COSTLY), tree_size, masked=True)
        if split:
            with split.without_gathering():
                step(runner, [], 1, min(made.longest_prompt, _PROMPT_SIZES[-1]))
    if kernels.device.type != "cuda":
        return None

    del runner
    peak = Peak(kernels.device)
    choose_overlap(model, kernels, group, resolved.prefill_size)
    runner = open_runner(resolved, model, kernels, group, made.table(), size, taps)
    whole, rest = divmod(resolved.prefill_size, made.longest_prompt)
    prompts = [*[made.longest_prompt] * whole, *[rest] * bool(rest)][: made.most_rows]
    step(runner, made.decoding(made.most_rows, _COSTLY), tree_size, masked=True)
    step(runner, made.decoding(made.most_rows, _COSTLY), tree_size, *prompts, masked=True)
    if split:
        with split.without_gathering():  # As when the prompts continue long contexts.
            step(runner, made.decoding(made.most_rows, _COSTLY), tree_size, *prompts, masked=True)
    working_bytes = peak.bytes() + 2 * WINDOW_BYTES["cuda"] * bool(taps)  # The window, and a backlog from it.
    if split:  # One layer's entries of the longest context, and this rank's part of them.
        working_bytes += (group.size + 1) * split.most_sent * PAGE_SIZE * model.caches[0].costs.token
    kernels.end_tuning()
    del runner
    model.allocate(1, 0, 1)
    torch.cuda.empty_cache()
    return working_bytes


def warm_up_drafter(resolved: ResolvedConfig, drafter: Drafter, guard: Guard) -> int | None:
    """As `warm_up_rank`."""
    spec, kernels, made = resolved.drafter, guard.kernels, _Requests(resolved)
    if not (spec and _needs_warm_up(kernels)):
        return None
    budget, table = Budget(made.most_rows * (spec.tree_size - 1), spec.tree_size - 1), made.table()

    def step(requests: list[_Request]) -> None:
        """The target has just run each one's prompt, and drawn a token."""
        table.apply(plan := made.plan(requests))
        drafter.follow(plan)
        slots = np.arange(len(requests))
        spans = Spans(slots, slots * 0, table.lengths[slots])
        table.extend(*(news := (slots, spans.ends, np.full(len(slots), _FAVOURITE))))
        drafter.extend(*news)
        if spec.taps:
            shape = int(spans.ends.sum()), len(spec.taps), resolved.target.architecture.hidden_size
            drafter.ingest(*spans.positions(), torch.ones(shape, dtype=kernels.activation_dtype, device=kernels.device))
        else:
            drafter.read_prompts(spans)
        drafter.propose(DraftRows(slots, np.full(len(slots), spec.depth), slots >= 0), budget)

    drafter.allocate(table, made.num_pages)
    with guard:
        for length in made.prompt_sizes:
            step([made.prompt(length, _PLAIN)])
        step(made.decoding(min(made.most_rows, -(-_MANY_TOKENS // spec.width)), _COSTLY, has_prefix=False))
    if kernels.device.type != "cuda":
        return None

    drafter.allocate(RequestTable(1, 1), 1)
    peak = Peak(kernels.device)
    drafter.allocate(table, made.num_pages)
    drafter.capture(resolved.graph_rows)
    step([made.prompt(made.longest_prompt, _COSTLY)])
    step(made.decoding(made.most_rows, _COSTLY, has_prefix=False))
    working_bytes = peak.bytes() + WINDOW_BYTES["cuda"] * bool(spec.taps)  # A backlog from rank 0.
    working_bytes += drafter.idle_bytes
    kernels.end_tuning()
    drafter.allocate(RequestTable(1, 1), 1)
    torch.cuda.empty_cache()
    return working_bytes


def _needs_warm_up(kernels: Kernels) -> bool:
    return kernels.compiles_by_shape or kernels.device.type == "cuda"
