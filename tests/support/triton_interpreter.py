"""Mends Triton 3.9's interpreter, which runs the kernels where there is no GPU."""

import functools
import threading
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

HAS_DOT_SCALED = hasattr(interpreter, "_dot_scaled_scale_to_f32")  # Older interpreters cannot run it.


@functools.cache
def mend() -> None:
    """It gives a comparison its operands' type, and it computes on the bits of a bfloat16 as if on an integer.

    It also reads every scale of `dot_scaled` as a power of two, though NVFP4's are E4M3, and it keeps the running
    program in a global, so threads have to take turns.
    """
    builder: Any = InterpreterBuilder
    spread, cast, convert = builder.create_splat, builder.cast_impl, builder.create_fp_to_fp
    binary, dot = builder.binary_op, builder.create_dot
    read_scales = getattr(interpreter, "_dot_scaled_scale_to_f32", None)

    def create_splat(self: Any, result: Any, scalar: Any) -> Any:
        return spread(self, result, TensorHandle(scalar.data, result.scalar) if result.scalar.is_bool() else scalar)

    def cast_impl(self: Any, value: Any, to: Any) -> Any:
        return _narrow(cast(self, _widen(value), tl.float32)) if to.scalar.is_bf16() else cast(self, _widen(value), to)

    def create_fp_to_fp(self: Any, value: Any, to: Any, rounding: Any) -> Any:
        if to.scalar.is_fp8e4nv():  # Its own rounding loses a carry into an odd exponent, and makes 2 of 3.9.
            exact = torch.tensor(_widen(value).data)
            return TensorHandle(exact.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), to.scalar)
        value, wide = _widen(value), tl.float32 if to.scalar.is_bf16() else to
        result = value if value.dtype.scalar == wide.scalar else convert(self, value, wide, rounding)
        return _narrow(result) if to.scalar.is_bf16() else result

    def binary_op(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, _widen(left), _widen(right), operation)
        return _narrow(result) if left.dtype.scalar.is_bf16() and result.data.dtype != np.bool_ else result

    def create_dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return dot(self, _widen(left), _widen(right), *rest)

    def scales_as_floats(scales: Any, *rest: Any) -> Any:
        if not scales.dtype.scalar.is_fp8e4nv():
            return read_scales(scales, *rest)
        return torch.tensor(scales.data & 0x7F).view(torch.float8_e4m3fn).float().numpy()  # On a GPU they have no sign.

    def run_alone(*arguments: Any, **named: Any) -> Any:
        with turn:
            return run(*arguments, **named)

    run, turn = interpreter.InterpretedFunction.run, threading.RLock()
    interpreter.InterpretedFunction.run = run_alone
    interpreter._dot_scaled_scale_to_f32 = scales_as_floats
    for method in create_splat, cast_impl, create_fp_to_fp, binary_op, create_dot:
        setattr(builder, method.__name__, method)


def _widen(value: Any) -> Any:
    if not value.dtype.scalar.is_bf16():
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: Any) -> Any:
    return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
