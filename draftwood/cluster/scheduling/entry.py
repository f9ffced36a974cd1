"""A sequence's place in the scheduler, and what the workers know of it."""

from typing import NamedTuple

from draftwood.cluster.requests.sequence import Sequence
from draftwood.cluster.scheduling.pages import Match
from draftwood.core.config import PAGE_SIZE
from draftwood.core.messages.step import Admission, Row


class Share(NamedTuple):
    """What a step is to run of a request."""

    entry: "Entry"
    tokens: int  # Before any drafts.
    decodes: bool
    draws: bool  # It reaches the newest token, and another is to follow.


class Entry:
    """Only its own methods write its fields. With rows in flight, its length is known only within bounds."""

    admission: Admission
    order: tuple[int, int]  # Its priority and its turn in the queue. The lower goes first, and is preempted last.

    def __init__(self, identifier: int, sequence: Sequence) -> None:
        self.id, self.sequence, self.priority = identifier, sequence, sequence.priority
        self.preemptions = 0
        self.cached_tokens: int | None = None  # The prefix hit of its first admission.
        self.pages: list[int] = []
        self.match = Match()  # While it waits.
        self.computed = 0  # Positions that are known to be in the cache.
        self.planned = 0  # And that will be after its rows in flight, even if they accept no draft.
        self.rows_in_flight = 0
        self.unscored = sequence.scored  # Positions of its prompt whose logits are wanted, and have not come yet.
        self.draft_backlog = 0  # Positions that the draft model has not read.
        self._promised = self._slack = 0  # Tokens that those rows must bring, and may bring besides.
        self._sent_pages = 0

    @property
    def least_length(self) -> int:
        """After its rows in flight."""
        return len(self.sequence.tokens) + self._promised

    @property
    def most_length(self) -> int:
        return min(len(self.sequence.tokens) + self._promised + self._slack, self.sequence.limit)

    @property
    def pending(self) -> int:
        """Tokens that are yet to be planned. There are none if its rows in flight must end it."""
        length, sequence = self.least_length, self.sequence
        return length - self.planned if length < sequence.limit or not sequence.wants_answer else 0

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the prefix cache. A cached position has no logits."""
        most = len(self.sequence.tokens) - 1
        most = min(most, self.sequence.reusable) if self.cached_tokens is None else most
        return min(most, self.unscored.start) if self.unscored else most

    @property
    def decodes(self) -> bool:
        return self.planned + 1 == self.least_length > self.sequence.num_prompt_tokens

    def take_turn(self, turn: int) -> None:
        self.order = self.priority, turn

    def note_preemption(self) -> None:
        self.preemptions += 1

    def start(self, slot: int, hit: list[int], states: tuple[int, int] | None) -> None:
        """Begins, or begins again after preemption, from the pages of a cached prefix."""
        sequence, cached = self.sequence, len(hit) * PAGE_SIZE
        self.pages, self.match, self.computed, self.planned = hit, Match(), cached, cached
        self.rows_in_flight = self._promised = self._slack = self._sent_pages = 0
        self.draft_backlog = int(bool(hit))  # The drafter most likely has these pages too, but rank 0 has to check.
        self.cached_tokens = cached if self.cached_tokens is None else self.cached_tokens
        text = tuple(sequence.tokens), sequence.num_prompt_tokens, sequence.limit
        self.admission = Admission(slot, *text, sequence.sampling, cached, states, *sequence.hints)

    def add_pages(self, pages: list[int]) -> None:
        self.pages += pages

    def swap_page(self, index: int, twin: int) -> None:
        """Takes a cached page with the same contents, which the drafter may not have read."""
        self.pages[index], self._sent_pages = twin, min(self._sent_pages, index)
        self.draft_backlog += 1

    def next_row(
        self,
        share: Share,
        depth: int,
        snapshots: tuple[tuple[int, int], ...],
        page_snapshot: int | None,
        drafter_reads: bool,
    ) -> Row:
        grammar = self.sequence.grammar if share.draws else None
        row = Row(
            slot=self.admission.slot,
            first_page=self._sent_pages,
            pages=tuple(self.pages[self._sent_pages :]),
            chunk=None if share.decodes else (self.planned, self.planned + share.tokens),
            depth=depth,
            masked=grammar is not None,
            steered=bool(depth and grammar and not grammar.is_thinking),
            snapshots=snapshots,
            page_snapshot=page_snapshot,
            drafter_reads=drafter_reads,
            drafter_is_behind=drafter_reads and self.draft_backlog > 0,
            scored=self._scored(share.tokens) if self.unscored else None,
        )
        self._sent_pages, self.rows_in_flight = len(self.pages), self.rows_in_flight + 1
        self.planned += share.tokens
        self._promised, self._slack = self._promised + share.draws, self._slack + depth
        self.draft_backlog = 0 if drafter_reads else self.draft_backlog + share.tokens
        return row

    def land(self, share: Share, row: Row) -> None:
        """Its oldest row in flight has an outcome."""
        self.rows_in_flight -= 1
        self._promised, self._slack = self._promised - share.draws, self._slack - row.depth

    def advance(self, share: Share, row: Row, computed: int) -> None:
        accepted = computed - self.computed - share.tokens
        self.computed, self.planned = computed, self.planned + accepted
        self.draft_backlog += accepted if self.draft_backlog and not row.drafter_reads else 0
        if row.scored:
            self.unscored = range(row.scored[1], self.unscored.stop)

    def row_for_new_drafter(self) -> Row:
        """All that its rows have said so far."""
        self.draft_backlog = self.planned
        return Row(self.admission.slot, 0, tuple(self.pages[: self._sent_pages]))

    def _scored(self, tokens: int) -> tuple[int, int, int] | None:
        """For `Row.scored`, of a chunk of so many tokens."""
        start, end = max(self.planned, self.unscored.start), min(self.planned + tokens, self.unscored.stop)
        return (start, end, self.sequence.prompt_alternatives) if start < end else None
