"""Drives a drafter by hand, and shows its logits."""

import random
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch

from draftwood import EngineConfig
from draftwood.core.messages.step import Admission, Budget, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.base import DraftRows
from draftwood.drafters.trees.ranking import Ranker
from draftwood.launch.cli.offline import Offline
from tests.support.trees import tree_of


@dataclass
class Request:
    id: int  # Its slot.
    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    sampling: Sampling = field(default_factory=Sampling)


def load_drafter(target, path, **settings):
    """With its weights as they are stored."""
    offline = Offline(EngineConfig(model=target, device="cpu", dtype="float32", disable_light_drafter=True, **settings))
    spec = offline.drafter(speculative_draft_model_path=path)
    drafter = spec.load(offline.kernels())
    drafter.allocate(RequestTable(3, 128), 24)
    return spec, drafter


def admit(drafter, requests, blank_pages=()):
    rows = tuple(Row(request.id, 0, tuple(request.pages)) for request in requests)
    limit = drafter.requests.tokens.shape[1]
    admissions = tuple(Admission(r.id, tuple(r.tokens), len(r.tokens), limit, r.sampling) for r in requests)
    drafter.requests.apply(plan := StepPlan(0, 0, rows, admissions, blank_pages=tuple(blank_pages)))
    drafter.follow(plan)


def append(drafter, request, tokens):
    positions = np.arange(len(request.tokens), len(request.tokens) + len(tokens))
    news = np.full(len(tokens), request.id), positions, np.array(tokens)
    drafter.requests.extend(*news)
    drafter.extend(*news)
    request.tokens += tokens


def candidates(drafter, requests, depths, nodes=11, steered=False):
    rows = np.broadcast_arrays([request.id for request in requests], depths, steered)
    drafts = drafter.propose(DraftRows(*map(np.array, rows)), Budget(99, nodes, 0.0))
    return [tree_of(drafts, row, request.tokens[-1]) for row, request in enumerate(requests)]


def propose(drafter, requests, depth, nodes=11):
    """The candidates, and for each row of logits its request, the drafts above it, its position, and the row."""
    seen, rank = [], Ranker.rank

    def spy(ranker, search, inputs, logits, levels, branches, k):
        fan = len(logits) // len(requests)
        for node, row in enumerate(logits.clone()):
            request, level = requests[node // fan], levels[node % len(levels)]
            seen.append(
                (request, () if branches is None else tuple(branches[node].tolist()), len(request.tokens) + level, row)
            )
        return rank(ranker, search, inputs, logits, levels, branches, k)

    # Branches are kept only for penalties.
    with mock.patch.object(Ranker, "rank", spy), mock.patch.object(type(drafter._ranker.penalties), "is_in_use", True):
        found = candidates(drafter, requests, depth, nodes)
    return found, [each for each in seen if len(found[requests.index(each[0])].tree) > 1]


def rounds(spec, drafter, count=5, skip=(), sampling=None):
    """Three requests with random tokens and hidden states. Prompts come in chunks, then each step accepts 0 to 3.

    Before each step, yields the requests, their hidden states, and the positions of the steps that were skipped.
    """
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    pages = rng.sample(range(24), 24)
    requests = [
        Request(i, rng.choices(range(258), k=size), pages[8 * i : 8 * i + 8], sampling or Sampling())
        for i, size in enumerate([1, 30, 47])
    ]
    hidden = torch.stack([3 * torch.randn(128, len(spec.taps), 56, generator=generator) for _ in requests])
    unseen = [[] for _ in requests]

    def ingest(spans):
        slots, positions = Spans.of(spans).positions()
        drafter.ingest(slots, positions, hidden[slots, positions])

    admit(drafter, requests)
    for start in range(0, 47, 13):
        ingest([(r.id, start, min(start + 13, len(r.tokens))) for r in requests if start < len(r.tokens)])
    for request in requests:
        append(drafter, request, [rng.randrange(258)])
    for step in range(count):
        yield requests, [each[: len(r.tokens) - 1] for r, each in zip(requests, hidden, strict=True)], unseen
        spans = []
        for request in requests:
            start = len(request.tokens) - 1
            append(drafter, request, rng.choices(range(258), k=rng.randint(1, 4)))
            spans.append((request.id, start, len(request.tokens) - 1))
            unseen[request.id] += range(*spans[-1][1:]) if step in skip else ()
        if step not in skip:
            ingest(spans)
