"""Chooses the draft mode and tree size that decode fastest, which may be no drafts at all. It reads no clock.

A node is verified if the tokens that it is expected to bring exceed the running rate times the time that it adds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from draftwood.cluster.speculation.costs import SIZES, CostCurve, Shape
from draftwood.core.acceptance import histogram
from draftwood.core.messages.step import Budget, Proposal

_MIN_ACCEPT_PROB = 0.02
_PREDICTED = 0.8  # What a prediction's nodes are taken to be worth until they have been tried.
# Estimates wobble by a few percent. So another mode is taken at once only if it is much faster, and otherwise when its
# lead beyond a margin has added up to the time of so many steps.
_URGENT, _MARGIN_ON, _MARGIN_OFF, _MOST_REGRET = 1.1, 1.02, 1.005, 4.0
_FAIR_TRIAL = 16  # Rows. A few hard tokens, as at the start of an answer, would otherwise end a mode for seconds.
_REVIEW_STEPS = 4
_USUAL_GAIN = 0.15

_PROBE_SHARE = 0.005  # Of the time, that each kind of probe may lose.
_PROBE_STEPS, _PROBE_ROWS = 3, 4
_SIZE_GAP, _MODE_GAP = 16, 48  # The fewest steps between two probes of a kind.
_READING_HALF_LIFE = 300.0  # Seconds. While the model reads no prompts, what that once cost is doubted more and more.
_OPTIMISM = 1.5  # Standard deviations by which a size that is tried may be cheaper than it seems.


class Load(NamedTuple):
    """What the scheduler knows before a step."""

    decoding: int = 1
    rows: int = 1  # That will decode once the prompts are through.
    prompt_tokens: int = 0  # In this step.
    context: float = 0.0
    draft_backlog: int = 0  # Tokens that the drafter's model would have to read first.
    remaining: int = 1  # Tokens that the running requests may still generate.
    spare_nodes: int = 0  # That a prediction's run may take beyond its row's tree.

    @property
    def shape(self) -> tuple[int, ...]:
        """A decision stands while this does."""
        return self.decoding, self.rows, self.prompt_tokens, self.spare_nodes


class DraftDecision(NamedTuple):
    budget: Budget
    rows: int | None = None  # Only so many of the decoding rows draft.
    reads_all: bool = False  # The draft model takes in every row's tokens, whether that row drafts or not.


@dataclass(eq=False)
class _DraftMode:
    """Drafting with the draft model, or with n-grams and grammars alone."""

    uses_model: bool
    histogram: NDArray  # For each row, on average.
    weight: float = 2.0  # The rows behind that average.
    step: int = 0  # Of its latest proposal.
    cost: CostCurve = field(default_factory=CostCurve)  # Of drafting, by rows.
    usual: NDArray = field(init=False)  # The histogram at the ends of recent answers, on average.

    def __post_init__(self) -> None:
        self.usual = self.histogram.copy()

    def seconds(self, rows: int, context: float) -> float:
        return float(self.cost.seconds(rows, Shape(rows, context))) if self.cost.is_known else 0.0

    def tokens(self, rows: int, nodes: NDArray) -> NDArray:
        counts, gains = self.histogram.reshape(2, -1)
        return rows * (1 + np.interp(nodes / rows, [0, *counts], [0, *gains]))


class _Option(NamedTuple):
    mode: _DraftMode | None
    nodes: int
    seconds: float  # Of a step.
    rate: float  # Tokens a second, after the drafter's work on prompts.


@dataclass
class _Probe:
    decision: DraftDecision | None
    rows: int
    steps: int = _PROBE_STEPS

    def suits(self, load: Load) -> bool:
        """A size needs the very batch that it was chosen for. A mode only needs its few rows."""
        if self.decision and self.decision.rows:
            return self.steps > 0 and load.decoding >= self.decision.rows
        return self.steps > 0 and load.rows == self.rows and not load.prompt_tokens


class BudgetPolicy:
    def __init__(self, row_nodes: int, *, has_model: bool, has_lookups: bool) -> None:
        self._row_nodes, self._pass_cost = row_nodes, CostCurve()
        self._modes = [_DraftMode(True, np.array(histogram([0.1, 0.2, 0.35, 0.65])))] * has_model
        self._modes += [
            _DraftMode(False, np.array(histogram([0.1, 0.2]), float) * (0.5 if has_model else 2))
        ] * has_lookups
        self._mode: _DraftMode | None = self._modes[0]
        self._token_seconds = self._reported = 0.0  # For the drafter to read a token.
        self._prompts, self._answers, self._finished = 0.0, 256.0, 1.0  # Decaying totals of finished requests.
        self._step, self._prepared, self._regret, self._rows = 0, 0, 0.0, 1
        self._clock = 0.0
        self._probed: dict[_DraftMode | None, tuple[int, float]] = {}  # The step and the clock; `None` is for sizes.
        self._probe: _Probe | None = None
        self._latest: tuple[tuple[int, ...], int, DraftDecision | None] | None = None

    @property
    def answer_length(self) -> float:
        return self._answers / self._finished

    def decide(self, load: Load) -> DraftDecision | None:
        if self._probe and self._probe.suits(load):
            self._probe.steps -= 1
            return self._probe.decision
        self._probe = None
        if self._latest is None or self._latest[0] != load.shape:
            self._reconsider(load)
        assert self._latest
        return self._latest[2]

    def expected_nodes(self, load: Load) -> int:
        """What `decide` would spend, without deciding."""
        return self._choose(self._options(load)).nodes

    def observe_pass(self, load: Load, tokens: int, rows: int, seconds: float, draft_seconds: float) -> None:
        """A step, with its time apart from and for drafting."""
        self._pass_cost.observe(tokens, Shape(rows, load.context, load.prompt_tokens > 0), seconds)
        self._step += 1
        self._clock += seconds + draft_seconds
        if not (self._mode and self._mode.uses_model):
            self._token_seconds *= 0.5 ** ((seconds + draft_seconds) / _READING_HALF_LIFE)

    def prepare(self, load: Load) -> None:
        """Bring the decision up to date for the next step, while this one runs."""
        if load.decoding and self._step - self._prepared >= _REVIEW_STEPS and not self._probe:
            self._prepared, options = self._step, self._reconsider(load)
            if self._pass_cost.is_known:
                self._probe = self._probe_size(load, options[self._mode]) or self._probe_mode(load, options)

    def observe_drafts(self, load: Load, uses_model: bool, rows: int, proposal: Proposal, seconds: float) -> None:
        mode = next(mode for mode in self._modes if mode.uses_model == uses_model)
        mode.cost.observe(rows, Shape(rows, load.context), seconds)
        if proposal.token_seconds != self._reported:
            self._token_seconds = self._reported = proposal.token_seconds
        if proposal.histogram:
            mode.weight = mode.weight * 0.5 ** ((self._step - mode.step) / 64 + rows / 256) + rows
            mode.histogram += (np.array(proposal.histogram) - rows * mode.histogram) / mode.weight
            mode.step = self._step

    def expect_prediction(self, rows: int) -> None:
        """One of so many rows has come with a prediction. A probe would take too long to find that it pays."""
        run = np.array(histogram(np.full(self._row_nodes, _PREDICTED))) / rows
        for mode in self._modes:
            mode.histogram, mode.weight = np.maximum(mode.histogram, run), min(mode.weight, 2.0 * rows)
        self._latest = self._probe = None

    def observe_answer(self, prompt_tokens: int, answer_tokens: int) -> None:
        self._prompts = 0.9 * self._prompts + prompt_tokens
        self._answers, self._finished = 0.9 * self._answers + answer_tokens, 0.9 * self._finished + 1
        # Answers differ widely in how well they are drafted, so a mode that one has ended is hoped to suit the next.
        for mode in self._modes:
            mode.usual += _USUAL_GAIN * (mode.histogram - mode.usual)
            if mode is not self._mode:
                mode.histogram += (mode.usual - mode.histogram) / self._rows

    def _reconsider(self, load: Load) -> dict[_DraftMode | None, _Option]:
        options, self._rows = self._options(load), load.rows
        lead = max(
            option.rate / options[self._mode].rate - (_MARGIN_ON if mode else _MARGIN_OFF)
            for mode, option in options.items()
            if mode is not self._mode
        )
        steps = min(self._step - self._latest[1], _REVIEW_STEPS + _PROBE_STEPS) if self._latest else 0
        self._regret = max(self._regret + steps * lead, 0.0)
        if (chosen := self._choose(options)).mode is not self._mode:
            self._mode, self._regret = chosen.mode, 0.0
        decision = DraftDecision(self._budget_for(load, chosen)) if chosen.mode else None
        self._latest = load.shape, self._step, decision
        return options

    def _choose(self, options: dict[_DraftMode | None, _Option]) -> _Option:
        current, best = options[self._mode], max(options.values(), key=lambda option: option.rate)
        is_urgent = best.rate > _URGENT * current.rate and (not current.mode or current.mode.weight >= _FAIR_TRIAL)
        return best if is_urgent or self._regret > _MOST_REGRET else current

    def _options(self, load: Load) -> dict[_DraftMode | None, _Option]:
        """Each mode at its best size, for steps without prompts."""
        nodes = self._sizes(load.rows, load.rows, load.spare_nodes)
        seconds = self._pass_seconds(load.rows + nodes, Shape(load.rows, load.context))
        options: dict[_DraftMode | None, _Option] = {None: _Option(None, 0, seconds[0], load.rows / seconds[0])}
        for mode in self._modes:
            rates, total = self._rates(mode, load, nodes, seconds)
            best = int(rates.argmax())
            options[mode] = _Option(mode, int(nodes[best]), total[best], rates[best])
        return options

    def _rates(self, mode: _DraftMode, load: Load, nodes: NDArray, pass_seconds: NDArray) -> tuple[NDArray, NDArray]:
        tokens, seconds, reading = mode.tokens(load.rows, nodes), pass_seconds, 0.0
        if self._pass_cost.is_known:
            seconds = pass_seconds + mode.seconds(load.rows, load.context)
            # A lone request's prompt is read once. In a batch, new prompts keep coming.
            ratio = max(
                load.draft_backlog / max(load.remaining, 1), self._prompts / self._answers * (1 - 1 / load.rows)
            )
            reading = mode.uses_model * self._token_seconds * ratio
        return tokens / (seconds + reading * tokens), seconds

    def _sizes(self, tokens: int, rows: int, spare: int) -> NDArray:
        """Numbers of nodes to add to a pass of so many tokens, from 0."""
        most, added = rows * self._row_nodes + spare, SIZES - tokens
        few = [size for size in (1, 2, 4, 8) if tokens >= 12 and size < min([most, *added[added > 0][:1]])]
        return np.array([0, *few, *added[(added > 0) & (added < most)], most])

    def _pass_seconds(self, tokens: NDArray, shape: Shape) -> NDArray:
        return np.maximum.accumulate(self._pass_cost.seconds(tokens, shape))

    def _budget_for(self, load: Load, option: _Option, rows: int | None = None) -> Budget:
        assert option.mode
        rate = float(option.mode.tokens(load.rows, np.array(option.nodes))) / option.seconds
        decoding = max(load.decoding, 1)
        tokens = load.prompt_tokens + decoding
        nodes = self._sizes(tokens, rows or decoding, load.spare_nodes)
        seconds = self._pass_seconds(tokens + nodes, Shape(decoding, load.context, load.prompt_tokens > 0))
        nodes, costs = nodes[1:], rate * (seconds[1:] - seconds[0])
        costs = np.maximum(costs, _MIN_ACCEPT_PROB * nodes)
        offers = tuple(zip(nodes.tolist(), costs.tolist(), strict=True))
        return Budget(
            offers[-1][0], self._row_nodes, float((costs / nodes).min()), offers, rate, option.mode.uses_model
        )

    def _probe_size(self, load: Load, current: _Option) -> _Probe | None:
        """Try a size, or no drafting, that would be faster if its cost were as low as it still may be."""
        if load.prompt_tokens or not self._may_probe(None, 0):
            return None
        shape, now = Shape(load.rows, load.context), load.rows + current.nodes
        nodes = self._sizes(load.rows, load.rows, load.spare_nodes)
        nodes = nodes[load.rows + nodes <= 2 * now + 2]
        sizes, seconds = load.rows + nodes, self._pass_seconds(load.rows + nodes, shape)
        doubts = np.array([self._pass_cost.doubt(size, now, shape) for size in sizes.tolist()])
        # More tokens take no less time, and fewer save no more than their share.
        hoped = np.maximum(
            seconds * np.exp(-_OPTIMISM * doubts), np.interp(now, sizes, seconds) * (sizes / now).clip(max=1)
        )
        modes: Sequence[_DraftMode] = [current.mode] if current.mode else self._modes
        rates, mode = max(
            ((self._rates(mode, load, nodes, hoped)[0], mode) for mode in modes), key=lambda x: x[0].max()
        )
        best = int(rates.argmax())
        expected, total = self._rates(mode, load, nodes, seconds)
        hope, tried = rates[best], _Option(mode, int(nodes[best]), total[best], expected[best])
        # While every step drafts, nothing else would show that a plain one is cheaper than it seems.
        if current.mode and load.rows / hoped[0] > hope:
            hope, tried = load.rows / hoped[0], _Option(None, 0, seconds[0], load.rows / seconds[0])
        loss = _PROBE_STEPS * tried.seconds * (1 - tried.rate / current.rate)
        loss += self._token_seconds * load.draft_backlog * bool(tried.mode and mode.uses_model)
        if hope < _MARGIN_ON * current.rate or not self._may_probe(None, loss):
            step, clock = self._probed.get(None, (0, 0.0))
            self._probed[None] = max(step, self._step), clock  # Look again after a gap, with the savings kept.
            return None
        self._probed[None] = self._step, self._clock
        if tried.mode is None:
            return _Probe(None, load.rows)
        budget = self._budget_for(load, tried)
        budget = replace(budget, nodes=tried.nodes, costs=(), min_accept_prob=min(budget.min_accept_prob, 0.1))
        return _Probe(DraftDecision(budget), load.rows)

    def _probe_mode(self, load: Load, options: dict[_DraftMode | None, _Option]) -> _Probe | None:
        """Let a few rows draft in a mode that is not in use, to see whether it has become better or cheaper."""
        current, rows = options[self._mode], min(load.decoding, _PROBE_ROWS)
        for mode in self._modes:
            if mode is self._mode or self._step - mode.step < _MODE_GAP:
                continue
            forgone = options[None].seconds * max(1 - options[None].rate / current.rate, 0)
            loss = _PROBE_STEPS * (mode.seconds(rows, load.context) + forgone)
            if self._may_probe(
                mode, loss + self._token_seconds * load.draft_backlog * mode.uses_model * rows / load.rows
            ):
                self._probed[mode] = self._step, self._clock
                budget = self._budget_for(load, options[mode], rows)
                # As deep as it would go for a whole batch.
                budget = replace(
                    budget, min_accept_prob=min(budget.min_accept_prob, 0.1), rate=budget.rate * rows / load.rows
                )
                return _Probe(DraftDecision(budget, rows), load.rows)
        return None

    def _may_probe(self, kind: _DraftMode | None, loss: float) -> bool:
        step, clock = self._probed.get(kind, (0, 0.0))
        return self._step - step >= (_MODE_GAP if kind else _SIZE_GAP) and loss <= _PROBE_SHARE * (self._clock - clock)
