"""Checks a back end's operations as a model calls them, and puts plain torch in the place of those that fail.

Triton compiles another binary for each shape, stride and alignment, so only the model's own calls prove the kernels
that will serve. A check repeats such a call with its weights and layout, on random inputs and a cache of its own: real
activations have outliers, beside which a fault would hide or a rounding would look like one.
"""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from draftwood.core.errors import EngineError, first_line, last_line
from draftwood.kernels.check import error_of, tolerance
from draftwood.kernels.interface import (
    PARTIAL_TAIL,
    DeltaStates,
    Experts,
    Kernels,
    KeyValues,
    Matrix,
    Norm,
    QuantizedMatrix,
    TokenMasks,
)
from draftwood.kernels.layout import Batch
from draftwood.kernels.reference.kernels import ReferenceKernels
from draftwood.kernels.stacks import Stack

logger = logging.getLogger("draftwood")

Arguments = dict[str, Any]
Outcome = tuple[list[Tensor], list[Tensor]]  # What a call returns, and what it leaves in the cache.

_PURE = (
    "normalize", "normalize_gated", "linear", "route", "mix_experts", "choose", "top_scores", "penalize", "truncate",
    "merge_partials",
)  # fmt: skip
# Their plain torch versions take no padded batch, and so cannot be in a graph.
_ON_CACHES = (
    "attend", "attend_gated", "store", "move", "attend_latents", "store_latents", "move_latents", "delta_net",
    "advance_states", "absorb_queries", "attend_partial",
)  # fmt: skip
OPERATIONS = (*_PURE, *_ON_CACHES)
_RANDOMIZED = ("x", "gates", "residual", "qkv", "kv", "entries", "queries", "partials", "logits", "cache", "qk_norms")
_FP8_TOLERANCE = 0.15  # Two roundings of nearly one number can be an eighth of it apart.
_TIES = 0.02  # The share of rows, besides one, in which a near tie may choose another token or expert.


