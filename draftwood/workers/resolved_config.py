"""Everything that was decided before any process started."""

from dataclasses import dataclass

from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.request_table import RequestTable
from draftwood.drafters.base import DrafterSpec
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.loading.hub_token import HubToken
from draftwood.models.registry import ModelSpec

DRAFT_DEADLINE_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """The settings with their defaults resolved, and checked against the checkpoints."""

    config: EngineConfig
    device: str  # "cpu" or "cuda"
    target: ModelSpec
    drafter: DrafterSpec | None
    tokenizer: Checkpoint
    chat_template: str | None
    context_length: int
    prefill_size: int
    nccl_settings: tuple[tuple[str, str], ...] = ()  # The caller's, which a cluster's processes would not inherit.
    hub_token: HubToken = HubToken()  # noqa: RUF009  (It is frozen.)
    fingerprint: str = ""  # Of what decides the answers.

    @property
    def max_nodes(self) -> int:
        """The most draft nodes that one step can verify, and so the number of scratch slots."""
        drafter = self.drafter
        return self.config.max_running_requests * (drafter.tree_size - 1) + drafter.spare_nodes if drafter else 0

    @property
    def can_split_cache(self) -> bool:
        """Along the sequence, whatever `dcp_size` asks."""
        is_copied = self.target.architecture.copies_cache and self.config.tp_size > 1
        return is_copied and not (self.drafter and self.drafter.needs_every_page)

    def request_table(self, num_pages: int) -> RequestTable:
        return RequestTable(self.config.max_running_requests, min(self.context_length, num_pages * PAGE_SIZE))

    @property
    def graph_rows(self) -> int:
        return min(self.config.cuda_graph_max_bs or self.config.max_running_requests, self.config.max_running_requests)

    @property
    def draft_deadline(self) -> float:
        """The seconds for which a step waits for its trees."""
        return min(DRAFT_DEADLINE_SECONDS, self.config.watchdog_timeout / 2)
