"""Prints a forecast, and what would mend one that does not fit."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from draftwood.cluster.scheduling.capacity import static_fraction
from draftwood.cluster.scheduling.splitting import remark_on_setting
from draftwood.core.config import PAGE_SIZE, EngineConfig
from draftwood.core.errors import ConfigError
from draftwood.core.setting_types import flag
from draftwood.launch.cli.plan.forecast import GIB, PROCESS_BYTES, Forecast, Machine, forecast
from draftwood.launch.cli.plan.table import aligned

_USUAL_GPU_GIB = 95
_HIGHEST_FRACTION = 0.95
_NO_DRAFTER: dict[str, Any] = {
    "speculative_algorithm": "NONE",
    "speculative_draft_model_path": None,
    "speculative_target_layer_ids": None,
    "speculative_learn": None,
}


def report(settings: dict[str, Any], gpus: int | None, gpu_gib: float | None) -> None:
    """Raises `ConfigError` if the engine would not start."""
    config = EngineConfig(**settings)
    machine = _machine(config, gpus, gpu_gib)
    found = forecast(config, machine)
    print(_heading(found, machine), _table(found), _capacity(found, machine), sep="\n\n", flush=True)
    if machine.gpus and found.tokens:
        print(f"\n{_speed(found, machine)}")
    if found.holds_a_context:
        return
    remedies = [f"{change}: {other.tokens:,} tokens" for change, other in _alternatives(config, machine, found)]
    if found.tokens:
        remedies.append(f"--context-length {found.tokens}, which the engine would settle for")
    print("\nWhat would fit:", *remedies or ["a quantized release, or GPUs with more memory"], sep="\n  ")
    if not found.tokens:
        raise ConfigError("The weights leave no room for a cache; see above for what would fit.")


def _machine(config: EngineConfig, gpus: int | None, gpu_gib: float | None) -> Machine:
    if config.device == "cpu":
        return Machine(0, 0)
    here = torch.cuda.device_count()
    usual = torch.cuda.get_device_properties(0).total_memory if here else _USUAL_GPU_GIB * GIB
    return Machine(gpus or max(here, config.tp_size), usual if gpu_gib is None else int(gpu_gib * GIB))


def _heading(found: Forecast, machine: Machine) -> str:
    config, drafter = found.resolved.config, found.resolved.drafter
    where = f"{machine.gpus} x {machine.gpu_bytes / GIB:.3g} GiB" if machine.gpus else "this machine's CPU"
    text = f"{config.model} at TP={config.tp_size} on {where}, with {drafter.name if drafter else 'no'} drafts."
    if machine.gpus:
        fraction = static_fraction(config, machine.gpu_bytes)
        text += f"\nOf each GPU, {fraction:.0%} is for weights, cache, and about {PROCESS_BYTES // GIB} GiB a process."
        if not config.mem_fraction_static:
            text += "\nThat share is an estimate: the engine measures what its steps need, and caches in the rest."
        if share := config.gpu_memory_utilization:
            text += f"\n--gpu-memory-utilization {share} leaves up to {1 - share:.0%} more of each GPU unused."
    return text


def _table(found: Forecast) -> str:
    rows = [["Device", "Processes", "Weights GiB", "Drafter GiB", "Cache GiB"]]
    for device in dict.fromkeys(worker.device for worker in found.workers):
        here = [worker for worker in found.workers if worker.device == device]
        names = ", ".join("drafter" if worker.rank is None else f"rank {worker.rank}" for worker in here)
        weights = [sum(w.weight_bytes for w in here if (w.rank is None) == drafts) for drafts in (False, True)]
        rows.append([device, names, *(f"{size / GIB:.2f}" for size in (*weights, sum(map(found.cache_bytes, here))))])
    return aligned(rows, 2)


def _speed(found: Forecast, machine: Machine) -> str:
    try:
        from draftwood.launch.cli.plan.speed import compare_choices, describe_speed
    except ImportError as error:
        return (
            f"Speed is not estimated, because Triton cannot be imported ({error}). `pip install triton` needs no GPU."
        )
    text, config = describe_speed(found.resolved, is_split=found.split.is_split), found.resolved.config
    if found.resolved.can_split_cache:
        tokens = {size: forecast(replace(config, dcp_size=size), machine).tokens for size in (1, config.tp_size)}
        text += f"\n\n{compare_choices(found.resolved, tokens)}"
    return text


def _capacity(found: Forecast, machine: Machine) -> str:
    resolved = found.resolved
    text = f"The cache holds {found.tokens:,} tokens"
    if resolved.drafter:
        same_kind = resolved.config.tp_size if found.split.is_split else 1
        alone = forecast(replace(resolved.config, dcp_size=same_kind, **_NO_DRAFTER), machine)
        text += f" with the drafter, and {alone.tokens:,} without"
    text += f". One full context of {resolved.context_length:,} {'fits' if found.holds_a_context else 'does not fit'}."
    if found.cache.num_states:
        text += f"\nIt also holds {found.cache.num_states - 1:,} recurrent states, for running requests and snapshots."
    if found.cache.draft_pages and found.cache.draft_pages < found.cache.total_pages:
        text += f"\nThe drafter keeps its own entries for {found.cache.draft_pages * PAGE_SIZE:,} of the tokens."
    return "\n".join(filter(None, [text, found.split.reason, remark_on_setting(resolved)]))


def _alternatives(config: EngineConfig, machine: Machine, found: Forecast) -> list[tuple[str, Forecast]]:
    """Those that hold a full context, or failing that those that would at least start."""
    tried: list[tuple[dict[str, Any], Forecast]] = []
    for changes in _trials(config, machine, found):
        if any(other.holds_a_context and earlier.items() <= changes.items() for earlier, other in tried):
            continue  # Less will do.
        settings = {name: value for name, value in changes.items() if name != "gpus"}
        tried.append(
            (changes, forecast(replace(config, **settings), replace(machine, gpus=changes.get("gpus", machine.gpus))))
        )
    size = 2 * config.tp_size
    while machine.gpus and size <= found.resolved.target.architecture.max_tp_size:
        if found.tokens or any(other.holds_a_context for _, other in tried):
            break
        more = replace(machine, gpus=max(size, machine.gpus))
        tried.append(({"tp_size": size, "gpus": more.gpus}, forecast(replace(config, tp_size=size), more)))
        size *= 2
    best = [(changes, other) for changes, other in tried if other.holds_a_context]
    return [(_spell(changes), other) for changes, other in best or tried if other.tokens > found.tokens]


def _trials(config: EngineConfig, machine: Machine, found: Forecast) -> Iterator[dict[str, Any]]:
    """Each mix of the changes that apply, the smallest first."""
    context = found.resolved.context_length
    drafts = found.resolved.drafter is not None and found.resolved.drafter.dtype is not None
    levers: list[tuple[bool, dict[str, Any]]] = [
        ((config.max_total_tokens or context) < context, {"max_total_tokens": context + PAGE_SIZE}),
        (config.dcp_size == 1 and found.resolved.can_split_cache, {"dcp_size": config.tp_size}),
        (not config.fp8_cache, {"kv_cache_dtype": "fp8_e4m3"}),
        ((config.mem_fraction_static or 0) < _HIGHEST_FRACTION, {"mem_fraction_static": _HIGHEST_FRACTION}),
        (drafts, _NO_DRAFTER),
        (drafts and machine.gpus == config.tp_size, {"gpus": machine.gpus + 1}),
    ]
    usable = [changes for applies, changes in levers if applies]
    for count in range(1, len(usable) + 1):
        for mix in itertools.combinations(usable, count):
            yield {name: value for changes in mix for name, value in changes.items()}


def _spell(changes: dict[str, Any]) -> str:
    return " ".join(
        f"on {value} GPUs" if name == "gpus" else f"{flag(name)} {value}"
        for name, value in changes.items()
        if value is not None
    )
