"""The messages of a step: from the controller to the workers and back, and between rank 0 and the drafter."""

from draftwood.core.messages.base import Message, Record

NO_TOKEN = -1


class Sampling(Record, frozen=True):
    """The fields of one choice that workers need, with every default filled in."""

    noise_seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    end_tokens: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None: no logprobs

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalizes(self) -> bool:
        penalties = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return bool(penalties or self.logit_bias or self.min_tokens)


class Admission(Record, frozen=True):
    """Gives a request a slot in the workers' tables, on arrival and again after preemption."""

    slot: int
    tokens: tuple[int, ...]
    num_prompt_tokens: int
    limit: int  # The length at which it ends. If that is its prompt's, it draws no token.
    sampling: Sampling
    cached: int = 0  # Positions that its first pages hold already.
    states: tuple[int, int] | None = None  # In a recurrent model: the one that it starts from, and its own.
    answer_scope: int = 0  # It may draft from the `Answer`s of this scope. 0: from none.
    prediction: bytes = b""  # int32 tokens, packed since only the drafter reads them.


class Row(Record, frozen=True):
    """One request's share of a step: a chunk of its admitted tokens, or else its newest token and a tree below it.

    It may be planned before the previous step's outcome is known, so only the workers know that token and its position.
    """

    slot: int
    first_page: int = 0  # `pages` replaces its page table from this index on.
    pages: tuple[int, ...] = ()
    chunk: tuple[int, int] | None = None  # A start and an end.
    depth: int = 0  # Its pages have room for a tree so deep.
    masked: bool = False  # The ranks wait for its masks.
    steered: bool = False  # The drafter shows its candidates to the controller.
    snapshots: tuple[tuple[int, int], ...] = ()  # A position inside its chunk, and the state to copy its own to there.
    page_snapshot: int | None = None  # The same for the first end of a page that it reaches from its root on.
    drafter_reads: bool = False  # The drafter's model takes in its tokens.
    drafter_is_behind: bool = False  # And has missed some earlier ones.
    # A start and an end inside its chunk, and a number of alternatives. The token after each position is scored.
    scored: tuple[int, int, int] | None = None


class Budget(Record, frozen=True):
    """How many nodes a step may verify, roots aside, and what they cost. The unit of cost is a token not decoded."""

    nodes: int
    row_nodes: int
    min_accept_prob: float = 0.0  # A node less likely than this to be accepted is not worth its time.
    costs: tuple[tuple[int, float], ...] = ()  # Numbers of nodes to choose from, with their costs. Or just `nodes`.
    rate: float = 0.0  # The cost of a second. 0: the budget is fixed, and the drafters' scores are taken as they are.
    uses_model: bool = True  # Otherwise only n-grams and grammars draft.
    trust: float = 1.0  # How often the draft model is right, over how often it predicts that it is.


class StepPlan(Message, frozen=True):
    epoch: int
    step: int
    rows: tuple[Row, ...]
    admissions: tuple[Admission, ...] = ()
    released: tuple[tuple[int, int], ...] = ()  # A slot, and its request's length. Workers may have run past that.
    blank_pages: tuple[int, ...] = ()  # Handed out since the previous plan, so whatever they held is void.
    budget: Budget | None = None  # None: drafting is off.
    is_ahead: bool = False  # The previous step was in flight when this one was planned.
    resumes: bool = False  # The drafter had no part in the previous step.
    drafter_life: int = 0  # Changes when the drafter is replaced.

    @property
    def needs_drafter(self) -> bool:
        return self.budget is not None and any(row.depth or row.drafter_reads for row in self.rows)

    @property
    def wants_trees(self) -> bool:
        return self.budget is not None and any(row.depth for row in self.rows)

    @property
    def wants_masks(self) -> bool:
        return any(row.masked for row in self.rows)

    @property
    def has_backlog(self) -> bool:
        """Whether rank 0 begins the step by telling the drafter what it has missed."""
        return self.needs_drafter and (self.resumes or any(row.drafter_is_behind for row in self.rows))


