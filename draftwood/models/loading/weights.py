"""The interface through which layers read their weights, and weights that are made up from a config.

Layers name tensors as a text-only checkpoint does: `model.layers.0...` and `lm_head`.
"""

import zlib
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from draftwood.core.errors import ConfigError
from draftwood.kernels.layout import HOST
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.loading.quantization import Quantization

ALL = slice(None)
Shape = tuple[int, int]

_SCALE_DTYPES = {Coding.FP8: torch.float32, Coding.NVFP4: torch.float8_e4m3fn, Coding.INT4: torch.bfloat16}
_CODE_SPREADS = {Coding.FP8: 1.0, Coding.NVFP4: 2.9, Coding.INT4: 4.6}  # Of random codes.


class Naming(Enum):
    """Where a checkpoint keeps its language model."""

    TEXT = "model."
    QWEN = "model.language_model."
    KIMI = "language_model.model."

    def stored(self, name: str) -> str:
        if name.startswith("model."):
            return self.value + name.removeprefix("model.")
        return f"language_model.{name}" if self is Naming.KIMI and name.startswith("lm_head") else name


class Weights:
    """What it gives may be a view of a file, so copy what you keep."""

    def has(self, name: str) -> bool:
        """Whether an optional tensor is there."""
        return False

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        raise NotImplementedError

    def scalar(self, name: str) -> Tensor:
        """Float32 [1], for an optional tensor that is there."""
        raise NotImplementedError

    def matrix(self, module: str, shape: Shape) -> Stack:
        """A linear layer's weights, in whichever format it has."""
        raise NotImplementedError

    def read(self, name: str, shape: Sequence[int], rows: slice = ALL) -> Tensor:
        return self.tensor(name, shape)[rows]

    def unpacked(self, module: str, shape: Shape, rows: slice = ALL) -> Tensor:
        """For a matrix that is not used as a linear layer."""
        stack = self.matrix(module, shape).cut(rows, ALL)
        return (stack.codes if stack.coding is Coding.PLAIN else stack.unpack())[0]

    def experts(self, name: str, part: str, count: int, shape: Shape, rows: slice, columns: slice) -> Stack:
        """A slice of the projection `part` of each of a layer's experts. It reads one expert at a time."""
        stack: Stack | None = None
        for index in range(count):
            expert = self.matrix(f"{name}.{index}.{part}", shape).cut(rows, columns)
            stack = stack or _room_for(expert, count)
            if _format_of(expert) != _format_of(stack):
                raise ConfigError(f"{name}.{index}.{part} is in another format than the experts before it.")
            for whole, tensor in zip(stack.tensors, expert.tensors, strict=True):
                whole[index : index + 1] = tensor
        assert stack
        return stack


class DummyWeights(Weights):
    """Random weights seeded by their names, so that every way of sharding them gives the same model.

    A GPU draws its own, which are not the processor's. A 400B model would otherwise take a quarter of an hour.
    """

    def __init__(
        self, quantization: Quantization | None = None, naming: Naming = Naming.TEXT, device: torch.device = HOST
    ) -> None:
        self._quantization, self._naming = quantization or Quantization(), naming
        self._device = device if device.type == "cuda" else HOST

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        values = torch.randn(tuple(shape), **self._seeded(name))
        return values * 0.1 + name.endswith("norm.weight") if len(shape) == 1 else values * shape[-1] ** -0.5

    def unpacked(self, module: str, shape: Shape, rows: slice = ALL) -> Tensor:
        return self.read(f"{module}.weight", shape, rows)  # Checkpoints leave these as they are, whatever they say.

    def matrix(self, module: str, shape: Shape) -> Stack:
        scheme = self._quantization.scheme_of(self._naming.stored(module), module)
        if (coding := scheme.coding) is Coding.PLAIN:
            return Stack.plain(self.tensor(f"{module}.weight", shape))
        codes = self._codes(module, (1, shape[0], -(-shape[1] // coding.per_item)), coding)
        blocks = [-(-size // block) for size, block in zip(shape, scheme.block, strict=True)]
        size, has_multiplier = shape[1] ** -0.5 / _CODE_SPREADS[coding], coding is Coding.NVFP4
        scales = codes.new_full((1, *blocks), 1 if has_multiplier else size, dtype=_SCALE_DTYPES[coding])
        multipliers = codes.new_full((1,), size, dtype=torch.float32) if has_multiplier else None
        return Stack(coding, shape[1], codes, scales, multipliers, scheme.block)

    def _codes(self, module: str, shape: tuple[int, ...], coding: Coding) -> Tensor:
        if coding is Coding.FP8:
            return torch.randn(shape, **self._seeded(module)).to(torch.float8_e4m3fn).view(torch.uint8)
        return torch.randint(256, shape, dtype=torch.uint8, **self._seeded(module))

    def _seeded(self, name: str) -> dict[str, Any]:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return {"generator": generator, "device": self._device}


class HollowWeights(DummyWeights):
    """Shapes without values, for finding out what a model would take."""

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        return torch.empty(tuple(shape), dtype=torch.bfloat16, device="meta")

    def experts(self, name: str, part: str, count: int, shape: Shape, rows: slice, columns: slice) -> Stack:
        return _room_for(super().experts(name, part, 1, shape, rows, columns), count)

    def _codes(self, module: str, shape: tuple[int, ...], coding: Coding) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device="meta")


def _room_for(expert: Stack, count: int) -> Stack:
    return expert.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))


def _format_of(stack: Stack) -> tuple[object, ...]:
    return stack.coding, stack.block, [tensor.dtype for tensor in stack.tensors]
