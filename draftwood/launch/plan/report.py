"""Prints a forecast, and what would mend one that does not fit."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from draftwood.cluster.capacity import GPU_STATIC_FRACTION
from draftwood.config import EngineConfig, flag
from draftwood.errors import ConfigError
from draftwood.launch.plan.forecast import GIB, PROCESS_BYTES, Forecast, Machine, forecast

_USUAL_GPU_GIB = 95
_HIGHEST_FRACTION = 0.95
_NO_DRAFTER: dict[str, Any] = {
    "speculative_algorithm": "NONE",
    "speculative_draft_model_path": None,
    "speculative_target_layer_ids": None,
}


def report(settings: dict[str, Any], gpus: int | None, gpu_gib: float | None) -> None:
    """Raises `ConfigError` if the engine would not start."""
    config = EngineConfig(**settings)
    machine = _machine(config, gpus, gpu_gib)
    found = forecast(config, machine)
    print(_heading(found, machine), _table(found), _capacity(found, machine), sep="\n\n")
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
    config, drafter = found.blueprint.config, found.blueprint.drafter
    where = f"{machine.gpus} x {machine.gpu_bytes / GIB:.3g} GiB" if machine.gpus else "this machine's CPU"
    text = f"{config.model} at TP={config.tp_size} on {where}, with {drafter.name if drafter else 'no'} drafts."
    if machine.gpus:
        fraction = config.mem_fraction_static or GPU_STATIC_FRACTION
        text += f"\nOf each GPU, {fraction:.0%} is for weights, cache, and about {PROCESS_BYTES // GIB} GiB a process."
    return text


def _table(found: Forecast) -> str:
    rows = [["Device", "Processes", "Weights GiB", "Drafter GiB", "Cache GiB"]]
    for device in dict.fromkeys(worker.device for worker in found.workers):
        here = [worker for worker in found.workers if worker.device == device]
        names = ", ".join("drafter" if worker.rank is None else f"rank {worker.rank}" for worker in here)
        weights = [sum(w.weight_bytes for w in here if (w.rank is None) == drafts) for drafts in (False, True)]
        rows.append([device, names, *(f"{size / GIB:.2f}" for size in (*weights, sum(map(found.cache_bytes, here))))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )


def _capacity(found: Forecast, machine: Machine) -> str:
    blueprint = found.blueprint
    text = f"The cache holds {found.tokens:,} tokens"
    if blueprint.drafter:
        alone = forecast(replace(blueprint.config, **_NO_DRAFTER), machine)
        text += f" with the drafter, and {alone.tokens:,} without"
    text += f". One full context of {blueprint.context_length:,} {'fits' if found.holds_a_context else 'does not fit'}."
    if found.cache.num_states:
        text += f"\nIt also holds {found.cache.num_states - 1:,} recurrent states, for running requests and snapshots."
    return text


def _alternatives(config: EngineConfig, machine: Machine, found: Forecast) -> Iterator[tuple[str, Forecast]]:
    """Those that hold a full context, or failing that those that would at least start."""
    cheap: list[dict[str, Any]] = [{}] if config.fp8_cache else [{"kv_cache_dtype": "fp8_e4m3"}]
    if (config.mem_fraction_static or 0) < _HIGHEST_FRACTION:
        cheap.append({"mem_fraction_static": _HIGHEST_FRACTION})
    cheap.append({name: value for changes in cheap for name, value in changes.items()})
    trials = [(changes, machine) for changes in cheap if changes]
    if config.max_total_tokens:
        trials.append(({"max_total_tokens": found.blueprint.context_length}, machine))
    if found.blueprint.drafter:
        trials += [(_NO_DRAFTER, machine), (_NO_DRAFTER | cheap[-1], machine)]
        if machine.gpus == config.tp_size:
            trials += [(changes, replace(machine, gpus=machine.gpus + 1)) for changes in ({}, cheap[-1])]
    tried: dict[str, Forecast] = {}
    for changes, other in trials:
        tried[_spell(changes, other, machine)] = forecast(replace(config, **changes), other)
    size = config.tp_size
    while machine.gpus and not (found.tokens or any(each.holds_a_context for each in tried.values())):
        size, more = 2 * size, replace(machine, gpus=max(2 * size, machine.gpus))
        with contextlib.suppress(ConfigError):
            tried[_spell({"tp_size": size}, more, machine)] = forecast(replace(config, tp_size=size), more)
            continue
        break
    best = {change: each for change, each in tried.items() if each.holds_a_context}
    yield from (best or {change: each for change, each in tried.items() if each.tokens > found.tokens}).items()


def _spell(changes: dict[str, Any], machine: Machine, given: Machine) -> str:
    words = [f"{flag(name)} {value}" for name, value in changes.items() if value is not None]
    return " ".join([*words, *([f"on {machine.gpus} GPUs"] if machine != given else [])])
