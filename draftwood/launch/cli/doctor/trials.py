"""Runs the target's first layers with dummy weights, which shows in a minute what its loading would in twenty."""

import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.core.config import pages_for
from draftwood.core.drafts import Drafts
from draftwood.core.errors import DraftwoodError
from draftwood.core.messages.lifecycle import Allocate
from draftwood.core.messages.step import Admission, Row, Sampling, StepPlan
from draftwood.core.request_table import RequestTable
from draftwood.core.tree import Source
from draftwood.kernels.check import error_of, errors, tolerance
from draftwood.kernels.group import LoneRank
from draftwood.kernels.guard import Guard
from draftwood.kernels.interface import Kernels
from draftwood.launch.api.engine import Engine
from draftwood.launch.cli.offline import Offline
from draftwood.models.loading.checkpoint import Checkpoint
from draftwood.models.registry import MODELOPT_FILE, ModelSpec
from draftwood.workers.target.graph_runner import GraphRunner, Limits
from draftwood.workers.target.runner import StepRunner

_LAYERS = 4  # Every family has each of its kinds of layer among so many.
_TREE = Drafts.of(0, np.arange(1, 8), [-1, -1, 0, 0, 1, 2, 5], [1, 1, 2, 2, 2, 3, 4], Source.MODEL, 1)
_NODES = 1 + len(_TREE)
_DEPTH = 4
_CONTEXT = 128
_STEPS = 9
_ANSWER = 64  # Tokens.
_GROUPS = {
    "linear": ("embed", "linear", "normalize", "normalize_gated"),
    "experts": ("multiply", "settle_experts", "mix_experts"),
    "routing": ("route",),
    "attention": ("attend", "attend_gated", "store", "move"),
    "latent attention": ("attend_latents", "store_latents", "move_latents"),
    "DeltaNet": ("delta_net", "advance_states"),
    "sampling": ("choose", "top_scores", "mask", "truncate", "penalize"),
}


def run_trials(offline: Offline, kernels: Kernels) -> bool:
    """Prints what it finds, and returns whether all is well."""
    with tempfile.TemporaryDirectory(prefix="draftwood-") as folder:
        _write_shortened(offline.target.checkpoint, Path(folder))
        spec = ModelSpec.read(Checkpoint.locate(folder), offline.config.dtype, "dummy")
        spec = spec.quantized(offline.config.quantization)
        is_well = _try_kernels(spec, kernels, offline.config.tp_size)
        torch.cuda.empty_cache()  # The engine's ranks need that memory.
        drafter = _write_drafter(spec, Path(folder, "drafter"))
        return _try_engine(folder, drafter, offline, estimates=_has_estimates(kernels)) and is_well


def _has_estimates(kernels: Kernels) -> bool:
    """The cost model is of Triton's kernels in graphs. It cannot be imported without Triton."""
    return kernels.captures and kernels.device.type == "cuda"


def _write_shortened(checkpoint: Checkpoint, folder: Path) -> None:
    config = checkpoint.read_json("config.json")
    for part in config, config.get("text_config") or {}:
        if "num_hidden_layers" in part:
            part["num_hidden_layers"] = min(part["num_hidden_layers"], _LAYERS)
        if part.get("layer_types"):
            del part["layer_types"][_LAYERS:]
    (folder / "config.json").write_text(json.dumps(config))
    if MODELOPT_FILE in checkpoint.files:
        (folder / MODELOPT_FILE).write_text(json.dumps(checkpoint.read_json(MODELOPT_FILE)))


