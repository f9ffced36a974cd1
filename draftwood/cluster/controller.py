"""The head controller: it starts and ends an engine, and answers clients' calls while the step loop runs."""

import asyncio
import contextlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from prometheus_client import Metric

from draftwood.cluster.executor.supervisor import Executor, Supervisor
from draftwood.cluster.executor.worker_group import WorkerGroup
from draftwood.cluster.grammar.store import GrammarStore
from draftwood.cluster.observability.metrics import Metrics
from draftwood.cluster.observability.timeline import Timeline
from draftwood.cluster.requests.input_processor import InputProcessor
from draftwood.cluster.requests.manager import RequestManager
from draftwood.cluster.requests.outbox import Outbox
from draftwood.cluster.scheduling.pages import PagePool
from draftwood.cluster.scheduling.recurrent_states import StatePool
from draftwood.cluster.scheduling.scheduler import Scheduler
from draftwood.cluster.scheduling.split_pages import SplitPagePool
from draftwood.cluster.scheduling.splitting import remark_on_setting
from draftwood.cluster.speculation.control import SpeculationControl
from draftwood.cluster.speculation.swap import Swap, choose_replacement
from draftwood.cluster.step_loop import StepLoop
from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.errors import DraftwoodError, EngineError
from draftwood.core.interpreter import freeze_gc, shorten_gil_turns
from draftwood.core.messages.client import Notice
from draftwood.core.requests.inputs import Chat, Request
from draftwood.core.version import __version__
from draftwood.workers.distributed.channel import Address, Listener
from draftwood.workers.resolved_config import ResolvedConfig

_T = TypeVar("_T")


