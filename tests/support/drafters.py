"""Scripted drafters. Ray workers import this module too, so it stays light."""

import os
import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from draftwood.core.drafts import NO_DRAFTS, concatenate, merge
from draftwood.core.request_table import Spans
from draftwood.drafters.base import Drafter, DrafterSpec
from draftwood.workers.distributed import link
from draftwood.workers.distributed.channel import Channel
from tests.support.trees import chain


@dataclass(frozen=True, kw_only=True)
class Scripted(DrafterSpec):
    """Knows some whole texts, and proposes what follows in them ("right"), anything else ("wrong"), or both ("random").

    Each of `decoys` is also proposed, ahead of the rest, at every depth.
    With taps, it saves each span's hidden states into `record`.
    """

    name: str = "SCRIPTED"
    tree_size: int = 24
    depth: int = 6
    width: int = 3
    manner: str = "right"
    texts: Sequence[Sequence[int]] = ()
    decoys: Sequence[Sequence[int]] = ()
    vocab_size: int = 258
    record: str | None = None
    stall_seconds: float = 0.0
    pass_seconds: float = 0.0
    crashes: bool = False
    dies_while_file_exists: str | None = None  # Between announcing its trees and sending them. It removes the file.

    def load(self, kernels):
        return _ScriptedDrafter(self)


class _ScriptedDrafter(Drafter):
    def __init__(self, spec):
        self.spec, self.random, self.spans, self.stall = spec, random.Random(0), [], spec.stall_seconds

    def ingest(self, slots, positions, hidden):
        if self.spec.record:
            spans = Spans.joining(slots, positions)
            parts = zip(
                spans.slots, spans.starts.tolist(), hidden.split((spans.ends - spans.starts).tolist()), strict=True
            )
            self.spans += [(self.requests.text(slot).tolist(), start, part) for slot, start, part in parts]
            torch.save(self.spans, f"{self.spec.record}.new")
            Path(f"{self.spec.record}.new").replace(self.spec.record)

    def propose(self, rows, budget):
        if self.spec.crashes:
            raise ZeroDivisionError("scripted crash")
        if self.spec.dies_while_file_exists and os.path.exists(self.spec.dies_while_file_exists):
            os.remove(self.spec.dies_while_file_exists)
            link._INLINE_BYTES = -1
            Channel.send = lambda *call, send=Channel.send: (send(*call), os.kill(os.getpid(), signal.SIGKILL))
        time.sleep(self.stall + self.spec.pass_seconds)
        self.stall = 0.0
        texts = (self.requests.text(slot).tolist() for slot in rows.slots)
        return merge(
            concatenate([NO_DRAFTS, *(each for row, text in enumerate(texts) for each in self._chains(row, text))])
        )

    def _chains(self, row, tokens):
        spec, rng = self.spec, self.random
        known = next((text[len(tokens) :] for text in spec.texts if list(text[: len(tokens)]) == tokens), [])
        truth = [*known, *[0] * spec.depth][: spec.depth]
        if spec.manner == "random":
            branches = [
                [
                    *truth[: rng.randrange(spec.depth)],
                    *(rng.randrange(spec.vocab_size) for _ in range(rng.randrange(3))),
                ]
                for _ in range(rng.randrange(6))
            ]
        else:
            branches = [[(token + (spec.manner == "wrong")) % spec.vocab_size for token in truth]]
        branches[:0] = [[*truth[:depth], *decoy] for depth in range(spec.depth) for decoy in spec.decoys]
        return [
            chain(branch, sorted((rng.uniform(0.5, 1) for _ in branch), reverse=True), row=row) for branch in branches
        ]