class Guard:
    """Inside `with`, each new kind of call is checked before it runs. The replacements stay afterwards.

    A variant is an operation on one kind of weights or cache, such as one shape in one format. It fails alone.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.errors: dict[tuple[str, str], float] = {}  # The largest, by operation and variant.
        self.kernels, self._reference = kernels, ReferenceKernels(kernels.device, kernels.dtype)
        self._failed: set[tuple[str, str]] = set()
        self._checked: set[Hashable] | None = None

    def __enter__(self) -> Self:
        if self.kernels.compiles_by_shape:
            self._checked = set()
            for operation in OPERATIONS:
                own = getattr(self.kernels, operation)
                setattr(self.kernels, operation, functools.partial(self._call, operation, own))
        return self

    def __exit__(self, *_: object) -> None:
        self._checked = None
        for operation in {*OPERATIONS} - {operation for operation, _ in self._failed}:
            vars(self.kernels).pop(operation, None)

    def _call(self, operation: str, own: Callable[..., Any], *values: Any) -> Any:
        variant = variant_of(operation, values)
        if self._checked is not None and variant not in self._failed:
            arguments = dict(zip(_parameters(operation), values, strict=False))
            # Experts that a library has repacked are beyond the reference. The autotuner has checked them.
            is_repacked = operation == "mix_experts" and not isinstance(arguments["experts"], Experts)
            if (call := (variant, *map(_layout, values))) not in self._checked and not is_repacked:
                self._checked.add(call)
                self._check(variant, own, arguments)
        return (getattr(self._reference, operation) if variant in self._failed else own)(*values)

    def _check(self, variant: tuple[str, str], own: Callable[..., Any], arguments: Arguments) -> None:
        (operation, subject), kernels = variant, self.kernels
        title = f"{kernels.name.capitalize()}'s {operation}" + (f" on {subject}" if subject else "")
        reference, size = getattr(self._reference, operation), None
        if operation != "route" and arguments.get("residual") is not None:
            # As large as the term that is added to it, so that neither hides a fault in the other.
            size = _outcome(operation, reference, arguments | {"residual": None})[0][0].abs().mean()
        expected = _outcome(operation, reference, arguments, size)
        try:
            error = _ERRORS.get(operation, _error)(_outcome(operation, own, arguments, size), expected)
            limit = _FP8_TOLERANCE if "float8" in subject else tolerance(kernels.activation_dtype)
            problem = None if error <= limit else f"it is off by {error:.2g} of the largest value"
        except torch.OutOfMemoryError:
            raise
        except Exception as raised:  # A kernel that does not compile here is as useless as a wrong one.
            logger.debug("%s failed.", title, exc_info=True)
            _require_live_device(kernels.device, title)
            error, problem = math.inf, f"{type(raised).__name__}: {last_line(raised)}"
        self.errors[variant] = max(error, self.errors.get(variant, 0.0))
        if problem:
            self._failed.add(variant)
            loses_graphs = kernels.captures and operation in _ON_CACHES
            kernels.captures &= not loses_graphs
            cost = "plain torch, without CUDA graphs" if loses_graphs else "plain torch"
            kernels.fallbacks.append(f"{title} runs as {cost}: {problem}")


def variant_of(operation: str, values: Sequence[Any]) -> tuple[str, str]:
    return operation, ", ".join(filter(None, map(_describe, values, _parameters(operation))))


@functools.cache
def _parameters(operation: str) -> list[str]:
    return [*inspect.signature(getattr(Kernels, operation)).parameters][1:]


def _describe(value: Any, name: str = "") -> str:
    match value:
        case Stack():
            return f"{value.coding.name} {value.rows} x {value.columns}"
        case Matrix():
            return f"{len(value.weight)} x {value.in_features}"
        case QuantizedMatrix():
            return " and ".join(map(_describe, value.parts))
        case Experts():
            return f"{len(value.gate.codes)} experts of {_describe(value.gate)}"
        case KeyValues():
            return _describe(value.keys, name)
        case Tensor() if name == "cache":
            return f"a {str(value.dtype).removeprefix('torch.')} cache of {' x '.join(map(str, value.shape[1:]))}"
    return ""


def _layout(value: Any) -> Hashable:
    """What else can make a call reach other code."""
    match value:
        case Tensor():
            return value.shape, value.stride(), value.dtype, value.storage_offset() * value.itemsize % 16
        case Batch():
            return value.row_bound, value.paths.shape, value.recurrence and value.recurrence.node_bound
        case Norm():
            return value.weight.dtype
        case Matrix() | QuantizedMatrix():
            return value.gated, value.bias is None
        case TokenMasks():
            return len(value.table)
    return value is None


def _outcome(
    operation: str, function: Callable[..., Any], arguments: Arguments, residual_size: Tensor | None = None
) -> Outcome:
    """Every call gets the same fresh inputs."""
    generator = torch.Generator(_tensors([*arguments.values()])[0].device).manual_seed(0)
    fresh = {
        name: _map(value, lambda tensor: _random_like(tensor, generator)) if name in _RANDOMIZED else value
        for name, value in arguments.items()
    }
    if isinstance(states := fresh.get("states"), DeltaStates):  # Random ones would not be those of any path.
        fresh["states"] = _map(states, torch.clone)
    if residual_size is not None:
        fresh["residual"] *= residual_size
    results = _tensors(function(*fresh.values()))
    if operation == "top_scores":  # Among equal scores it may name any token.
        del results[1]
    return results, _tensors([fresh.get("cache"), fresh.get("states")])


def _error(found: Outcome, expected: Outcome) -> float:
    results, caches = (list(zip(*each, strict=True)) for each in zip(found, expected, strict=True))
    choices = [(ours, theirs) for ours, theirs in results if not theirs.is_floating_point()]
    values = [(ours, theirs) for ours, theirs in results if theirs.is_floating_point()]
    if not values and not all(torch.equal(*pair) for pair in choices):
        return math.inf
    if values and choices:
        is_same = torch.eq(*choices[0]).all(dim=1)
        if (~is_same).sum() > 1 + _TIES * len(is_same):
            return math.inf
        values = [(ours[is_same], theirs[is_same]) for ours, theirs in values]
    return max((error_of(ours, theirs) for ours, theirs in (*values, *caches)), default=0.0)


def _error_of_penalties(found: Outcome, expected: Outcome) -> float:
    """Of each logit by its own size, since a bias can be thousands of times the others'."""
    (ours,), (theirs,) = found[0], expected[0]
    size = theirs.abs().clamp(min=1).nan_to_num(1, 1)
    return error_of(ours / size, theirs / size)


def _error_of_filters(found: Outcome, expected: Outcome) -> float:
    """Rounding may move the edge of top-p by a token."""
    (ours,), (theirs,) = found[0], expected[0]
    differs = ours.isneginf() != theirs.isneginf()
    return math.inf if differs.sum(dim=1).max() > 1 else error_of(ours.where(~differs, theirs), theirs)


def _error_of_partials(found: Outcome, expected: Outcome) -> float:
    """The latents apart from their log-sum-exps, which are much larger."""
    (ours, our_tails), (theirs, their_tails) = (
        each[0][0].float().tensor_split([-PARTIAL_TAIL], dim=3) for each in (found, expected)
    )
    return max(error_of(ours, theirs), error_of(our_tails.sum(dim=3), their_tails.sum(dim=3)))


_ERRORS = {"penalize": _error_of_penalties, "truncate": _error_of_filters, "attend_partial": _error_of_partials}


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """With its strides and its alignment."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = torch.randn(size, generator=generator, device=tensor.device).to(tensor.dtype)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _map(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_map(each, change) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _map(getattr(value, field.name), change) for field in fields(value)})
    return value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors(each)]
    if is_dataclass(value):
        return _tensors([getattr(value, field.name) for field in fields(value)])
    return [value] if isinstance(value, Tensor) else []


def _require_live_device(device: torch.device, title: str) -> None:
    """After an illegal access, nothing more runs in this process."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        raise EngineError(
            f"{title} broke the device ({first_line(error)}). Please report what `draftwood doctor` prints; "
            "--kernel-backend reference avoids it."
        ) from None