class Controller:
    """Its public methods are what a client calls, directly or as those of a Ray actor."""

    _loop: StepLoop
    _inputs: InputProcessor

    def __init__(self, resolved: ResolvedConfig, make_executor: Callable[[], Executor]) -> None:
        self._resolved, self._executor = resolved, make_executor()
        self._timeline = Timeline()
        self._speculation = SpeculationControl(resolved, self._warn)
        self._worker_group = WorkerGroup(resolved, self._timeline, self._speculation.learning.take)
        self._supervisor = Supervisor(resolved, self._executor, self._worker_group, self._warn)
        self._metrics, self._is_ready = Metrics(), False
        self._outbox = Outbox(lambda entry: self._loop.requests.abort(entry), self._metrics.closed)
        self._tokenizing, self._swapping = asyncio.Lock(), asyncio.Lock()
        self._clients: set[asyncio.Task[None]] = set()
        self._life: asyncio.Task[None] | None = None

    async def start(self) -> list[str]:
        """Returns once the engine is ready, with the warnings that the user should see."""
        ready: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(ready))
        ends: list[asyncio.Future[Any]] = [ready, self._life]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        self._is_ready = True
        self._require_alive()
        return ready.result()

    async def waiting_for(self) -> str:
        """What holds up its start, as a sentence, which is empty once it is over."""
        return "" if self._is_ready else self._supervisor.waiting_for

    async def cache_note(self) -> str:
        """Why the cache is split or not, and its size. It is empty if there was no choice."""
        self._require_alive()
        reason, size = self._supervisor.split.reason, self._supervisor.size
        note = f"{reason} It holds {size.total_pages * PAGE_SIZE:,} tokens."
        if size.draft_pages and size.draft_pages < size.total_pages:
            note += f" The drafter has room for {size.draft_pages * PAGE_SIZE:,} of them, and drafts less well beyond."
        return reason and note

    async def health(self) -> None:
        """Raises unless it can take a step now."""
        self._require_alive()
        if cause := self._supervisor.restarting:
            raise EngineError(f"{cause} The ranks are restarting, and requests wait for them.")

    async def load(self) -> int:
        """The choices that run or wait. It raises as `health` does."""
        await self.health()
        return len(self._loop.scheduler.running) + self._loop.requests.queued

    async def shutdown(self) -> None:
        if self._life:
            if not self._outbox.error:  # Otherwise it is already stopping its workers.
                self._life.cancel()
            await asyncio.wait([self._life])

    async def version(self) -> str:
        return __version__

    async def fingerprint(self) -> str:
        return self._resolved.fingerprint

    async def describe(self) -> EngineConfig:
        self._require_alive()
        return self._resolved.config.without_secrets()

    async def invite(self, client: str) -> tuple[Address, bytes]:
        """Where a client connects to hear of its requests, and the secret that admits it."""
        self._require_alive()
        listener = Listener(self._executor.host)
        self._clients.add(task := asyncio.create_task(self._outbox.serve(client, listener)))
        task.add_done_callback(self._clients.discard)
        return listener.address, listener.secret

    async def submit(self, client: str, requests: Sequence[Request], waits: bool = False) -> None:
        self._require_alive()
        await self._loop.requests.submit(client, requests, waits)

    async def abort(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._outbox.abort(request_id)

    async def abort_named(self, tenant: str, name: str | None) -> int:
        return self._outbox.abort_named(tenant, name)

    async def tokenize(self, prompt: str | Chat, with_special: bool = True) -> list[int]:
        return await self._in_turn(lambda length: self._inputs.tokenize(prompt, length, with_special=with_special))

    async def name_tokens(self, tokens: Sequence[int]) -> list[str]:
        return await self._in_turn(lambda _: self._inputs.tokenizer.names(tokens))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._in_turn(lambda length: self._inputs.detokenize(tokens, length))

    async def set_speculation(self, changes: dict[str, Any]) -> None:
        self._require_alive()
        speculation = self._speculation
        speculation.enabled = changes.get("enabled", speculation.enabled)
        speculation.batch_threshold = changes.get("disable_batch_threshold", speculation.batch_threshold)
        speculation.is_fixed = changes.get("fixed_budget", speculation.is_fixed)

    async def swap_drafter(self, path: str | None, algorithm: str, is_trusted: bool) -> None:
        """Returns once the new one drafts. It goes on if its caller leaves."""
        self._require_alive()
        await asyncio.shield(self._swap_drafter(Swap(path, algorithm, is_trusted)))

    async def flush_cache(self) -> int:
        self._require_alive()
        return await self._loop.flush_cache()

    async def count_responses(self, counts: Mapping[tuple[str, int], int]) -> None:
        """A server's, by route and status. They are kept here so that any replica can report them."""
        self._metrics.responded(counts)

    async def metrics(self) -> list[Metric]:
        return self._metrics.collect(await self.stats())

    async def stats(self) -> dict[str, Any]:
        self._require_alive()
        return self._loop.stats()

    async def _swap_drafter(self, swap: Swap) -> None:
        def adopt() -> None:
            self._speculation.use(spec, swap.path)
            self._inputs.has_lookups = spec.has_lookups

        async with self._swapping:
            self._require_alive()
            limits = self._supervisor.size, self._drafter_shares_memory
            spec = await asyncio.to_thread(choose_replacement, self._resolved, swap, *limits)
            done = self._supervisor.swap_drafter(spec, adopt)
            assert self._life
            await asyncio.wait([done, self._life], return_when=asyncio.FIRST_COMPLETED)
            self._require_alive()
            done.result()

    async def _in_turn(self, work: Callable[[int], _T]) -> _T:
        """Gives it the context length. One runs at a time, so that these leave threads and memory for requests."""
        self._require_alive()
        async with self._tokenizing:
            return await asyncio.to_thread(work, self._loop.requests.context_length)

    def _warn(self, text: str) -> None:
        self._outbox.notify(Notice(text))

    def _require_alive(self) -> None:
        if self._outbox.error:
            raise self._outbox.error
        if not self._is_ready:
            raise EngineError("The engine is still loading; try again once it is ready.")

    async def _live(self, ready: asyncio.Future[list[str]]) -> None:
        """Whatever ends the engine, every caller hears the cause and the workers are stopped."""
        try:
            ready.set_result(await self._load())
            async with contextlib.aclosing(self._loop.requests.grammars):
                await self._loop.run()
        except DraftwoodError as error:
            self._outbox.fail(error)
        except Exception as error:
            self._outbox.fail(EngineError("The controller failed:\n" + "".join(traceback.format_exception(error))))
        finally:
            self._outbox.fail(EngineError("The engine was shut down."))
            await self._supervisor.stop()
            self._timeline.close()

    async def _load(self) -> list[str]:
        resolved, config = self._resolved, self._resolved.config
        if config.trace_file:
            self._timeline.open(config.trace_file)
        starting = asyncio.create_task(self._supervisor.start())
        try:
            inputs = self._inputs = await asyncio.to_thread(InputProcessor, resolved)
            size = await starting
        finally:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        memories = {rank: worker.memory_id for rank, worker in self._supervisor.workers.items()}
        self._drafter_shares_memory = memories.pop(None, None) in memories.values()
        vocab_size = resolved.target.architecture.vocab_size
        grammars = GrammarStore(config, inputs.tokenizer, vocab_size, self._metrics.compiles.observe)
        shares_prefixes = not config.disable_radix_cache
        pool = SplitPagePool(size.shares, shares_prefixes) if size.shares else PagePool(size.num_pages, shares_prefixes)
        states = StatePool(size.num_states, shares_prefixes) if size.num_states else None
        scheduler = Scheduler(pool, self._speculation, config.max_running_requests, resolved.prefill_size, states)
        context_length = min(resolved.context_length, pool.total * PAGE_SIZE)
        requests = RequestManager(config, inputs, scheduler, grammars, self._metrics, self._outbox, context_length)
        self._loop = StepLoop(
            config, scheduler, requests, self._worker_group, self._supervisor, self._metrics, self._timeline
        )

        warnings = sorted({fallback for report in self._supervisor.reports.values() for fallback in report.fallbacks})
        if remark := remark_on_setting(resolved):
            warnings.append(remark)
        if context_length < resolved.context_length:
            warnings.append(
                f"The cache holds {context_length} tokens, so that is the context length and not "
                f"{resolved.context_length}. `draftwood plan` with the same settings says what would fit."
            )
        if states and states.free < config.max_running_requests:
            warnings.append(f"The cache holds {states.free} recurrent states, so no more requests run at once.")
        if config.executor == "ray":
            freeze_gc()
            shorten_gil_turns()
        return warnings
