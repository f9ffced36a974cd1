"""Whether a latent cache is split along the sequence, and how many pages each rank then holds."""

from collections import defaultdict
from collections.abc import Mapping

from draftwood.cluster.executor.connection import Rank
from draftwood.cluster.scheduling.capacity import most_tokens, no_room, size_cache, usable_bytes
from draftwood.core.config import PAGE_SIZE
from draftwood.core.errors import ConfigError
from draftwood.core.messages.lifecycle import Allocate, Loaded, Split
from draftwood.workers.resolved_config import ResolvedConfig

REASONABLE_LENGTH = 16_384  # Tokens for each running request. An agent's prompt with its tools is seldom shorter.
_DRAFTER_SHARE = 0.5  # The most that its pages take of a memory that it shares with ranks.


def choose_split(resolved: ResolvedConfig, workers: Mapping[Rank, Loaded]) -> Split:
    """Whole copies are faster at short contexts, so they stay unless they are too small."""
    config, context = resolved.config, resolved.context_length
    if not resolved.can_split_cache:
        return Split(False)
    split = f"The latent cache is split among the {config.tp_size} ranks"
    whole = "Every rank holds a whole copy of the latent cache"
    if config.dcp_size:
        return Split(config.dcp_size > 1, f"{split if config.dcp_size > 1 else whole}, as --dcp-size asks.")
    length = min(context, REASONABLE_LENGTH)
    need, wanted = f"{config.max_running_requests} running requests of {length:,}", config.max_running_requests * length
    if wanted <= context:
        need, wanted = f"one full context of {context:,}", context
    copied, dealt = (_tokens(resolved, workers, is_split) for is_split in (False, True))
    if copied >= wanted:
        return Split(False, f"{whole}, since that has room for {need} tokens.")
    if dealt <= copied:
        return Split(False, f"{whole}, since a split one would be no larger.")
    return Split(True, f"{split}, since whole copies would hold about {copied:,} tokens, too few for {need}.")


def remark_on_setting(resolved: ResolvedConfig) -> str | None:
    """If `--dcp-size` is not followed to the letter."""
    asked, ranks = resolved.config.dcp_size or 1, resolved.config.tp_size
    if asked > 1 and not resolved.target.architecture.copies_cache:
        return f"--dcp-size {asked} has no effect, since this model has no latent cache."
    if asked > 1 and not resolved.can_split_cache:
        return f"--dcp-size {asked} has no effect, since recording needs whole copies of the cache."
    if 1 < asked < ranks:
        return f"--dcp-size {asked} counts as {ranks}: a cache is split among all ranks or none."
    return None


def size_for(resolved: ResolvedConfig, workers: Mapping[Rank, Loaded], is_split: bool) -> Allocate:
    return _size_split_cache(resolved, workers) if is_split else size_cache(resolved, workers.values())


def _tokens(resolved: ResolvedConfig, workers: Mapping[Rank, Loaded], is_split: bool) -> int:
    try:
        return size_for(resolved, workers, is_split).total_pages * PAGE_SIZE
    except ConfigError:
        return 0


def _size_split_cache(resolved: ResolvedConfig, workers: Mapping[Rank, Loaded]) -> Allocate:
    """Each rank fills its own memory. The drafter gets a pool of pages, and its neighbours hold fewer for that."""
    memories: defaultdict[str, dict[Rank, Loaded]] = defaultdict(dict)
    for rank, worker in workers.items():
        if worker.costs.token:
            memories[worker.memory_id][rank] = worker
    usable = {name: usable_bytes(resolved, [*sharing.values()]) for name, sharing in memories.items()}
    wanted = most_tokens(resolved) // PAGE_SIZE

    def shares() -> list[int]:
        rooms = []
        for rank in range(resolved.config.tp_size):
            sharing = memories[name := workers[rank].memory_id]
            page_bytes = PAGE_SIZE * sum(worker.costs.token for each, worker in sharing.items() if each is not None)
            if usable[name] < page_bytes:
                raise no_room([*sharing.values()])
            rooms.append(int(usable[name] / page_bytes))
        return _dealt(wanted, rooms)

    if not ((drafter := workers.get(None)) and drafter.costs.token):
        return Allocate.dealt(shares())
    name, page_bytes = drafter.memory_id, PAGE_SIZE * drafter.costs.token
    room = usable[name] * (_DRAFTER_SHARE if len(memories[name]) > 1 else 1)
    if (draft_pages := min(int(room / page_bytes), sum(shares()))) < 1:
        raise no_room([*memories[name].values()])
    usable[name] -= draft_pages * page_bytes
    return Allocate.dealt(found := shares(), min(draft_pages, sum(found)))


def _dealt(pages: int, rooms: list[int]) -> list[int]:
    """At most so many, as evenly as the rooms allow. Rank 0 gets page 0, which a restart's trial step uses."""
    shares, ranks = [0] * len(rooms), range(len(rooms))
    for done, rank in enumerate(ranks if pages <= len(rooms) else sorted(ranks, key=rooms.__getitem__)):
        shares[rank] = min(rooms[rank], -(-pages // (len(rooms) - done)))
        pages -= shares[rank]
    return shares
