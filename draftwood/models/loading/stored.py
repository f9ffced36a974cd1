"""Weights in files. Each module's format is read from the tensors that it has."""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwood.core.errors import ConfigError
from draftwood.kernels.stacks import Coding, Stack
from draftwood.models.loading.quantization import NVFP4_BLOCK, WHOLE, Quantization
from draftwood.models.loading.weights import Naming, Shape, Weights

_REOPEN_BYTES = 256 << 20  # Opening a file parses its whole header again.
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_USUAL_BLOCKS = {Coding.FP8: [(128, 128), (1, WHOLE), (WHOLE, WHOLE)], Coding.INT4: [(1, 32)]}
_REMEDY = "use the config that came with these weights"


class StoredWeights(Weights):
    """Each tensor has to be read, and with the right shape. Errors name it as the files do."""

    def __init__(self, names: Iterable[str], quantization: Quantization | None = None) -> None:
        self._names, self._quantization = frozenset(names), quantization or Quantization()
        self._unread = set(self._names)
        nested = (each for each in (Naming.QWEN, Naming.KIMI) if any(n.startswith(each.value) for n in self._names))
        self._naming = next(nested, Naming.TEXT)

    def has(self, name: str) -> bool:
        return self._naming.stored(name) in self._names

    def has_any(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).search, self._names))

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        tensor = self._take(name)
        if tensor.shape != tuple(shape):
            raise self._misfit(name, f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def scalar(self, name: str) -> Tensor:
        """Writers differ on whether it has a dimension."""
        if (tensor := self._take(name)).numel() != 1:
            raise self._misfit(name, f"has shape {list(tensor.shape)}, and must be one number")
        return tensor.reshape(1).float()

    def matrix(self, module: str, shape: Shape) -> Stack:
        rows, columns = shape
        if self.has(f"{module}.weight_global_scale") or self.has(f"{module}.weight_scale_2"):
            return self._nvfp4(module, shape)
        if self.has(name := f"{module}.weight_packed"):
            if self._take(name).dtype is torch.uint8:
                return self._nvfp4(module, shape)
            words = self._typed(name, (rows, -(-columns // 8)), torch.int32)
            codes = words.view(torch.uint8)[None, :, : -(-columns // 2)]
            return self._scaled(Coding.INT4, codes, f"{module}.weight_scale", shape)
        dtype = self._take(name := f"{module}.weight").dtype
        if dtype is torch.uint8:
            return self._nvfp4(module, shape)
        if dtype is torch.float8_e4m3fn:
            scales = f"{module}.weight_scale" + "_inv" * (not self.has(f"{module}.weight_scale"))
            return self._scaled(Coding.FP8, self.tensor(name, shape).view(torch.uint8)[None], scales, shape)
        return Stack.plain(self._typed(name, shape, *_FLOATS))

    def experts(self, name: str, part: str, count: int, shape: Shape, rows: slice, columns: slice) -> Stack:
        """A 16-bit release may hold all of a layer's experts in two tensors, with the gates before the ups."""
        if not (self.has(f"{name}.gate_up_proj") or self.has(f"{name}.down_proj")):
            return super().experts(name, part, count, shape, rows, columns)
        if part == "down_proj":
            whole = self._typed(f"{name}.down_proj", (count, *shape), *_FLOATS)
        else:
            fused = self._typed(f"{name}.gate_up_proj", (count, 2 * shape[0], shape[1]), *_FLOATS)
            whole = fused.chunk(2, dim=1)[part == "up_proj"]
        return Stack.plain(whole).cut(rows, columns).map(lambda tensor: tensor.clone())

    def require_all_read(self, but: str) -> None:
        """A tensor that the model has no place for means that it would compute something else. `but` is a regex."""
        spare = re.compile(but)
        if extra := sorted(name for name in self._unread if not spare.search(name)):
            raise ConfigError(
                f"The checkpoint has {len(extra)} tensors that its architecture does not use, such as {extra[0]}; "
                f"{_REMEDY}."
            )

    def _nvfp4(self, module: str, shape: Shape) -> Stack:
        """ModelOpt multiplies by a second scale, and compressed-tensors divides by one."""
        rows, columns = shape
        if self.has(name := f"{module}.weight_packed"):
            multipliers = 1 / self.scalar(f"{module}.weight_global_scale")
        else:
            name, multipliers = f"{module}.weight", self.scalar(f"{module}.weight_scale_2")
        codes = self._typed(name, (rows, -(-columns // 2)), torch.uint8)
        scales = self._typed(f"{module}.weight_scale", (rows, -(-columns // NVFP4_BLOCK[1])), torch.float8_e4m3fn)
        return Stack(Coding.NVFP4, columns, codes[None], scales[None], multipliers, NVFP4_BLOCK)

    def _scaled(self, coding: Coding, codes: Tensor, name: str, shape: Shape) -> Stack:
        scales = self._take(name)
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
        blocks = [*self._quantization.blocks(coding), *_USUAL_BLOCKS[coding]]
        implied = [[-(-size // span) for size, span in zip(shape, block, strict=True)] for block in blocks]
        if list(scales.shape) not in implied or scales.dtype not in _FLOATS:
            raise self._misfit(name, f"is {scales.dtype} {list(scales.shape)}, but config.json implies {implied[0]}")
        return Stack(coding, shape[1], codes, scales[None], None, blocks[implied.index(list(scales.shape))])

    def _typed(self, name: str, shape: Sequence[int], *dtypes: torch.dtype) -> Tensor:
        if (tensor := self.tensor(name, shape)).dtype not in dtypes:
            raise self._misfit(name, f"has the type {tensor.dtype}, where its format has {dtypes[-1]}")
        return tensor

    def _take(self, name: str) -> Tensor:
        if (name := self._naming.stored(name)) not in self._names:
            raise ConfigError(f"The checkpoint lacks the tensor {name}; it is incomplete or has the wrong config.json.")
        self._unread.discard(name)
        return self._find(name)

    def _misfit(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"The tensor {self._naming.stored(name)} {problem}; {_REMEDY}.")

    def _find(self, name: str) -> Tensor:
        raise NotImplementedError


class SafetensorsWeights(StoredWeights):
    """Tensors are views of mapped files, so only the slices that a rank copies are ever read."""

    def __init__(self, paths: Sequence[Path], quantization: Quantization | None = None) -> None:
        self._paths = {name: path for path in paths for name in _open(path).offset_keys()}
        super().__init__(self._paths, quantization)
        self._files: dict[Path, Any] = {}
        self._mapped: set[str] = set()  # Since the files were opened.
        self._mapped_bytes = 0

    def _find(self, name: str) -> Tensor:
        # What was read stays resident for as long as its file is mapped.
        if self._mapped_bytes > _REOPEN_BYTES and name not in self._mapped:
            self._files, self._mapped, self._mapped_bytes = {}, set(), 0
        if (path := self._paths[name]) not in self._files:
            self._files[path] = _open(path)
        tensor = self._files[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes * (name not in self._mapped)
        self._mapped.add(name)
        return tensor


class HeldWeights(StoredWeights):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self._tensors = tensors

    def _find(self, name: str) -> Tensor:
        return self._tensors[name]


class PickledWeights(HeldWeights):
    def __init__(self, path: Path) -> None:
        tensors = unpickle(path)
        if not (isinstance(tensors, dict) and all(isinstance(t, Tensor) for t in tensors.values())):
            raise ConfigError(f"{path} does not hold named tensors; save the model's state_dict.")
        super().__init__(tensors)


def unpickle(path: Path) -> Any:
    """What `torch.save` wrote. It can build tensors and plain containers, and runs no code."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle fails in many ways.
        raise ConfigError(f"Cannot read {path} as plain tensors ({type(error).__name__}); get it again.") from None


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"Cannot read {path} ({error}); download or copy it again.") from None