def _write_drafter(target: ModelSpec, folder: Path) -> str:
    """A small one that reads hidden states. They have a link of their own, which can hang where an all-reduce works."""
    config = {
        "architectures": ["DFlashDraftModel"],
        "vocab_size": target.architecture.vocab_size,
        "hidden_size": target.architecture.hidden_size,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "block_size": 4,
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@torch.inference_mode()
def _try_kernels(spec: ModelSpec, kernels: Kernels, tp_size: int) -> bool:
    arch, group, limit = spec.architecture, LoneRank(0, tp_size), tolerance(kernels.activation_dtype)
    print(f"\nA tree of {_NODES} nodes, through rank 0's part of {arch.num_layers} layers:", flush=True)
    model, _ = spec.load(kernels, group)
    size, taps = Allocate(pages_for(_CONTEXT + _NODES), 2 * arch.is_recurrent), [arch.num_layers]
    states, requests = (0, 1) if arch.is_recurrent else None, RequestTable(1, _CONTEXT + _NODES)
    sampling = Sampling(temperature=1.0, presence_penalty=1.0)
    admission = Admission(0, (0,) * _CONTEXT, 1, _CONTEXT + _NODES, sampling, _CONTEXT - 1, states)
    plan = StepPlan(0, 0, (Row(0, 0, tuple(range(size.num_pages)), depth=_DEPTH),), (admission,))
    parts = model, kernels, group, requests, size, _NODES, taps

    def step(runner: StepRunner) -> tuple[Tensor, float]:
        rows, began = runner.follow(plan), time.perf_counter()
        forward = runner.forward(plan, rows, _TREE)
        runner.advance(runner.read(runner.sample(forward, None)))
        assert forward.hidden is not None
        return forward.hidden.float().clone(), time.perf_counter() - began

    def steps(runner: StepRunner) -> tuple[Tensor, float]:
        return step(runner)[0], statistics.median(step(runner)[1] for _ in range(_STEPS))

    model.fuses = False  # So that each operation has its own time.
    eager = StepRunner(*parts)
    found: dict[str, float | str] = {}
    if kernels.compiles_by_shape:
        found = _errors_in(kernels, lambda: step(eager))
    elif kernels.name != "reference":
        found = errors(kernels)
    expected, seconds = steps(eager)
    times = _time_operations(kernels, lambda: step(eager))
    print(f"  {'Kernels':<18}{'us':>8}  Error against plain torch, which may be {limit:g}")
    for name in _GROUPS | found:
        error = found.get(name, "" if kernels.compiles_by_shape else "(it is plain torch)")
        spent = f"{times[name] * 1e6:.0f}" if name in times else "unused" * (name in _GROUPS)
        print(f"  {name:<18}{spent:>8}  {error if isinstance(error, str) else format(error, '.1e')}".rstrip())
    print(f"  The whole step takes {seconds * 1e3:.2f} ms", end="")
    if kernels.captures:
        replayed, seconds = steps(GraphRunner(*parts, Limits(rows=1, tree_size=_NODES, depth=_DEPTH)))
        found["graphs"] = error_of(replayed, expected)
        print(f", and as graphs {seconds * 1e3:.2f} ms with an error of {found['graphs']:.1e}", end="")
    print(".", flush=True)
    if _has_estimates(kernels):
        from draftwood.launch.cli.doctor.estimates import lone_step_seconds

        _compare("A step's graphs", seconds, lone_step_seconds(spec, tp_size, _NODES, _DEPTH, _CONTEXT))
    return all(not isinstance(error, str) and error <= limit for error in found.values())


def _compare(subject: str, measured: float, estimated: float) -> None:
    print(f"  {subject}: {measured * 1e3:.2f} ms measured, {estimated * 1e3:.2f} ms estimated for the RTX PRO 6000.")


def _errors_in(kernels: Kernels, run: Callable[[], object]) -> dict[str, float | str]:
    """By group, at the shapes that `run` has."""
    with Guard(kernels) as guard:
        run()
    return {
        group: max(found)
        for group, operations in _GROUPS.items()
        if (found := [error for (operation, _), error in guard.errors.items() if operation in operations])
    }


def _time_operations(kernels: Kernels, run: Callable[[], object]) -> Counter[str]:
    """By group. An operation that another calls counts as part of that one."""
    times: Any = Counter()
    active: list[str] = []

    def now() -> float:
        if kernels.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(group: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            active.append(group)
            began, result = now(), operation(*arguments)
            times[active[0]] += (now() - began) * (len(active) == 1)
            active.pop()
            return result

        return call

    before = dict(vars(kernels))
    for group, operations in _GROUPS.items():
        vars(kernels).update({name: timed(group, getattr(kernels, name)) for name in operations})
    run()
    kernels.__dict__ = before
    return times


def _try_engine(folder: str, drafter: str, offline: Offline, *, estimates: bool) -> bool:
    config = offline.config
    print(f"\nAn engine of those layers at TP={config.tp_size}, with a drafter that reads hidden states:", flush=True)
    settings = {name: value for name, value in asdict(config).items() if not name.startswith("speculative")}
    settings |= dict.fromkeys(["revision", "tokenizer_path", "chat_template", "context_length", "name"])
    settings |= {"model": folder, "load_format": "dummy", "log_level": "error", "reasoning_parser": "none"}
    settings |= {"max_total_tokens": 2 * _CONTEXT, "max_running_requests": 2}
    settings |= {"speculative_draft_model_path": drafter, "speculative_fixed_budget": True, "disable_ngram_merge": True}
    settings |= {"speculative_num_draft_tokens": _NODES}
    fields = {"max_tokens": _ANSWER, "ignore_eos": True, "temperature": 0, "logit_bias": {1: 100}}
    try:
        with Engine(**settings) as engine:
            engine.generate([1] * 32, **fields)
            began, result = time.perf_counter(), engine.generate([1] * 32, **fields)
            seconds, processes = time.perf_counter() - began, engine.stats()["processes"]
    except DraftwoodError as error:
        print(f"  Failed: {error}")
        return False
    notes = [note for process in processes if process["rank"] == 0 for note in process["notes"]]
    fallbacks = sorted({fallback for process in processes for fallback in process.get("fallbacks", ())})
    for line in *notes, *fallbacks:
        print(f"  {line.rstrip('.')}.")
    print(f"  {_ANSWER} tokens in {seconds * 1e3:.0f} ms, accept length {result.speculation.accept_length:.1f}.")
    if estimates:
        from draftwood.launch.cli.doctor.estimates import engine_step_seconds

        measured = seconds / (1 + result.speculation.steps)  # The short prompt counts as a step.
        _compare("A step with drafting and collectives", measured, engine_step_seconds(settings, _NODES, _ANSWER))
    is_slowed = bool(fallbacks) and offline.device.type == "cuda"
    return result.token_ids == [1] * _ANSWER and result.speculation.accepted > 0 and not is_slowed