class DraftCandidates(Message, frozen=True):
    """The drafter's candidates for the steered rows."""

    epoch: int
    step: int
    drafts: bytes  # Here and below, `Drafts.pack`.
    depths: tuple[int, ...]  # For each row of the plan, how deep its tree may be at its true length.


class Pruned(Message, frozen=True):
    """The controller's reply to `DraftCandidates`: the drafts that the grammars allow or force."""

    epoch: int
    step: int
    drafts: bytes = b""


class Proposal(Message, frozen=True):
    """Announces the drafter's trees."""

    epoch: int
    step: int
    pass_seconds: float = 0.0  # Inside its model.
    seconds: float | None = None  # For all its drafting, unless it had to catch up too.
    histogram: tuple[float, ...] = ()  # Of its candidates' acceptance probabilities; see `acceptance.histogram`.
    token_seconds: float = 0.0  # What it takes to read a token of a prompt.


class Progress(Message, frozen=True):
    """What rank 0 has settled and the drafter has not heard of. It announces hidden states [positions, taps, width]."""

    epoch: int
    step: int
    tokens: bytes  # int32 [3, tokens]: slots, positions and tokens.
    positions: bytes  # int32 [2, positions]: the slots and positions of the hidden states.


class Trees(Message, frozen=True):
    """The drafts that rank 0 has settled that a step verifies."""

    epoch: int
    step: int
    drafts: bytes


class Masks(Message, frozen=True):
    """The tokens that may follow each node of the masked rows. Nodes inside strings mostly share one mask."""

    epoch: int
    step: int
    table: tuple[bytes, ...]  # A bit for each token, the lowest first.
    choices: tuple[tuple[int, ...], ...]  # For each row of the plan and each of its nodes: a mask, or -1 for none.


class TokenScore(Record, frozen=True):
    logprob: float
    top_tokens: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class Run(Record, frozen=True):
    """What a row settled: its accepted drafts, then the target's own token.

    It is empty for a row that draws nothing, and for a request that had ended. The last token is `NO_TOKEN` if the
    logits there were not numbers.
    """

    tokens: tuple[int, ...] = ()
    sources: tuple[int, ...] = ()
    drafted: int = 0
    scores: tuple[TokenScore, ...] = ()


class PromptScores(Record, frozen=True):
    """The answer to a `Row.scored`. It is packed, since a long chunk has a hundred thousand numbers."""

    row: int  # In the plan.
    tokens: bytes  # int32 [positions, 1 + alternatives]: the prompt's own, then the likeliest.
    logprobs: bytes  # float32, likewise.
    ranks: bytes  # int32 [positions], of the prompt's own.


class StepTiming(Record, frozen=True):
    """In seconds of the device's own clock."""

    busy: float = 0.0  # From the step's first kernel to its tokens.
    forward: float = 0.0  # The part of that in the model.
    idle: float = 0.0  # Before it: since the previous step's tokens, or since its plan came if that was not ahead.


class StepOutcome(Message, frozen=True):
    epoch: int
    step: int
    runs: tuple[Run, ...]
    rows: int = 0  # That ran.
    tokens: int = 0  # In the pass.
    timing: StepTiming = StepTiming()
    drafted: tuple[tuple[int, int, int], ...] = ()  # A source, a depth, and how many such nodes were verified.
    proposal: Proposal | None = None  # If it came in time.
    prompt_scores: tuple[PromptScores, ...] = ()


class TraceSpans(Message, frozen=True):
    """For the trace: what a worker did, when it began and for how long, in microseconds."""

    spans: tuple[tuple[str, int, int], ...]
    on_device: bool = False


class LinkHeader(Message, frozen=True):
    """Precedes a tensor on the link, or carries a small one's bytes itself. Without a dtype, the payload is bytes."""

    message: Proposal | Progress
    inline: bytes | None = None
    shape: tuple[int, ...] = ()
    dtype: str | None = None
