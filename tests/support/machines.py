"""The budget policy and the drafter's calibration on machines that we lack, on a simulated clock."""

import functools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from draftwood import EngineConfig
from draftwood.cluster.speculation.budget import Load
from draftwood.cluster.speculation.control import SpeculationControl
from draftwood.core.drafts import concatenate
from draftwood.core.messages.step import Proposal, Row, StepOutcome, StepPlan, StepTiming
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Candidates, Source, TokenTree
from draftwood.drafters.dflash.ddtree import grow_ddtree
from draftwood.drafters.trees.calibration import Calibration
from draftwood.workers.draft.selection import choose_drafts
from tests.support.drafters import Scripted
from tests.support.trees import drafts_of, paths

ROW_NODES, CONTEXT, NOISE, PHASE_SECONDS = 15, 1000, 0.1, 60
GOOD, FAIR, USELESS = 1.0, 0.6, 0.03  # How often the drafter is right, over how often it claims to be.
PHASES = [(1, GOOD), (32, GOOD), (4, GOOD), (4, USELESS), (64, FAIR), (2, FAIR), (32, USELESS), (8, GOOD)]
_SAMPLED_ROWS = 4  # The other rows of a step are copies of these.


def _tree(rng):
    favourites = [rng.betavariate(3, 1.6) for _ in range(6)]
    logs = [sorted(np.log([p, (1 - p) * 0.4, (1 - p) * 0.15]).tolist(), reverse=True) for p in favourites]
    tree = grow_ddtree(logs, [[1, 2, 3]] * 6, ROW_NODES)
    sources = (Source.TARGET, *[Source.MODEL] * ROW_NODES)
    return Candidates(TokenTree((0, *tree.token_ids), tree.parents, sources), (1.0, *np.exp(tree.log_probs).tolist()))


TREES = [_tree(random.Random(seed)) for seed in range(200)]  # Each has its nodes best first.
_DRAFTS = [drafts_of([tree]) for tree in TREES]


@functools.cache
def chances(quality):
    """[trees, nodes], without the roots."""
    return np.array(
        [np.array(each.accept_probs) * quality ** np.array([*map(len, paths(each.tree))]) for each in TREES]
    )[:, 1:]


@dataclass(frozen=True)
class Machine:
    verify: Callable[[int], float]  # Milliseconds, by tokens.
    draft: Callable[[int], float]  # By rows.

    def fixed_rate(self, rows, quality, nodes):
        """With each row's best so many nodes."""
        tokens = rows * (1 + chances(quality)[:, :nodes].sum(axis=1).mean())
        return 1e3 * tokens / (self.verify(rows * (1 + nodes)) + self.draft(rows) * (nodes > 0))


def _bucket(tokens):
    return next(
        (size for size in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384) if size >= tokens), tokens
    )


def _as_reported():
    """SGLang on 8 RTX PRO 6000 cards: 72 tokens/s for one request. At 32, 773 plain and 354 with whole trees."""
    whole = 1e3 * 32 * (1 + chances(GOOD).sum(axis=1).mean()) / 354 - 10
    times = [1e3 / 72, 1e3 * 32 / 773, whole, 2 * whole]
    return Machine(lambda tokens: float(np.interp(tokens, [1, 32, 512, 1024], times)), lambda rows: 2 + rows / 4)


MACHINES = {
    "memory-bound": Machine(lambda tokens: 12 + 0.02 * max(_bucket(tokens), 64), lambda rows: 1.5 + 0.02 * rows),
    "compute-bound": Machine(lambda tokens: 6 + 1.5 * tokens, lambda rows: 0.5 + 0.4 * rows),
    "as reported": _as_reported(),
}


@dataclass
class Phase:
    rows: int
    quality: float
    tokens: float = 0.0
    seconds: float = 0.0
    switches: int = 0  # Between on and off. A probe is none.
    drafting_steps: int = 0
    steps: int = 0

    def ratios(self, machine):
        """Its rate over the best fixed size's, and over plain decoding's."""
        fixed = [machine.fixed_rate(self.rows, self.quality, nodes) for nodes in range(ROW_NODES + 1)]
        return self.tokens / self.seconds / max(fixed), self.tokens / self.seconds / fixed[0]


def _continuation(found, quality, rng):
    """Tokens that follow the tree as often as they should, and then leave it."""
    node, tokens = 0, []
    while True:
        draw = rng.random()
        for child in (child for child, parent in enumerate(found.tree.parents) if parent == node):
            if (draw := draw - quality * found.accept_probs[child] / found.accept_probs[node]) < 0:
                node = child
                tokens.append(found.tree.tokens[child])
                break
        else:
            return [*tokens, 0]


@functools.cache
def _rows(count, drafting):
    return tuple(Row(row, depth=int(row < drafting)) for row in range(count))


def simulate(machine, seed):
    """Tokens are counted at their expected value, which takes the luck out of the comparison.

    The policy hears of each step only after it has decided the next, as with two plans in flight.
    """
    requests, unheard = RequestTable(_SAMPLED_ROWS, 1 << 20), deque()
    rng, calibration, step, was_on, results = random.Random(seed), Calibration(requests), 0, True, []
    control = SpeculationControl(SimpleNamespace(config=EngineConfig(), drafter=Scripted(tree_size=ROW_NODES + 1)))

    def noisy(milliseconds):
        return milliseconds / 1e3 * rng.lognormvariate(-(NOISE**2) / 2, NOISE)

    for rows, quality in PHASES:
        results.append(phase := Phase(rows, quality))
        load = Load(rows, rows, 0, CONTEXT, 0, 200 * rows)
        while phase.seconds < PHASE_SECONDS:
            decision, size, gained, wait, proposal = control.decide(load), 0, 0.0, 0.0, None
            drafting = (decision.rows or rows) if decision else 0
            if decision:
                picks = [rng.randrange(len(TREES)) for _ in range(min(drafting, _SAMPLED_ROWS))]
                scored = concatenate([_DRAFTS[pick].with_rows(row) for row, pick in enumerate(picks)])
                found, copies = calibration.apply(scored), drafting // len(picks)
                everyone = concatenate([found.with_rows(found.rows + copy * len(picks)) for copy in range(copies)])
                chosen, histogram = choose_drafts(everyone, decision.budget, np.ones(drafting, int))
                size, order = len(chosen), np.argsort(-found.scores, kind="stable")
                gained = chances(quality)[picks].ravel()[order].repeat(copies)[:size].sum()
                calibration.learn(step, np.arange(len(picks)), scored)
                for slot, pick in enumerate(picks):
                    tokens = np.array(_continuation(TREES[pick], quality, rng))
                    requests.extend(np.full(len(tokens), slot), requests.lengths[slot] + np.arange(len(tokens)), tokens)
                proposal = Proposal(0, step, 0.0, wait := noisy(machine.draft(drafting)), histogram)
            seconds = wait + noisy(machine.verify(rows + size))
            plan = StepPlan(0, step, _rows(rows, drafting), budget=decision.budget if decision else None)
            timing = StepTiming(busy=seconds - wait, idle=wait)
            unheard.append((load, plan, StepOutcome(0, step, (), rows, rows + size, timing, (), proposal)))
            if len(unheard) > 1:
                control.observe(*unheard.popleft())
            is_on, step = control.policy._mode is not None, step + 1
            phase.tokens, phase.seconds = phase.tokens + rows + gained, phase.seconds + seconds
            phase.switches, was_on = phase.switches + (is_on != was_on), is_on
            phase.steps, phase.drafting_steps = phase.steps + 1, phase.drafting_steps + bool(decision)
    return results
