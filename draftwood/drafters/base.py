"""The interface between a drafter and the loop that runs it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwood.core.drafts import Drafts
from draftwood.core.messages.answers import Answer
from draftwood.core.messages.learning import Learning
from draftwood.core.messages.lifecycle import CacheCosts
from draftwood.core.messages.step import Budget, StepPlan
from draftwood.core.request_table import RequestTable, Spans
from draftwood.drafters.light.compression import Compression
from draftwood.kernels.interface import Kernels


class DraftRows(NamedTuple):
    """Asks for a tree below each of some requests' newest tokens. All are [rows]."""

    slots: NDArray
    depths: NDArray  # At least 1.
    steered: NDArray  # A grammar will drop some candidates, so it can use more.


class Drafter:
    """Only `propose` is required. A drafter cannot change an answer: the worst that it can do is waste time."""

    requests: RequestTable  # The caller keeps it up to date.
    weight_bytes = 0
    cache_costs = CacheCosts()
    pass_seconds = 0.0  # That its latest `propose` took on the device.
    is_catching_up = False  # Its latest `propose` also made up for steps that it missed.
    idle_bytes = 0  # Of a GPU, that it may take while the engine is idle.

    def limit_pages(self, count: int | None) -> None:
        """Before `allocate`: keep entries for at most so many of the target's pages."""

    def allocate(self, requests: RequestTable, num_pages: int) -> None:
        """Make room for the pages of the target's cache, which the drafter's follows. Earlier pages and graphs go."""
        self.requests = requests

    def state_bytes(self, slots: int) -> int:
        """What `allocate` takes for the recurrent states of so many requests. They do not follow the target's."""
        return 0

    def capture(self, rows: int) -> None:
        """After `allocate`: record graphs for up to so many rows, if the kernels take any."""

    def release(self, slot: int, length: int) -> None:
        """A request has finished or was preempted at this length. The table still has it."""

    def follow(self, plan: StepPlan) -> None:
        """The table has taken in a plan. The target is most likely still busy with the step before."""

    def extend(self, slots: NDArray, positions: NDArray, tokens: NDArray) -> None:
        """The table has taken in these tokens."""

    def read_prompts(self, spans: Spans) -> None:
        """For a drafter without taps: the chunks that the target is working on."""

    def ingest(self, slots: NDArray, positions: NDArray, hidden: Tensor) -> None:
        """For one with taps: hidden states [positions, taps, width], after their step or when drafting resumes.

        A request's positions are neighbours and ascend, but may leave gaps.
        """

    def remember(self, answer: Answer) -> None:
        """A request has ended, and others in its scope may draft from its answer."""

    def forget_answers(self) -> None:
        pass

    @property
    def learning(self) -> Learning | None:
        return None

    def set_idle(self, is_idle: bool, threads: int) -> None:
        """For one that learns: whether it may do so now, on so many threads. It gets no plan while it is idle."""

    def close(self) -> None:
        pass

    def propose(self, rows: DraftRows, budget: Budget) -> Drafts:
        """Scored continuations, whose rows are indices into these. The budget is a hint: the caller selects."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    """A drafter that is not yet loaded, and the shape of the trees that it grows."""

    name: str
    tree_size: int  # Root included.
    depth: int
    width: int
    run_depth: int = 0  # How deep a prediction may be followed, if that is beyond `depth`.
    taps: tuple[int, ...] = ()  # The target's hidden states that it reads.
    dtype: torch.dtype | None = None  # None: it has no weights.
    shares_noise: bool = True
    compression: Compression | None = None  # None: its model stays as it is stored.
    has_model: ClassVar[bool] = True
    learns: ClassVar[bool] = False
    needs_every_page: ClassVar[bool] = False  # A pool of pages will not do, so the target's cache is never split.
    has_lookups: ClassVar[bool] = False  # It drafts even for a budget that does not use a model.

    @property
    def deepest(self) -> int:
        return max(self.depth, self.run_depth)

    @property
    def spare_nodes(self) -> int:
        """That a step with a prediction may verify beyond its rows' trees."""
        return max(self.run_depth + 1 - self.tree_size, 0)

    def load(self, kernels: Kernels) -> Drafter:
        raise NotImplementedError
