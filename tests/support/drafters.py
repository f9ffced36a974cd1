"""Scripted drafters. Ray workers import this module too, so it stays light."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from draftwood.drafters.base import Drafter, DrafterSpec
from draftwood.models.llama import LlamaArchitecture
from draftwood.tree import Candidates, Source, merge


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
    crashes: bool = False

    def load(self, kernels):
        return _ScriptedDrafter(self)


class _ScriptedDrafter(Drafter):
    def __init__(self, spec):
        self.spec, self.random, self.spans, self.stall = spec, random.Random(0), [], spec.stall_seconds

    def ingest(self, spans, hidden):
        if self.spec.record:
            parts = hidden.split([span.end - span.start for span in spans])
            self.spans += [
                ([*span.request.tokens, *span.settled], span.start, part)
                for span, part in zip(spans, parts, strict=True)
            ]
            torch.save(self.spans, f"{self.spec.record}.new")
            Path(f"{self.spec.record}.new").replace(self.spec.record)

    def propose(self, rows, budget):
        if self.spec.crashes:
            raise ZeroDivisionError("scripted crash")
        time.sleep(self.stall)
        self.stall = 0.0
        return [self._tree(row.request.tokens) for row in rows]

    def _tree(self, tokens):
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
        chains = [
            Candidates.chain(
                tokens[-1], branch, sorted((rng.uniform(0.5, 1) for _ in branch), reverse=True), Source.MODEL
            )
            for branch in branches
        ]
        return merge(tokens[-1], chains)


@dataclass(frozen=True, kw_only=True)
class Dissenting(LlamaArchitecture):
    """A model whose rank 1 swaps the root's two best logits in its third pass."""

    def build(self, loader):
        model, passes = super().build(loader), []
        forward = model.forward

        def dissent(batch, taps=()):
            logits, hidden = forward(batch, taps)
            passes.append(batch)
            if loader.group.rank == 1 and len(passes) == 3:
                best = logits[0].topk(2)
                logits[0, best.indices.flip(0)] = best.values
            return logits, hidden

        model.forward = dissent
        return model


def dissenting(blueprint):
    architecture = Dissenting(**vars(blueprint.target.architecture))
    return replace(blueprint, target=replace(blueprint.target, architecture=architecture))
